"""Reading study and run directories as arms, stages and seeds."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from ugp.config.fingerprint import compute_fingerprint, select_learning_settings
from ugp.config.schema import Settings
from ugp.errors import BadInputError
from ugp.reporting.evaluations import Evaluations, list_scores, read_evaluations
from ugp.sampling.baselines import BaselineScores
from ugp.sampling.episodes import EpisodeResult
from ugp.storage.checkpoint import Counters, Origin
from ugp.storage.identity import RunIdentity
from ugp.storage.run_directory import RunDirectory
from ugp.study.directory import StudyDirectory
from ugp.study.schema import Plan, describe_run
from ugp_envs.spec import TaskSpec


@dataclass(kw_only=True, eq=False)
class RunResult:
    """One run as of its latest checkpoint. `settings` are as requested."""

    path: Path
    settings: Settings
    identity: RunIdentity
    counters: Counters
    env_count: int
    finished: bool
    specs: dict[str, TaskSpec]
    evaluations: Evaluations
    origin: Origin | None
    agent: Origin
    source: "RunResult | None" = None  # the run that this one continued, if it was found
    # `complete_results` fills these, by task. `before` is from when an old task was last trained.
    before: dict[str, list[EpisodeResult]] = field(default_factory=dict)
    baselines: dict[str, BaselineScores] = field(default_factory=dict)
    unseen_tasks: list[str] = field(default_factory=list)  # later ones, for a shared head

    @property
    def old_tasks(self) -> tuple[str, ...]:
        return tuple(task for task in self.specs if task not in self.settings.tasks)

    def get_spec(self, task: str) -> TaskSpec:
        """An unseen task has the spaces of the shared head."""
        return self.specs.get(task) or next(iter(self.specs.values()))

    def get_episodes(self, task: str, step: int) -> list[EpisodeResult]:
        return self.evaluations.get(task, {}).get(step, [])

    def get_final_scores(self, task: str) -> list[float]:
        return list_scores(self.get_episodes(task, self.counters.steps)) if self.finished else []

    def get_curve(self, task: str) -> np.ndarray:
        """Return [points, (step, mean score)] of the evaluations on `task`."""
        by_step = sorted(self.evaluations.get(task, {}).items())
        points = [(step, fmean(s)) for step, results in by_step if (s := list_scores(results))]
        return np.array(points).reshape(-1, 2)


@dataclass(frozen=True, kw_only=True, eq=False)
class Stage:
    """A phase as one or more arms trained it."""

    name: str
    description: str
    runs: dict[int, RunResult]  # by seed, for the runs that have a usable checkpoint
    planned_seeds: list[int]
    stale_seeds: frozenset[int] = frozenset()  # whose parent has been retrained since

    @property
    def sample(self) -> RunResult:
        """Any one run, for what all seeds share."""
        return next(iter(self.runs.values()))


@dataclass(frozen=True, kw_only=True, eq=False)
class Arm:
    name: str
    stages: tuple[Stage, ...]
    phase_names: tuple[str, ...] = ()  # in a study, where arms share them
    phase_tasks: tuple[frozenset[str], ...] = ()  # likewise, even for runs that have not begun
    swept_settings: dict[str, Any] = field(default_factory=dict)

    def get_phase_name(self, index: int) -> str:
        return self.phase_names[index] if self.phase_names else self.stages[index].name


def read_arms(directories: list[Path]) -> tuple[list[Arm], dict[str, Plan], list[str]]:
    """Return the arms, each study's plan by its arms' name prefix, and the unreadable runs."""
    reader, arms, plans = _ResultReader(), list[Arm](), {}
    studies = [path for path in dict.fromkeys(directories) if StudyDirectory(path).is_initialized]
    for path in studies:
        is_unique = [other.name for other in studies].count(path.name) == 1
        prefix = "" if len(studies) == 1 else f"{path.name if is_unique else path}/"
        plans[prefix] = StudyDirectory(path).read_plan()
        arms += reader.read_study(StudyDirectory(path), plans[prefix], prefix)
    plain_runs = [path for path in dict.fromkeys(directories) if path not in studies]
    arms += reader.read_plain_runs(plain_runs, {arm.name for arm in arms})
    return arms, plans, reader.problems


class _ResultReader:
    def __init__(self) -> None:
        self._read_run = functools.cache(_read_run)
        self.problems: list[str] = []

    def read_study(self, directory: StudyDirectory, plan: Plan, prefix: str) -> list[Arm]:
        stages: dict[str, Stage] = {}
        for phase, parent in plan.list_phases():
            runs, stale_seeds = {}, set()
            for seed in plan.seeds:
                if (run := self._try_read_run(directory.get_run_path(phase, seed))) is None:
                    continue
                parent_stage = stages[parent.directory] if parent else None
                run.source = parent_stage.runs.get(seed) if parent_stage else None
                is_parent_stale = parent_stage and seed in parent_stage.stale_seeds
                if is_parent_stale or (run.source and run.source.agent != run.origin):
                    stale_seeds.add(seed)
                else:
                    runs[seed] = run
            stages[phase.directory] = Stage(
                name=prefix + plan.get_label(phase),
                description=phase.description,
                runs=runs,
                planned_seeds=list(plan.seeds),
                stale_seeds=frozenset(stale_seeds),
            )
        return [
            Arm(
                name=prefix + name,
                stages=tuple(stages[phase.directory] for phase in arm),
                phase_names=tuple(phase.name for phase in arm),
                phase_tasks=tuple(frozenset(phase.request["tasks"]) for phase in arm),
                swept_settings=plan.sweeps.get(name, {}),
            )
            for name, arm in plan.arms.items()
        ]

    def read_plain_runs(self, paths: list[Path], used_names: set[str]) -> list[Arm]:
        """Group runs that differ only in their seed into stages, after their sources' stages."""
        stages: dict[str, Stage] = {}
        chains: dict[str, list[Stage]] = {}
        for path in paths:
            if (last := self._read_run(path)) is None:
                raise BadInputError(f"{path} contains no study and no run")
            key, chain = "", []
            for run in self._find_lineage(last, paths):
                seed, key = run.settings.seed, _compute_stage_key(run, key)
                if key in stages and stages[key].runs.get(seed, run) is not run:
                    key += str(run.path)  # a repeat of a seed is a stage of its own
                if key not in stages:
                    name = str(run.path) if run.path.name in used_names else run.path.name
                    description = describe_run(run.settings)
                    stages[key] = Stage(
                        name=name, description=description, runs={}, planned_seeds=[]
                    )
                    used_names.add(name)
                stages[key].runs[seed] = run
                stages[key].planned_seeds[:] = stages[key].runs
                chain.append(stages[key])
            chains[key] = chain
        return [Arm(name=chain[-1].name, stages=tuple(chain)) for chain in chains.values()]

    def _find_lineage(self, run: RunResult, known_paths: list[Path]) -> list[RunResult]:
        """Return `run` after its ancestors, which are recognised by their weights' checksum."""
        for path in _iterate_source_candidates(run, known_paths):
            candidate = self._try_read_run(path, is_reported=False)
            if candidate and candidate is not run and candidate.agent == run.origin:
                run.source = candidate
                return [*self._find_lineage(candidate, known_paths), run]
        if run.origin:
            self.problems.append(
                f"the source of {run.path}, because its agent is no longer at "
                f"{run.settings.source}; name its directory too"
            )
        return [run]

    def _try_read_run(self, path: Path, *, is_reported: bool = True) -> RunResult | None:
        try:
            return self._read_run(path)
        except BadInputError as error:
            self.problems += [str(error)] if is_reported else []
            return None


def _iterate_source_candidates(run: RunResult, known_paths: list[Path]) -> Iterator[Path]:
    """Yield the source's stored path, where a move would have taken it, and then nearby runs."""
    if not run.settings.source:
        return
    stored = Path(run.settings.source)
    stored = stored.parent.parent if stored.parent.name == "checkpoints" else stored
    yield stored
    for ancestor in run.path.parents:
        yield from (ancestor.joinpath(*stored.parts[-n:]) for n in range(1, len(stored.parts)))
    yield from known_paths
    yield from sorted(path.parent for path in run.path.parent.glob("*/checkpoints"))


def _compute_stage_key(run: RunResult, parent_key: str) -> str:
    values = select_learning_settings(run.settings)
    values |= {"seed": None, "budget": run.settings.describe_budget()}
    values |= {"is_legacy": run.identity.is_legacy}
    return compute_fingerprint(values, run.identity.code, parent_key or run.settings.source)


def _read_run(path: Path) -> RunResult | None:
    directory = RunDirectory(path)
    if (checkpoint := directory.load_latest_checkpoint()) is None:
        return None
    identity = RunIdentity.read(directory, checkpoint)
    return RunResult(
        path=path,
        settings=identity.get_requested_settings(checkpoint),
        identity=identity,
        counters=checkpoint.counters,
        env_count=int(checkpoint.settings.envs),
        finished=checkpoint.finished and not directory.has_pending_evaluation,
        specs=checkpoint.specs,
        evaluations=read_evaluations(directory),
        origin=checkpoint.origin,
        agent=checkpoint.to_origin(),
    )
