"""Loading files and values into models, with a one-line message for the first error."""

import json
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from ugp.config.schema import (
    SPELLINGS,
    Settings,
    TaskSelection,
)
from ugp.config.value_types import TomlFloat
from ugp.errors import BadInputError, make_unknown_name_error
from ugp_envs import user_code

Layer = dict[str, Any]

_MAX_CONFIG_BYTES = 2**20
_FIELDS = {spelling: field for field, spelling in SPELLINGS.items()}


def read_toml(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        content = file.read(_MAX_CONFIG_BYTES + 1)
    if len(content) > _MAX_CONFIG_BYTES:
        raise ValueError("a config file may hold at most 1 MiB")
    user_code.add_search_directory(path.parent)
    return tomllib.loads(content.decode("utf-8-sig"), parse_float=TomlFloat)


def read_stored[Model: BaseModel](path: Path, model: type[Model], version: int) -> Model:
    """Load a JSON file that ugp wrote, of format `version` or an earlier one."""
    with add_error_context(path):
        stored = json.loads(path.read_bytes())
        if isinstance(stored, dict) and stored.get("format_version") not in range(1, version + 1):
            raise BadInputError(f"this ugp reads formats up to {version}")
        return validate(model, stored)


def normalize_keys(entries: Mapping[str, Any]) -> Layer:
    """Return `entries` with each key converted to its field name."""
    keys = (key.lower().replace("-", "_") for key in entries)
    layer = dict(zip((_FIELDS.get(key, key) for key in keys), entries.values(), strict=True))
    if len(layer) < len(entries):
        raise ValueError("a setting is given twice, in different spellings")
    return layer


@contextmanager
def add_error_context(location: object) -> Iterator[None]:
    """Convert an `OSError` or `ValueError` to a `BadInputError` prefixed with `location`."""
    try:
        yield
    except (OSError, ValueError) as error:
        raise BadInputError(f"{location}: {error}") from error


def validate[Model: BaseModel](model: type[Model], values: Mapping[str, Any]) -> Model:
    """Build `model`, or raise a `BadInputError` that names the first invalid value."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        # A misspelt key also causes a missing-field error, which is less informative.
        problem = min(error.errors(), key=lambda problem: problem["type"] == "missing")
    reason = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if not problem["loc"]:
        raise BadInputError(reason)
    name = str(problem["loc"][0])
    if name.endswith(("_options", "define")) or not issubclass(model, Settings | TaskSelection):
        name = ".".join(map(str, problem["loc"]))
    if problem["type"] == "missing":
        raise BadInputError(f"{name} is missing")
    if problem["type"] == "extra_forbidden" and len(problem["loc"]) == 1:
        raise make_unknown_name_error(
            "setting", name, [SPELLINGS.get(field, field) for field in model.model_fields]
        )
    raise BadInputError(f"{SPELLINGS.get(name, name)} = {problem['input']!r:.80}: {reason}")
