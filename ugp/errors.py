"""Errors that are shown to the user as one message, without a traceback."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class BadInputError(ValueError):
    """The request is invalid. Nothing on disk has changed."""


class FailedError(RuntimeError):
    """The request was valid, but it could not be completed."""


class DivergedError(FailedError):
    """A loss or a weight became NaN or infinite."""


def make_unknown_name_error(kind: str, name: str, known: Iterable[str]) -> BadInputError:
    """Return the error for a `name` that is not in `known`, with the nearest match."""
    nearest = difflib.get_close_matches(name[:50], list(known), n=1, cutoff=0)
    hint = f"the nearest is {nearest[0]}" if nearest else "there is none"
    return BadInputError(f"unknown {kind} {name!r:.80}; {hint}")


@contextmanager
def convert_value_errors() -> Iterator[None]:
    """Convert a `ValueError`, such as `ugp_envs` raises, to a `BadInputError`."""
    try:
        yield
    except ValueError as error:
        raise BadInputError(str(error)) from error
