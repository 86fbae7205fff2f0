"""Pydantic types that accept the spellings that users type."""

import json
import numbers
import re
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Annotated, Any

import tomli_w
from pydantic import BeforeValidator

_SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9}
_COUNT = re.compile(r"([+-]?(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d{1,2})?) ?([kmbg]?)")
_GROUPED = re.compile(r"\d{1,3}(,\d{3}){2,}|\d{1,3}( \d{3})+")
_AMBIGUOUS = re.compile(r"\+?[1-9]\d{0,2}[.,]\d{3}")


def _reject_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


class TomlFloat(float):
    """A float that keeps its spelling, because `5.000` is ambiguous as a count."""

    def __init__(self, text: str) -> None:
        self.text = text


def _parse_count(value: Any) -> Any:
    if isinstance(value, TomlFloat):
        value = value.text
    if not isinstance(value, str):
        return _reject_boolean(value)
    text = value.strip().lower().replace("_", "")
    if _AMBIGUOUS.fullmatch(text):
        raise ValueError("could mean thousands or decimals; write it without the separator")
    if _GROUPED.fullmatch(text):
        text = re.sub("[, ]", "", text)
    match = _COUNT.fullmatch(text)
    if match is None or (count := Decimal(match[1]) * _SUFFIXES[match[2]]) != int(count):
        raise ValueError("should be a whole number, such as 500, 2M, 2e6 or 2_000_000")
    return int(count)


def _fold_case(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def normalize_name(value: Any) -> Any:
    return re.sub("[_ ]", "-", _fold_case(value)) if isinstance(value, str) else value


def _split_names(value: Any) -> Any:
    names = [value] if isinstance(value, str) else value
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise ValueError("should be a list of names")
    return [part for name in names for part in name.split(",") if part.strip()]


def allow_user_class(*choices: str) -> BeforeValidator:
    """Return a validator for one of `choices` in any spelling, or the user's `module:Name`."""

    def parse(value: Any) -> Any:
        if isinstance(value, str) and ":" in value:
            from ugp_envs.user_code import canonicalize_name

            return canonicalize_name(value)
        if normalize_name(value) not in choices:
            raise ValueError(f"should be {', '.join([*choices, 'MODULE:CLASS for your own'])}")
        return normalize_name(value)

    return BeforeValidator(parse)


def _parse_options(value: Any) -> Any:
    """Parse a table, or strings such as `strength=3`."""
    entries = [value] if isinstance(value, str) else value
    if isinstance(entries, list | tuple):
        pairs = [str(entry).split("=", 1) for entry in entries]
        if any(len(pair) != 2 for pair in pairs) or len(dict(pairs)) < len(pairs):
            raise ValueError("should be NAME=VALUE, once for each name")
        value = {name.strip(): text for name, text in pairs}
    if not isinstance(value, Mapping):
        return value
    return {name: _parse_option(one) for name, one in value.items()}


def _parse_option(value: Any) -> Any:
    """Read a string as a number, a TOML value or text, in that order. Numbers become floats."""
    if isinstance(value, str):
        text = value = value.strip()
        with suppress(ValueError):
            value = tomllib.loads(f"v = {text.lower() if text.isalpha() else text}")["v"]
        with suppress(ValueError):
            value = float(text)
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        value = float(value)
    try:
        tomli_w.dumps({"v": value})
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError):
        raise ValueError(
            "should be a finite number, text, true, false, a list or a table"
        ) from None


Count = Annotated[int, BeforeValidator(_parse_count)]
Real = Annotated[float, BeforeValidator(_reject_boolean)]
Names = Annotated[tuple[str, ...], BeforeValidator(_split_names)]
Options = Annotated[dict[str, Any], BeforeValidator(_parse_options)]
CaseInsensitive = BeforeValidator(_fold_case)
NormalizedName = BeforeValidator(normalize_name)
