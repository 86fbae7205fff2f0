"""Blocking the import of code that is stored inside a run or study directory."""

import importlib.abc
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

# The interpreter's environment and ugp itself stay importable, wherever they are.
_INSTALLED_DIRECTORIES = [
    Path(path).resolve() for path in (sys.prefix, sys.base_prefix, Path(__file__).parent)
] + [Path(__file__).resolve().parents[2] / "ugp"]


class UntrustedCodeError(ImportError):
    """A module is inside a directory whose code must not run."""


class ImportGuard(importlib.abc.MetaPathFinder):
    """Stands in front of `PathFinder`, and raises for modules inside `directories`."""

    def __init__(self) -> None:
        self.directories: tuple[Path, ...] = ()

    def set_directories(self, directories: Iterable[Path]) -> None:
        self.directories = tuple(directories)
        if self.directories and self not in sys.meta_path:
            sys.meta_path.insert(sys.meta_path.index(PathFinder), self)

    @contextmanager
    def block(self, directories: Iterable[Path]) -> Iterator[None]:
        """Also block `directories` until the block ends."""
        previous = self.directories
        self.set_directories([*previous, *(directory.resolve() for directory in directories)])
        try:
            yield
        finally:
            self.set_directories(previous)

    def find_directory(self, path: Path) -> Path | None:
        """Return the blocked directory that contains `path`, if there is one."""
        paths = (path.absolute(), path.resolve())
        directory = next((d for d in self.directories for p in paths if p.is_relative_to(d)), None)
        if directory and any(map(paths[1].is_relative_to, _INSTALLED_DIRECTORIES)):
            return None
        return directory

    def find_spec(self, name: str, path: Sequence[str] | None, *_: Any) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if self.directories else None
        # The string test skips the thousands of modules of installed packages quickly.
        is_candidate = spec and spec.origin and not spec.origin.startswith(f"{sys.prefix}/")
        if spec and is_candidate and (directory := self.find_directory(Path(str(spec.origin)))):
            raise UntrustedCodeError(_format_message(name, directory))
        return spec

    def explain_missing_module(self, name: str) -> str | None:
        """Return a message if `name` was not found because its directory is blocked."""
        for directory in self.directories:
            for root in {directory, Path.cwd()}:
                spec = PathFinder.find_spec(name.partition(".")[0], [str(root)])
                if spec and root.is_relative_to(directory):
                    return _format_message(name, directory)
        return None


def _format_message(module: str, directory: Path) -> str:
    return (
        f"the module {module} is inside {directory}; read it, "
        "and pass --trust-code (trust_code=True) to run it"
    )


IMPORT_GUARD = ImportGuard()
