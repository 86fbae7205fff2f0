"""The files of a run directory."""

import functools
import json
import platform
import re
from collections.abc import Mapping
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from ugp.config.schema import Settings
from ugp.errors import BadInputError
from ugp.storage.atomic_io import write_atomically
from ugp.storage.checkpoint import Checkpoint
from ugp.storage.directory import OutputDirectory
from ugp_envs.definitions import define_tasks

_CHECKPOINT_NAME = re.compile(r"step-(\d+)\.safetensors")
_PACKAGES = {"ugp", "torch", "ray", "ale-py", "gymnasium", "numpy", "opencv-python-headless"}


def sanitize_name(text: str) -> str:
    return re.sub(r"[^\w-]+", "_", text, flags=re.ASCII)[:120]


def get_checkpoint_name(checkpoint: Checkpoint) -> str:
    return f"step-{checkpoint.counters.steps:012d}.safetensors"


def list_checkpoints(directory: Path) -> dict[int, Path]:
    """Return the checkpoint files in `directory` by step, in ascending order."""
    names = ((_CHECKPOINT_NAME.fullmatch(path.name), path) for path in directory.glob("*"))
    return dict(sorted((int(name[1]), path) for name, path in names if name))


def load_agent_checkpoint(path: Path) -> Checkpoint:
    """Open a checkpoint file, or a run directory's latest one, and define its tasks."""
    checkpoint = (
        Checkpoint.load(path) if path.is_file() else RunDirectory(path).load_latest_checkpoint()
    )
    if checkpoint is None:
        raise BadInputError(
            f"{path} contains no checkpoint" if path.exists() else f"no run at {path}"
        )
    define_tasks(checkpoint.settings.define)
    return checkpoint


class RunDirectory(OutputDirectory):
    """The files of one training run."""

    marker_name = "checkpoint"
    output_names = (
        "config.toml",
        "episodes.csv",
        "evaluations.csv",
        "evaluation_failures.csv",
        "stream.csv",
        "summary.json",
        "tensorboard",
        "whathow.json",
    )

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.episodes = path / "episodes.csv"
        self.evaluations = path / "evaluations.csv"
        self.evaluation_failures = path / "evaluation_failures.csv"
        self.stream = path / "stream.csv"
        self.identity = path / "identity.json"
        self.tensorboard = path / "tensorboard"
        self._checkpoints = path / "checkpoints"
        self.unevaluated = self._checkpoints / "unevaluated"

    @property
    def is_initialized(self) -> bool:
        return bool(self._list_checkpoint_paths())

    @property
    def has_pending_evaluation(self) -> bool:
        return bool(list_checkpoints(self.unevaluated))

    def load_latest_checkpoint(self) -> Checkpoint | None:
        paths = self._list_checkpoint_paths()
        return Checkpoint.load(paths[-1]) if paths else None

    def write_config(self, settings: Settings) -> None:
        write_atomically(self.path / "config.toml", settings.to_toml().encode())

    def write_checkpoint(self, checkpoint: Checkpoint) -> None:
        self._checkpoints.mkdir(exist_ok=True)
        checkpoint.save(self._checkpoints / get_checkpoint_name(checkpoint))
        for old in self._list_checkpoint_paths()[: -checkpoint.settings.keep_checkpoints]:
            old.unlink()
        for partial in self._checkpoints.rglob(".step-*.partial"):
            partial.unlink()

    def write_summary(self, values: Mapping[str, Any]) -> None:
        summary = {**values, "versions": self._versions}
        write_atomically(self.path / "summary.json", json.dumps(summary, indent=2).encode())

    @functools.cached_property
    def _versions(self) -> dict[str, str]:
        versions = {"python": platform.python_version()}
        for package in sorted(_PACKAGES):
            # A job that runs from its uploaded working directory has no ugp installed.
            with suppress(metadata.PackageNotFoundError):
                versions[package] = metadata.version(package)
        return versions

    def _list_checkpoint_paths(self) -> list[Path]:
        return list(list_checkpoints(self._checkpoints).values())
