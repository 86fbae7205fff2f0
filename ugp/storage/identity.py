"""`identity.json`: what a run was requested with, beyond the settings in its checkpoints."""

import math
from collections.abc import Collection
from typing import Any

from pydantic import Field

from ugp.config.fingerprint import CodeDigests, list_changed_modules, select_learning_settings
from ugp.config.loading import read_stored
from ugp.config.migrations import EARLIER_DEFAULTS
from ugp.config.schema import Settings, StrictModel
from ugp.storage.atomic_io import write_atomically
from ugp.storage.checkpoint import Checkpoint
from ugp.storage.run_directory import RunDirectory

IDENTITY_FORMAT = 2  # a run keeps the format that it began with
# A checkpoint has these after `auto` is resolved.
_AUTO_SETTINGS = {"envs", "max_lag", "predictor"}
CHANGED_DEFAULTS = {"evaluation_actions", "protocol_version", "observations"}  # since format 3
# A run from before `identity.json` may have any value for these unless the request names them:
# their requested values were not stored, or their defaults have changed.
_UNCONSTRAINED_FOR_LEGACY = {"envs", "max_lag", *CHANGED_DEFAULTS}


class RunIdentity(StrictModel):
    """The field names are stored keys."""

    format_version: int = IDENTITY_FORMAT
    requested: dict[str, Any]  # the settings in _AUTO_SETTINGS, as requested
    code: CodeDigests = Field(default_factory=dict)
    overrides: tuple[str, ...] = ()  # the settings that the first command named
    source_tasks: tuple[str, ...] | None = None  # the tasks that the source's run trained on
    is_legacy: bool = False  # whether the run began with checkpoint format 3 or earlier

    @classmethod
    def read(cls, directory: RunDirectory, checkpoint: Checkpoint) -> "RunIdentity":
        """Load the file, or derive what `checkpoint` implies if there is none."""
        if directory.identity.exists():
            return read_stored(directory.identity, cls, IDENTITY_FORMAT)
        settings = checkpoint.settings
        predictor = "central" if settings.predictor == "central" else "auto"
        requested = {"envs": settings.envs, "max_lag": "auto", "predictor": predictor}
        return cls(format_version=1, requested=requested, is_legacy=True)

    def write(self, directory: RunDirectory) -> None:
        write_atomically(directory.identity, self.model_dump_json(indent=2).encode())

    def update(self, settings: Settings, code: CodeDigests) -> "RunIdentity":
        """Return a copy that records the requested `settings` and adds `code`."""
        requested = settings.model_dump(include=_AUTO_SETTINGS)
        return self.model_copy(update={"requested": requested, "code": self.code | code})

    def get_requested_settings(self, checkpoint: Checkpoint) -> Settings:
        return checkpoint.settings.model_copy(update=self.requested)

    def matches(
        self,
        checkpoint: Checkpoint,
        settings: Settings,
        explicit: Collection[str],
        code: CodeDigests,
    ) -> bool:
        """Return whether this run learns as a new one with `settings` and `code` would.

        `explicit` names the settings that the user gave. The source is not compared.
        """
        resolved, expected = checkpoint.settings, select_learning_settings(settings)
        actual = select_learning_settings(self.get_requested_settings(checkpoint))
        different = {name for name in expected | actual if expected.get(name) != actual.get(name)}
        if self.is_legacy:
            different -= _UNCONSTRAINED_FOR_LEGACY - set(explicit)
        if self.format_version == 1 and "observations" not in explicit:
            different.discard("observations")  # whose default was detect
        for name, value in (item for table in EARLIER_DEFAULTS.values() for item in table.items()):
            if name not in {*explicit, *self.overrides} and getattr(resolved, name) == value:
                different.discard(name)
        if settings.max_lag == resolved.max_lag:
            different.discard("max_lag")
        if settings.envs != "auto":
            multiple = int(resolved.actors) * len(resolved.tasks) if self.is_legacy else 1
            if math.ceil(settings.envs / multiple) * multiple == resolved.envs:
                different.discard("envs")
        return not different and not list_changed_modules(self.code, code)
