"""`ugp scale`: a request file in a run directory, and the driver's response file."""

import time
from contextlib import suppress

from ugp.config.loading import validate
from ugp.config.schema import Resources
from ugp.errors import BadInputError, FailedError
from ugp.storage.atomic_io import write_atomically
from ugp.storage.run_directory import RunDirectory

_REQUEST_FILE, _RESPONSE_FILE = ".scale-request", ".scale-answer"
_RESPONSE_TIMEOUT_SECONDS = 120


def request_scale(directory: RunDirectory, actors: int | str) -> str:
    """Request `actors` actors from the driver of `directory`, and return its response."""
    if not directory.is_locked or not (directory.is_initialized or _is_starting(directory)):
        if directory.is_initialized:
            raise BadInputError(f"{directory.path} is not training; resume it with --actors")
        raise BadInputError(f"{directory.path} is not a run directory")
    request, response = directory.path / _REQUEST_FILE, directory.path / _RESPONSE_FILE
    response.unlink(missing_ok=True)
    deadline = time.monotonic() + _RESPONSE_TIMEOUT_SECONDS
    try:
        write_atomically(request, str(actors).encode())
        while not response.exists():
            if time.monotonic() > deadline or not directory.is_locked:
                raise FailedError(f"the driver of {directory.path} did not respond")
            time.sleep(0.1)
        return response.read_text("utf-8")
    finally:
        request.unlink(missing_ok=True)
        response.unlink(missing_ok=True)


def _is_starting(directory: RunDirectory) -> bool:
    """Tell a new run from a study, whose directory is also locked but has other files."""
    return set(directory.path.glob("[!.]*")) <= {directory.identity}


class ScaleRequests:
    """The driver's side. `actors` is the latest requested count, kept across restarts."""

    def __init__(self, directory: RunDirectory, actors: int | str) -> None:
        self._path, self.actors = directory.path, actors

    def poll(self) -> bool:
        """Consume a pending request, and return whether there was one."""
        with suppress(FileNotFoundError, BadInputError):
            text = (self._path / _REQUEST_FILE).read_text("utf-8")
            (self._path / _REQUEST_FILE).unlink()
            self.actors = validate(Resources, {"actors": text}).actors
            return True
        return False

    def respond(self, text: str) -> None:
        write_atomically(self._path / _RESPONSE_FILE, text.encode())
