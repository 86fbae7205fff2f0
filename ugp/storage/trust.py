"""Which directories came with a stored run, so that the code in them must not be imported."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ugp.errors import convert_value_errors
from ugp.storage.directory import resolve_persistent_path
from ugp.storage.run_directory import RunDirectory
from ugp_envs import user_code


def list_untrusted_directories(
    paths: Iterable[str | os.PathLike[str]], typed_settings: Mapping[str, Any] | None = None
) -> list[Path]:
    """Return the run and study directories that contain `paths`.

    A directory is trusted if the user named one of its modules in `typed_settings`.
    """
    found = (_find_enclosing_directory(resolve_persistent_path(Path(path))) for path in paths)
    if not (directories := [directory for directory in found if directory]):
        return []
    typed = typed_settings or {}
    classes = (typed.get(setting, "") for setting in ("trunk", "loss", "retention", "plasticity"))
    for name in (*typed.get("tasks", ()), *classes):
        if module := name.rpartition(":")[0]:
            with convert_value_errors():
                user_code.import_module(module)
            path = Path(user_code.get_module_path(module))
            directories = [one for one in directories if not path.is_relative_to(one)]
    return directories


def _find_enclosing_directory(path: Path) -> Path | None:
    """Return the outermost run or study directory that `path` is a part of."""
    run = next((one for one in (path, *path.parents[:3]) if _is_part_of_run(path, one)), None)
    if run and run.parent.parent.name == "runs" and (run.parents[2] / "study.json").exists():
        return run.parents[2]
    return run or (path if (path / "study.json").exists() else None)


def _is_part_of_run(path: Path, directory: Path) -> bool:
    return (path == directory or path.is_file()) and RunDirectory(directory).is_initialized
