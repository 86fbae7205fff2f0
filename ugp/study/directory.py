"""A study's directory: its name, its plan, and the run directory of each phase."""

import itertools
import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from ugp.config.fingerprint import hash_json
from ugp.config.loading import read_stored
from ugp.config.migrations import get_earlier_defaults
from ugp.config.resolution import probe_spec
from ugp.errors import BadInputError
from ugp.storage.atomic_io import write_atomically
from ugp.storage.directory import OutputDirectory, resolve_persistent_path
from ugp.storage.identity import CHANGED_DEFAULTS, RunIdentity
from ugp.storage.run_directory import RunDirectory
from ugp.study.planning import PlannedStudy, plan_study
from ugp.study.schema import PLAN_FORMAT, Phase, Plan
from ugp.study.study_file import StudySource, get_default_name

logger = logging.getLogger(__name__)


class StudyDirectory(OutputDirectory):
    """The files of one study."""

    output_names = ("results.csv", "report.html", "checkpoints")
    marker_name = "study.json"

    def get_run_path(self, phase: Phase, seed: int) -> Path:
        return self.path / "runs" / phase.directory / f"seed-{seed}"

    def write_plan(self, plan: Plan) -> None:
        content = plan.model_dump_json(indent=2, by_alias=True)
        write_atomically(self.path / self.marker_name, content.encode())

    def read_plan(self) -> Plan:
        return read_stored(self.path / self.marker_name, Plan, PLAN_FORMAT)

    def supersede(self, path: Path) -> None:
        """Move `path` from `runs/` to `superseded/`, under a name that is not taken."""
        target = self.path / "superseded" / path.relative_to(self.path / "runs")
        names = (target.with_name(f"{target.name}.{n}") for n in itertools.count(2))
        target = next(one for one in itertools.chain([target], names) if not one.exists())
        target.parent.mkdir(parents=True, exist_ok=True)
        path.rename(target)
        logger.info(f"Moved {path.relative_to(self.path)} to {target.relative_to(self.path)}.")

    def bind_runs(self, planned: PlannedStudy) -> PlannedStudy:
        """Return `planned` with each phase pointing at its existing runs, whatever their name."""
        unclaimed = {path.name.split("-")[-1]: path for path in sorted(self.path.glob("runs/*-*"))}
        links, bound = planned.plan.list_phases(), dict[str, Phase]()
        for phase, _ in links:
            if path := unclaimed.pop(phase.directory.split("-")[-1], None):
                bound[phase.directory] = phase.model_copy(update={"directory": path.name})
        depths = {
            one.directory: n for arm in planned.plan.arms.values() for n, one in enumerate(arm)
        }
        # A legacy run may match any `max_lag` left at auto, so explicit values choose first.
        links.sort(key=lambda link: (depths[link[0].directory], "max_lag" not in link[0].request))
        for phase, parent in (link for link in links if link[0].directory not in bound):
            bound[phase.directory] = phase
            for fingerprint, path in unclaimed.items():
                parent_name = bound[parent.directory].directory if parent else None
                if adopted := _adopt_legacy_runs(path, phase, parent_name, planned):
                    bound[phase.directory] = adopted
                    del unclaimed[fingerprint]
                    break
        arms = {
            name: tuple(bound[one.directory].model_copy(update={"name": one.name}) for one in arm)
            for name, arm in planned.plan.arms.items()
        }
        return PlannedStudy(
            planned.plan.model_copy(update={"arms": arms}),
            {bound[name].directory: settings for name, settings in planned.settings.items()},
            {bound[name].directory: code for name, code in planned.code.items()},
        )


def open_study(
    config: StudySource, preset: str | None, seeds: object, run_dir: Path | None
) -> tuple[PlannedStudy, StudyDirectory]:
    """Return the plan of the file `config`, and `run_dir` or the file's own default directory."""
    path = resolve_persistent_path(run_dir or Path("runs", get_default_name(config, preset)))
    directory = StudyDirectory(path)
    stored = directory.read_plan() if directory.is_initialized else None
    planned = plan_study(config, preset, seeds, **_get_pinned_defaults(directory, stored))
    is_taken = stored and not _is_same_study(stored, planned.plan, run_dir is None)
    if run_dir and is_taken:
        raise BadInputError(f"{path} contains another study; choose another --run-dir")
    suffix = hash_json({"config": planned.plan.config or sorted(_list_phase_tasks(planned.plan))})
    separate = StudyDirectory(Path(f"{path}-{suffix[:6]}"))
    if not run_dir and (is_taken or separate.is_initialized):
        stored = separate.read_plan() if separate.is_initialized else None
        return plan_study(config, preset, seeds, **_get_pinned_defaults(separate, stored)), separate
    return planned, directory


def _get_pinned_defaults(directory: StudyDirectory, stored: Plan | None) -> dict[str, Any]:
    """Return the defaults that a stored study began under, where they have changed since."""
    if stored is None:
        return {}
    pinned = stored.model_dump(include={"observations"})
    implied = get_earlier_defaults(stored.format_version)
    pinned["earlier_defaults"] = implied | stored.earlier_defaults
    if stored.format_version <= 2:
        pinned["observations"] = "image" if _has_converted_images(directory, stored) else "detect"
    return pinned


def _has_converted_images(directory: StudyDirectory, stored: Plan) -> bool:
    if stored.format_version > 1:
        return stored.keeps_images
    for path in directory.path.glob("runs/*/seed-*"):
        with suppress(BadInputError):  # a damaged run, or a task that is no longer importable
            checkpoint = RunDirectory(path).load_latest_checkpoint()
            for task, spec in checkpoint.specs.items() if checkpoint else ():
                if not spec.vector_size and probe_spec(task, "detect").vector_size:
                    return True
    return False


def _is_same_study(stored: Plan, plan: Plan, is_default_directory: bool) -> bool:
    """A dict, or a file whose stored path is missing or stale, is recognised by its phases."""
    if plan.config == "<cora>" and "heads" not in stored.list_phases()[0][0].request:
        return False  # an earlier release's, which had another protocol and separate heads
    if plan.config and stored.config == plan.config:
        return True
    if is_default_directory and stored.config and Path(stored.config).exists():
        return False
    current, previous = _list_phase_tasks(plan), _list_phase_tasks(stored)
    return current <= previous or previous <= current


def _list_phase_tasks(plan: Plan) -> set[tuple[str, ...]]:
    return {(phase.name, *phase.request["tasks"]) for phase, _ in plan.list_phases()}


def _adopt_legacy_runs(
    path: Path, phase: Phase, parent_name: str | None, planned: PlannedStudy
) -> Phase | None:
    """Return `phase` bound to `path`, if an earlier release trained the same phase there."""
    settings, code = planned.settings[phase.directory], planned.code[phase.directory]
    runs, explicit = [], set(phase.request)
    if settings.observations == planned.plan.observations:
        explicit.discard("observations")
    for directory in map(RunDirectory, sorted(path.glob("seed-*"))):
        with suppress(BadInputError):  # a damaged run fails later, and alone
            if checkpoint := directory.load_latest_checkpoint():
                if not (identity := RunIdentity.read(directory, checkpoint)).is_legacy:
                    continue
                stored = checkpoint.settings
                expected = settings.model_copy(update={"seed": stored.seed})
                if (
                    (stored.source and Path(stored.source).parent.name) != parent_name
                    or stored.describe_budget() != settings.describe_budget()
                    or not identity.matches(checkpoint, expected, explicit, code)
                ):
                    return None
                runs.append((directory, identity))
    if not runs:
        return None
    for directory, identity in runs if code else ():
        identity.model_copy(update={"code": code}).write(directory)  # later edits are then noticed
    # Further seeds must get the same settings, where the defaults have changed.
    pinned = stored.model_dump(include=CHANGED_DEFAULTS - {"observations"})
    return phase.model_copy(update={"directory": path.name, "request": phase.request | pinned})
