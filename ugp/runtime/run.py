"""Opening a run: resolving its settings, validating its code, and locking its directory."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from ugp.config.fingerprint import CodeDigests, collect_code_digests, list_changed_modules
from ugp.config.loading import Layer, read_stored
from ugp.config.resolution import probe_spec, resolve_resumption
from ugp.config.schema import Settings
from ugp.config.task_selection import check_task_specs
from ugp.errors import BadInputError
from ugp.reporting.callbacks import MetricsListener
from ugp.runtime.checks import check_run, check_wrappers
from ugp.runtime.run_lookup import list_required_tasks, locate_run, resolve_new_run
from ugp.storage.checkpoint import Checkpoint
from ugp.storage.directory import resolve_persistent_path
from ugp.storage.identity import IDENTITY_FORMAT, RunIdentity
from ugp.storage.logs import EpisodeLog
from ugp.storage.run_directory import RunDirectory, load_agent_checkpoint
from ugp_envs.definitions import define_tasks
from ugp_envs.registry import describe_input, inspect_task, is_built_in
from ugp_envs.spec import TaskSpec


@dataclass(frozen=True, kw_only=True)
class Run:
    """A run continues from `resumed`, or else starts from `source`, or else from scratch."""

    directory: RunDirectory
    episodes: EpisodeLog
    settings: Settings
    identity: RunIdentity
    resumed: Checkpoint | None
    source: Checkpoint | None
    listener: MetricsListener | None = None
    launched: float = field(default_factory=time.time)

    @property
    def stored_specs(self) -> dict[str, TaskSpec]:
        """The specs of the tasks that the agent already has heads for."""
        earlier = self.resumed or self.source
        return earlier.specs if earlier else {}

    @property
    def known_specs(self) -> dict[str, TaskSpec]:
        """The specs of the trained tasks that are not built in."""
        return {
            task: self.stored_specs.get(task) or probe_spec(task, self.settings.observations)
            for task in self.settings.tasks
            if not is_built_in(task)
        }

    @property
    def env_construction_seconds(self) -> float:
        """The measured time to construct one env of each task in `known_specs`."""
        return sum(inspect_task(*item).construction_seconds for item in self.known_specs.items())

    @property
    def step(self) -> int:
        return self.resumed.counters.steps if self.resumed else 0

    @property
    def trained(self) -> bool:
        """Whether the budget is already exhausted."""
        return self.resumed is not None and self.settings.is_exhausted(self.resumed.counters)

    def describe_inputs(self) -> list[str]:
        """Return a line on the observations of each trained task."""
        protocol, specs = self.settings.protocol_id, self.known_specs
        return [describe_input(task, protocol, specs.get(task)) for task in self.settings.tasks]

    def reload(self) -> "Run":
        """Return the run as of its latest checkpoint, without the episodes logged after it."""
        resumed, episodes = (
            self.directory.load_latest_checkpoint(),
            EpisodeLog(self.directory.episodes),
        )
        episodes.load_recent(resumed.counters.steps if resumed else 0)
        source = None if resumed else self.source
        return replace(self, resumed=resumed, source=source, episodes=episodes)


@contextmanager
def open_run(request: Layer, run_dir: Path | None) -> Iterator[Run]:
    """Yield the run in `run_dir`, or in its default directory, and hold that directory's lock."""
    if request.get("source"):
        request = request | {"source": str(resolve_persistent_path(Path(request["source"])))}
    directory, recipe = locate_run(request, run_dir)
    if request.get("source") and directory.path.is_relative_to(request["source"]):
        raise BadInputError(f"--from never alters {request['source']}; choose another --run-dir")
    directory.check_usable()
    # Validated before the directory is modified, and again under its lock.
    run = _read_run(request, recipe, directory, None)
    check_run(run.settings, run.known_specs)
    with directory.hold_lock():
        if run.resumed or directory.is_initialized:
            run = _read_run(request, recipe, directory, run.source)
        run.episodes.load_recent(run.step)
        # A finished run of an earlier release gets the file only to record its code's digests.
        if not run.trained or (run.identity.code and not directory.identity.exists()):
            run.identity.write(directory)
        try:
            yield run
        finally:
            if not directory.is_initialized:
                directory.identity.unlink(missing_ok=True)


def _read_run(
    request: Layer, recipe: Layer, directory: RunDirectory, source: Checkpoint | None
) -> Run:
    if resumed := directory.load_latest_checkpoint():
        identity, source = RunIdentity.read(directory, resumed), None
        stored = _apply_moved_source(request, identity.get_requested_settings(resumed), resumed)
        settings = resolve_resumption(request, stored)
    else:
        if directory.identity.exists():  # raises unless a start that was killed left it
            read_stored(directory.identity, RunIdentity, IDENTITY_FORMAT)
        settings, source = resolve_new_run(request | recipe, source)
        source_tasks = source.settings.tasks if source else None
        identity = RunIdentity(requested={}, overrides=tuple(request), source_tasks=source_tasks)
    settings.check_layout()
    define_tasks(settings.define)
    earlier = resumed or source
    earlier_specs = earlier.specs if earlier else {}
    tasks = list_required_tasks(settings, earlier, is_new=not resumed)
    check_wrappers([task for task in tasks if task not in earlier_specs], settings.observations)
    check_task_specs({task: earlier_specs[task] for task in tasks if task in earlier_specs})
    code = collect_code_digests(settings, tasks)
    _check_code_unchanged(identity.code, code, directory)
    return Run(
        directory=directory,
        episodes=EpisodeLog(directory.episodes),
        settings=settings,
        identity=identity.update(settings, code),
        resumed=resumed,
        source=source,
    )


def _check_code_unchanged(
    stored: CodeDigests, current: CodeDigests, directory: RunDirectory
) -> None:
    if modules := list_changed_modules(stored, current):
        raise BadInputError(
            f"the code of {', '.join(modules)} has changed since the run in {directory.path} "
            "began; choose another --run-dir, with --from to keep that run's agent"
        )


def _apply_moved_source(request: Layer, stored: Settings, resumed: Checkpoint) -> Settings:
    """Accept the run's source under another path, and refuse another agent under its own."""
    path = request.get("source")
    if not (path and resumed.origin):
        return stored
    if path == stored.source and not _has_checkpoint(Path(path)):
        return stored
    if load_agent_checkpoint(Path(path)).to_origin() != resumed.origin:
        raise BadInputError(
            f"the run directory contains a different experiment (it began from another agent than "
            f"{path} now has); choose another --run-dir, or omit --from to resume it"
        )
    return stored.model_copy(update={"source": path})


def _has_checkpoint(path: Path) -> bool:
    return path.is_file() or RunDirectory(path).is_initialized
