"""Errors that envs and other user code cause."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class InvalidEnvOutputError(ValueError):
    """An env returned an observation or reward that cannot be used. Retrying would not help."""


def summarize_error(error: BaseException) -> str:
    """Return the message on one line, with the type and location unless ugp raised the error."""
    *_, (frame, line_number) = traceback.walk_tb(error.__traceback__)
    message = f"{' '.join(str(error).split()):.400}"
    is_internal = frame.f_globals.get("__name__", "").startswith(("ugp.", "ugp_envs."))
    if is_internal and isinstance(error, ValueError):
        return message
    location = f" ({Path(frame.f_code.co_filename).name}, line {line_number})"
    return f"{type(error).__name__}: {message}{'' if isinstance(error, SyntaxError) else location}"


@contextmanager
def wrap_user_errors(name: str) -> Iterator[None]:
    """Convert any exception in the block to a one-line `ValueError` that starts with `name`."""
    try:
        yield
    except Exception as error:
        summary = summarize_error(error).removeprefix(f"{name}: ")
        raise ValueError(f"{name}: {summary}") from error
