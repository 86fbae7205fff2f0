"""Digests of the user's code behind a task, trunk or retention method.

The digests ignore comments, blank lines and line endings. They cover the defining module and what
it imports, transitively, except for other installed packages.
"""

import ast
import hashlib
import importlib.util
import inspect
import io
import sys
import tokenize
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache, partial
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from gymnasium.envs.registration import EnvSpec

from ugp_envs.user_code import read_source

_LIBRARIES = {"ugp", "ugp_envs", "gymnasium", "torch", "numpy", *sys.stdlib_module_names}
_CACHED_MODULE_COUNT = 1024  # each run of a study parses the same sources
_IGNORED_TOKENS = (tokenize.COMMENT, tokenize.NL)
_LAYOUT_TOKENS = (tokenize.NEWLINE, tokenize.INDENT, tokenize.DEDENT)
_PLAIN_TYPES = (bool, int, float, complex, str, bytes, type(None), np.generic, range)
# Class attributes that the interpreter sets, some of them to line numbers.
_CLASS_METADATA = {"__firstlineno__", "__static_attributes__", "__slotnames__", "__doc__"}


def compute_code_digests(name: str, definition: Any) -> dict[str, str]:
    """Return a digest for each module that `definition` depends on.

    What `__main__` defines has one digest under `name`, so that the rest of a script or notebook
    can change.
    """
    roots = {name.rpartition(":")[0]}
    description = _ObjectDescriber(roots).describe(definition)
    digests = {
        module: _hash_text(_normalize_source(text)) for module, text in _find_sources(roots).items()
    }
    if name.rpartition(":")[0] in ("", "__main__"):
        digests[name] = _hash_text(description)
    return digests


class _ObjectDescriber:
    """Describes objects of `__main__` by content, and adds other objects' modules to `modules`."""

    def __init__(self, modules: set[str]) -> None:
        self._modules, self._visited = modules, dict[int, Any]()

    def describe(self, value: Any) -> str:
        if isinstance(value, _PLAIN_TYPES):
            return repr(value)
        if id(value) in self._visited:
            return "..."
        self._visited[id(value)] = value  # the reference keeps its id unique
        if isinstance(value, np.ndarray):
            return hashlib.sha256(np.ascontiguousarray(value).tobytes()).hexdigest()
        if isinstance(value, ModuleType):
            self._modules.add(value.__name__)
            return value.__name__
        if isinstance(value, set | frozenset):
            return repr(sorted(map(self.describe, value)))
        if isinstance(value, type | FunctionType) and value.__module__ != "__main__":
            self._modules.add(value.__module__)
            return value.__qualname__
        return f"{type(value).__name__}({','.join(map(self.describe, self._get_parts(value)))})"

    def _get_parts(self, value: Any) -> list[Any]:
        match value:
            case Mapping():
                return list(value.items())
            case list() | tuple():
                return list(value)
            case EnvSpec():
                layers: list[Any] = [value, *value.additional_wrappers]
                entry_points = [self._resolve_entry_point(one.entry_point) for one in layers]
                wrapper_kwargs = [wrapper.kwargs for wrapper in value.additional_wrappers]
                return [entry_points, value.kwargs, value.max_episode_steps, wrapper_kwargs]
            case type():
                members = {k: v for k, v in vars(value).items() if k not in _CLASS_METADATA}
                return [value.__bases__, members]
            case FunctionType():
                names = sorted(_list_global_names(value.__code__) & value.__globals__.keys())
                return [
                    _get_function_source(value),
                    [value.__globals__[name] for name in names],
                    [cell.cell_contents for cell in value.__closure__ or ()],
                    value.__defaults__,
                    value.__kwdefaults__,
                ]
            case staticmethod() | classmethod():
                return [value.__func__]
            case property():
                return [value.fget, value.fset]
            case partial():
                return [value.func, value.args, value.keywords]
        package = type(value).__module__.partition(".")[0]
        if package in sys.stdlib_module_names and "Namespace" not in type(value).__name__:
            return [str(value) if isinstance(value, PurePath) else None]  # loggers, files, locks
        public = {k: v for k, v in getattr(value, "__dict__", {}).items() if k[0] != "_"}
        return [type(value), public]

    def _resolve_entry_point(self, entry_point: Any) -> Any:
        if not isinstance(entry_point, str):
            return entry_point
        module, _, attribute = entry_point.partition(":")
        self._modules.add(module)
        return getattr(sys.modules[module], attribute) if module == "__main__" else attribute


def _list_global_names(code: CodeType) -> set[str]:
    nested = (one for one in code.co_consts if isinstance(one, CodeType))
    return set(code.co_names).union(*map(_list_global_names, nested))


def _get_function_source(function: FunctionType) -> str:
    try:
        return _normalize_source(inspect.getsource(function.__code__).encode())
    except (OSError, SyntaxError, tokenize.TokenError):  # defined by `exec`, or on standard input
        constants = [one for one in function.__code__.co_consts if isinstance(one, _PLAIN_TYPES)]
        return repr((function.__code__.co_code, function.__code__.co_names, constants))


def _find_sources(roots: set[str]) -> dict[str, bytes]:
    """Return the source of `roots` and of the user's modules that they import, by module name."""
    root_packages = {root.partition(".")[0] for root in roots}
    pending, visited, sources = list(roots), {"", "__main__"}, {}
    while pending:
        if (name := pending.pop()) in visited:
            continue
        visited.add(name)
        package = name.partition(".")[0]
        if package in _LIBRARIES or not (spec := _find_spec(name)):
            continue
        is_installed = "-packages/" in (spec.origin or "")
        if (package in root_packages or not is_installed) and (source := read_source(spec)):
            sources[name] = source.text
            pending += [name.rpartition(".")[0], *_list_imports(source.text, spec.parent)]
    return {name: text for name, text in sources.items() if text}


def _find_spec(name: str) -> ModuleSpec | None:
    """Find a module without importing it or its parents."""
    if spec := getattr(sys.modules.get(name), "__spec__", None):
        return spec
    if not (parent_name := name.rpartition(".")[0]):
        with suppress(ImportError, ValueError):
            return importlib.util.find_spec(name)
        return None
    locations = (parent := _find_spec(parent_name)) and parent.submodule_search_locations
    with suppress(KeyError):  # a namespace package whose parent is not imported
        return PathFinder.find_spec(name, list(locations)) if locations else None
    return None


@lru_cache(_CACHED_MODULE_COUNT)
def _list_imports(text: bytes, package: str | None) -> tuple[str, ...]:
    names: list[str] = []
    with suppress(SyntaxError, ImportError):
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Import):
                names += (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                names += (base, *(f"{base}.{alias.name}" for alias in node.names))
    return tuple(names)


@lru_cache(_CACHED_MODULE_COUNT)
def _normalize_source(text: bytes) -> str:
    source = importlib.util.decode_source(text)
    try:
        tokens = list(tokenize.generate_tokens(io.StringIO(source).readline))
    except (SyntaxError, tokenize.TokenError):
        return source
    return " ".join(
        tokenize.tok_name[token.type] if token.type in _LAYOUT_TOKENS else token.string
        for token in tokens
        if token.type not in _IGNORED_TOKENS
    )


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]
