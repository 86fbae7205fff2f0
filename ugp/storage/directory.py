"""Output directories: their location, validation and lock."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from ugp.errors import BadInputError


def resolve_persistent_path(path: Path) -> Path:
    """Make `path` absolute, keeping it out of Ray's temporary copy of a job's working directory."""
    path = path.expanduser()
    if "runtime_resources" in Path.cwd().parts:
        path = Path.home() / "ugp-results" / path
    return path.resolve()


class OutputDirectory:
    """`marker_name` is written before `output_names`, so without it those files are not ugp's."""

    marker_name: str
    output_names: tuple[str, ...]

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = path / ".lock"

    @property
    def is_initialized(self) -> bool:
        return (self.path / self.marker_name).exists()

    @property
    def is_locked(self) -> bool:
        if not self._lock.exists():
            return False
        try:
            with filelock.FileLock(self._lock, blocking=False):
                return False
        except filelock.Timeout:
            return True

    def check_usable(self) -> None:
        """Raise if the directory is not writable or has foreign files. Modifies nothing."""
        existing = next(path for path in (self.path, *self.path.parents) if os.path.exists(path))  # noqa: PTH110
        if not existing.is_dir():
            raise BadInputError(f"{existing} is not a directory")
        if not os.access(existing, os.W_OK | os.X_OK):
            raise BadInputError(f"{existing} cannot be written to")
        if existing != self.path or self.is_initialized:
            return
        for name in self.output_names:
            if (self.path / name).exists():
                raise BadInputError(
                    f"{self.path} contains {name} but no {self.marker_name}; "
                    "choose another --run-dir"
                )

    @contextmanager
    def hold_lock(self) -> Iterator[None]:
        """Hold the exclusive lock, which the system releases if this process is killed."""
        lock = filelock.FileLock(self._lock, blocking=False)
        created = [path for path in (self.path, *self.path.parents) if not path.exists()]
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except filelock.Timeout as error:
            raise BadInputError(f"{self.path} is in use by another run") from error
        except OSError as error:
            raise BadInputError(f"cannot use {self.path}: {error.strerror}") from error
        try:
            yield
        finally:
            if not self.is_initialized:  # remove what was created
                self._lock.unlink(missing_ok=True)
                for path in created:
                    with suppress(OSError):
                        path.rmdir()
            lock.release()
