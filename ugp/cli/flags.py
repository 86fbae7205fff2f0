"""Command-line flags, generated from the settings schema."""

import argparse
from collections.abc import Iterator
from typing import Any, Literal, NoReturn, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from ugp.config.schema import (
    SPELLINGS,
    Budget,
    Continuation,
    EvaluationSchedule,
    Experiment,
    Resources,
)
from ugp.errors import BadInputError, make_unknown_name_error

TRAIN_GROUPS: list[tuple[type[BaseModel], str]] = [
    (Budget, "budget (one of these; a larger one extends a finished run)"),
    (Experiment, "experiment (fixed for the life of a run)"),
    (Continuation, "continuing an agent, and retention (fixed for the life of a run)"),
    (EvaluationSchedule, "evaluation during training"),
    (Resources, "resources (may change when a run resumes)"),
]


class Parser(argparse.ArgumentParser):
    """Reports an error in one line, and accepts no abbreviated flags."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise BadInputError(message)

    def reject_unrecognized(self, tokens: list[str]) -> NoReturn:
        token = tokens[0].split("=")[0]
        if not token.startswith("-"):
            self.error(f"unexpected argument {token!r}")
        raise make_unknown_name_error("flag", token, self._option_string_actions)


def add_flags(parser: Parser, model: type[BaseModel], title: str) -> None:
    """Add a flag for each field of `model`. Values stay strings, which the model parses."""
    group = parser.add_argument_group(title)
    for name, field in list_flag_fields(model):
        default = f" [{text}]" if (text := format_default(field.default)) else ""
        options: dict[str, Any] = {"metavar": get_metavar(name, field.annotation)}
        if field.default is False and name in Experiment.model_fields:
            options |= {"nargs": "?", "const": True}  # `train` has no positional argument
        elif field.default is False:
            options = {"action": "store_true"}
        elif "tuple" in str(field.annotation) or field.default == {}:
            options |= {"nargs": "+", "action": "extend"}
        group.add_argument(
            get_flag_name(name),
            dest=name,
            default=argparse.SUPPRESS,
            help=f"{field.description}{default}".replace("%", "%%"),
            **options,
        )


def list_flag_fields(model: type[BaseModel]) -> list[tuple[str, FieldInfo]]:
    """Return the fields of `model` except `define`, whose tables have no command-line form."""
    return [(name, field) for name, field in model.model_fields.items() if name != "define"]


def get_explicit_flags(arguments: argparse.Namespace, model: type[BaseModel]) -> dict[str, Any]:
    """Return the flags of `model` that the user gave."""
    return {name: value for name, value in vars(arguments).items() if name in model.model_fields}


def get_flag_name(name: str) -> str:
    return f"--{SPELLINGS.get(name, name).replace('_', '-')}"


def format_default(default: Any) -> str:
    if isinstance(default, tuple):
        return " ".join(default)
    return "" if default is False or default in (None, {}) else str(default)


def get_metavar(name: str, annotation: Any) -> str:
    if (tokens := list(_iterate_literals(annotation))) and tokens not in (["auto"], ["adaptive"]):
        return "|".join(tokens + ["MODULE:CLASS"] * (str in get_args(annotation)))
    if get_origin(annotation) is dict:
        return "NAME=VALUE"
    if "tuple" in str(annotation):
        return name.upper().removesuffix("S")
    return "RUN" if name == "source" else "true|false" if annotation is bool else "N"


def _iterate_literals(annotation: Any) -> Iterator[str]:
    if get_origin(annotation) is Literal:
        yield from get_args(annotation)
    else:
        for part in get_args(annotation):
            yield from _iterate_literals(part)
