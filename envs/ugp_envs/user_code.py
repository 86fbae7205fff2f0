"""Importing the `module:Name` objects that users specify, and sending their code to workers."""

import functools
import importlib
import importlib.abc
import importlib.util
import pickle
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec
from pathlib import Path, PurePosixPath
from types import ModuleType
from typing import Any, NamedTuple

import cloudpickle

from ugp_envs.errors import summarize_error
from ugp_envs.import_guard import IMPORT_GUARD, UntrustedCodeError

_OWN_PACKAGES = ("ugp", "ugp_envs", "__main__")


class ModuleSource(NamedTuple):
    path: str
    text: bytes
    is_package: bool


@dataclass
class CodeBundle(importlib.abc.MetaPathFinder, importlib.abc.SourceLoader):  # type: ignore[misc]
    """The user's modules as the driver imported them, and pickles of objects that have no module.

    Workers import from the bundle, so they need no copy of the files, and editing a file does not
    affect a run that has started.
    """

    sources: dict[str, ModuleSource] = field(default_factory=dict)
    pickles: dict[str, bytes] = field(default_factory=dict)
    directories: list[str] = field(default_factory=list)
    untrusted_directories: list[Path] = field(default_factory=list)

    def install(self) -> None:
        """Make this the user's code in a worker, replacing that of any earlier job."""
        global _installed_bundle
        if self == _installed_bundle:
            return
        for name in [*_installed_bundle.sources, *self.sources]:
            sys.modules.pop(name, None)
        sys.meta_path[:] = [self, *(one for one in sys.meta_path if one is not _installed_bundle)]
        _installed_bundle = self
        IMPORT_GUARD.set_directories(self.untrusted_directories)
        _extend_sys_path(self.directories)

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        if (source := self.sources.get(name)) is None:
            return None
        locations = [str(Path(source.path).parent)] if source.is_package else None
        return importlib.util.spec_from_file_location(
            name, source.path, loader=self, submodule_search_locations=locations
        )

    def get_filename(self, name: str) -> str:
        return self.sources[name].path

    def get_data(self, path: str) -> bytes:
        texts = (source.text for source in self.sources.values() if source.path == path)
        return Path(path).read_bytes() if (text := next(texts, None)) is None else text


_installed_bundle = CodeBundle()
_search_directories: list[Path] = []
_pickles: dict[str, bytes] = {}
_source_cache: dict[str, tuple[ModuleSpec, ModuleSource]] = {}


def add_search_directory(directory: Path) -> None:
    """Search `directory` for the user's modules, after everything that is installed."""
    if (directory := directory.resolve()) not in _search_directories:
        _search_directories.append(directory)


def canonicalize_name(name: str) -> str:
    """Return `module:Name` for any spelling of the module: `lab/maze.py` is `lab.maze`."""
    module, _, attribute = (part.strip() for part in name.partition(":"))
    parts = PurePosixPath(module.removesuffix(".py").replace("\\", "/")).parts
    if not parts or not attribute or parts[0] in ("/", "..", "~"):
        raise ValueError(
            f"{name!r:.80} should be MODULE:NAME, of a module that is installed, "
            "on PYTHONPATH or in the working directory"
        )
    return f"{'.'.join(parts)}:{attribute}"


def import_module(name: str) -> ModuleType:
    """Import a module that is installed, in the working directory, or in a search directory."""
    add_search_directory(Path.cwd())
    _extend_sys_path(_search_directories)
    importlib.invalidate_caches()  # a notebook may have just written the file
    try:
        return importlib.import_module(name)
    except UntrustedCodeError as error:
        raise ValueError(str(error)) from None
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise ValueError(
                IMPORT_GUARD.explain_missing_module(name)
                or f"no module {name} is installed, on PYTHONPATH or in {Path.cwd()}"
            ) from None
        raise ValueError(f"importing {name} raised {summarize_error(error)}") from error


def find(name: str) -> Any:
    """Return the object that `module:Name` refers to."""
    if (received := get_received_object(name)) is not None:
        return received
    module, _, attribute = name.partition(":")
    if (found := getattr(import_module(module), attribute, None)) is None:
        raise ValueError(f"{get_module_path(module)} defines no {attribute}")
    if module == "__main__":
        register_object(name, found)
    return found


def get_module_path(module: str) -> str:
    """Return the file of an imported module, which reveals one that shadows the user's."""
    return getattr(sys.modules[module], "__file__", None) or module


def register_object(name: str, value: Any) -> None:
    """Add an object that workers cannot import, such as a notebook's class, to later bundles."""
    add_search_directory(Path.cwd())
    _pickles[name] = cloudpickle.dumps(value)


def get_received_object(name: str) -> Any:
    """In a worker, return the object that the driver registered as `name`, or None."""
    pickled = _installed_bundle.pickles.get(name)
    return None if pickled is None else pickle.loads(pickled)


def build_bundle() -> CodeBundle:
    """Return all of the user's code that this process has imported."""
    untrusted = list(IMPORT_GUARD.directories)
    if not _search_directories:
        return CodeBundle(untrusted_directories=untrusted)
    main = vars(sys.modules["__main__"])
    script = None if main.get("__spec__") else main.get("__file__")  # `python -m` has no script
    directories = [*_search_directories, *([Path(script).resolve().parent] if script else [])]
    sources = {}
    for name, module in list(sys.modules.items()):
        spec = vars(module).get("__spec__") if isinstance(module, ModuleType) else None
        is_candidate = spec and spec.name == name and name.partition(".")[0] not in _OWN_PACKAGES
        if is_candidate and _get_import_root(spec) in directories and (text := read_source(spec)):
            sources[name] = text
    on_path = [one for one in map(str, directories) if one in sys.path]
    return CodeBundle(sources, dict(_pickles), on_path, untrusted)


def read_source(spec: Any) -> ModuleSource | None:
    """Return the source of a module as it was first read, or None if it is not Python source."""
    if spec.name in _source_cache and _source_cache[spec.name][0] is spec:
        return _source_cache[spec.name][1]
    locations = list(spec.submodule_search_locations or ())
    path = Path(locations[0], "__init__.py") if locations else Path(spec.origin or "")
    if path.suffix != ".py":
        return None
    source = ModuleSource(str(path), path.read_bytes() if path.exists() else b"", bool(locations))
    _source_cache[spec.name] = spec, source
    return source


def _get_import_root(spec: Any) -> Path:
    """Return the `sys.path` entry that a module was imported from."""
    location = next(iter(spec.submodule_search_locations or ()), spec.origin or "")
    return _resolve_directory(location.rsplit("/", spec.name.count(".") + 1)[0])


@functools.cache
def _resolve_directory(directory: str) -> Path:
    return Path(directory).resolve()


def _extend_sys_path(directories: Iterable[Path | str]) -> None:
    trusted = (str(one) for one in directories if not IMPORT_GUARD.find_directory(Path(one)))
    sys.path += [directory for directory in trusted if directory not in sys.path]
