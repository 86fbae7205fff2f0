"""Converting a plug-in's options to the types of the class attributes that they override."""

import typing
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pydantic import TypeAdapter, ValidationError

# An attribute with an int default and no annotation may still be meant to take fractions.
_TYPES_BY_DEFAULT = {t: t for t in (bool, float, str, list, tuple, dict)} | {int: int | float}


def convert_options(method: type, options: Mapping[str, Any]) -> dict[str, Any]:
    """Validate each option against its attribute's annotation, or else its default's type."""
    attributes = {key: getattr(method, key) for key in dir(method) if not key.startswith("_")}
    defaults = {k: v for k, v in attributes.items() if not (callable(v) or hasattr(v, "__get__"))}
    annotations, converted = {}, {}
    with suppress(NameError):  # an annotation that only a type checker can resolve
        annotations = typing.get_type_hints(method, include_extras=True)
    for key, value in options.items():
        if key not in defaults:
            raise ValueError(f"it has no option {key}; it has {', '.join(defaults) or 'none'}")
        default_type = type(defaults[key])
        adapter = TypeAdapter[Any](annotations.get(key, _TYPES_BY_DEFAULT.get(default_type, Any)))
        try:
            converted[key] = adapter.validate_python(_restore_number(value, default_type))
        except ValidationError as error:
            reason = error.errors()[-1]["msg"].removeprefix("Input ")
            raise ValueError(f"its option {key} = {format_option(value):.80} {reason}") from None
    return converted


def format_option(value: Any) -> str:
    return f"{value:.15g}" if isinstance(value, float) else str(value)


def _restore_number(value: Any, default_type: type) -> Any:
    """The settings store every number as a float, so that its spelling changes no fingerprint."""
    if not isinstance(value, float):
        return value
    if default_type is str:
        return format_option(value)
    return int(value) if value.is_integer() else value
