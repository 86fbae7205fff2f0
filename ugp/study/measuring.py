"""Applying the metrics to every arm, stage and seed, and noting each value that is omitted."""

from collections.abc import Hashable, Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from ugp.config.fingerprint import hash_json, select_learning_settings
from ugp.config.schema import Continuation
from ugp.reporting.evaluations import list_scores
from ugp.sampling.episodes import EpisodeResult
from ugp.study.completion import is_legacy
from ugp.study.metrics import compute_mean_height, has_margin_over_random, normalize_gain
from ugp.study.results import Arm, RunResult, Stage

ALL_TASKS = ""
RESULT_COLUMNS = ("method", "seed", "phase", "task", "metric", "value")

# A note is a row of `results.csv` whose metric is METRIC_REASON. The keys are stored.
COUNTS = {
    "truncated_episodes": "episodes were cut short by ugp",
    "possibly_truncated_episodes": "episodes of an earlier release may have been cut when idle",
    "failed_episodes": "episodes failed, and have no score",
}
REASONS = COUNTS | {
    "excluded_unfinished": "excluded: the run has not finished",
    "excluded_stale": "excluded: its parent phase has been retrained",
    "excluded_not_evaluated": "excluded: there is no usable evaluation",
    "excluded_no_source": "excluded: the agent that last trained on the task was not found",
    "excluded_no_baseline": "excluded: the random policy could not be measured",
    "excluded_no_margin": "excluded: the reference score is not clearly above the random policy's",
    "below_best_baseline": "the score before did not exceed the best baseline policy's",
}

MetricValue = float | str  # a string is the key in REASONS for which there is no value


class Measurement(NamedTuple):
    """A row of `results.csv`. `method` is the arm."""

    method: str
    seed: int
    phase: str
    task: str
    metric: str
    value: float


class Note(NamedTuple):
    stage: Stage
    seed: int
    task: str
    metric: str
    reason: str
    episode_count: int = 1


class Measurements:
    """The metrics of the finished runs of `arms`."""

    def __init__(self, arms: Sequence[Arm]) -> None:
        self.arms, self.notes = arms, list[Note]()
        self._values: dict[tuple[Stage, str, str], dict[int, float]] = {}
        # Each stage that has a run, with the stages of an arm up to and including it.
        self.histories = {
            stage: arm.stages[: index + 1]
            for arm in arms
            for index, stage in enumerate(arm.stages)
            if stage.runs
        }
        self._fine_tunings = {
            self._get_curriculum(stage): stage
            for stage, history in reversed(self.histories.items())
            if stage.sample.old_tasks and not any(s.runs and has_plugin(s) for s in history)
        }
        self._first_phases = {
            _hash_recipe(stage.sample): stage
            for stage in sorted(self.histories, key=has_plugin)[::-1]
            if not stage.sample.settings.source
        }
        for stage in dict.fromkeys(stage for arm in arms for stage in arm.stages):
            for seed in stage.planned_seeds:
                if seed in stage.runs and stage.runs[seed].finished:
                    self._measure_run(stage, seed)
                else:
                    reason = "stale" if seed in stage.stale_seeds else "unfinished"
                    self._record(stage, seed, ALL_TASKS, "score", f"excluded_{reason}")

    def get(self, stage: Stage, metric: str, task: str = ALL_TASKS) -> dict[int, float]:
        """Return the values by seed."""
        return self._values.get((stage, task, metric), {})

    def has_notes(self, stage: Stage, metric: str, task: str = ALL_TASKS) -> bool:
        """Return whether a note concerns this value, or a score that it is computed from."""
        tasks = stage.sample.old_tasks if metric == "retention" else stage.sample.settings.tasks
        return any(
            note.stage is stage
            and note.metric in (metric, "score")
            and note.task in (ALL_TASKS, *(tasks if task == ALL_TASKS else [task]))
            for note in self.notes
        )

    def list_rows(self) -> Iterator[Measurement]:
        for arm in self.arms:
            phases = {stage: arm.get_phase_name(index) for index, stage in enumerate(arm.stages)}
            for (stage, task, metric), by_seed in self._values.items():
                for seed, value in by_seed.items() if stage in phases else ():
                    yield Measurement(arm.name, seed, phases[stage], task, metric, value)
            for stage, seed, task, metric, reason, count in self.notes:
                if phase := phases.get(stage):
                    yield Measurement(arm.name, seed, phase, task, f"{metric}_{reason}", count)

    def find_fine_tuning(self, stage: Stage) -> Stage | None:
        """Return the stage with the same curriculum and no plug-in."""
        return self._fine_tunings.get(self._get_curriculum(stage))

    def find_scratch(self, stage: Stage) -> Stage | None:
        """Return the first stage that learns the same tasks from scratch, with the same recipe."""
        return self._first_phases.get(_hash_recipe(stage.sample))

    def _get_curriculum(self, stage: Stage) -> Hashable:
        runs = [earlier.sample for earlier in self.histories[stage] if earlier.runs]
        phases = ((_hash_recipe(run), run.settings.describe_budget()) for run in runs)
        return frozenset(stage.sample.old_tasks), tuple(phases)

    def _record(self, stage: Stage, seed: int, task: str, metric: str, value: MetricValue) -> None:
        if isinstance(value, str):
            self.notes.append(Note(stage, seed, task, metric, value))
        else:
            self._values.setdefault((stage, task, metric), {})[seed] = value

    def _measure_run(self, stage: Stage, seed: int) -> None:
        run, task_values = stage.runs[seed], dict[str, list[float]]()
        for task in (*run.old_tasks, *run.settings.tasks):
            self._count_episodes(
                stage, seed, task, "score", run.get_episodes(task, run.counters.steps)
            )
            by_step = run.evaluations.get(task, {})
            curve = [e for step in by_step if 0 < step < run.counters.steps for e in by_step[step]]
            self._count_episodes(stage, seed, task, "curve", curve)
            if task in run.baselines and (cut_count := run.baselines[task].truncated):
                self.notes.append(
                    Note(stage, seed, task, "baseline", "truncated_episodes", cut_count)
                )
            if not (scores := run.get_final_scores(task)):
                self._record(stage, seed, task, "score", "excluded_not_evaluated")
                continue
            self._record(stage, seed, task, "score", fmean(scores))
            self._record(stage, seed, task, "games", len(scores))
            measure = self._measure_old_task if task in run.old_tasks else self._measure_new_task
            for metric, value in measure(stage, seed, task):
                if metric != "new_score":
                    self._record(stage, seed, task, metric, value)
                # Forgetting is in each task's own units, so it has no mean over tasks.
                if metric != "forgetting" and not isinstance(value, str):
                    task_values.setdefault(metric, []).append(value)
        for metric, values in task_values.items():
            self._record(stage, seed, ALL_TASKS, metric, fmean(values))

    def _count_episodes(
        self, stage: Stage, seed: int, task: str, metric: str, episodes: Sequence[EpisodeResult]
    ) -> None:
        limit = stage.runs[seed].settings.stall_steps if is_legacy(episodes) else 0
        counts = {
            "truncated_episodes": sum(one.is_cut for one in episodes),
            "possibly_truncated_episodes": sum(
                limit != "adaptive" and 0 < limit <= one.length for one in episodes
            ),
            "failed_episodes": sum(one.error is not None for one in episodes),
        }
        self.notes += (Note(stage, seed, task, metric, *item) for item in counts.items() if item[1])

    def _measure_old_task(
        self, stage: Stage, seed: int, task: str
    ) -> Iterator[tuple[str, MetricValue]]:
        run = stage.runs[seed]
        self._count_episodes(stage, seed, task, "retention", run.before.get(task, []))
        before, after = _pair_scores(
            run.before.get(task, []), run.get_episodes(task, run.counters.steps)
        )
        if not (before and after):
            reason = "excluded_not_evaluated" if task in run.before else "excluded_no_source"
            yield from (("forgetting", reason), ("retention", reason))
            return
        yield "forgetting", fmean(before) - fmean(after)
        yield "retention", (retention := _compute_ratio(run, task, fmean(after), before))
        if not isinstance(retention, str) and fmean(before) <= run.baselines[task].best:
            yield "retention", "below_best_baseline"

    def _measure_new_task(
        self, stage: Stage, seed: int, task: str
    ) -> Iterator[tuple[str, MetricValue]]:
        if not (run := stage.runs[seed]).settings.source:
            return
        yield "new_score", (score := fmean(run.get_final_scores(task)))
        if fine_tuning := self.find_fine_tuning(stage):
            yield "new_gain", _compute_ratio(run, task, score, _pool_scores(fine_tuning, task))
        if scratch := self.find_scratch(stage):
            yield "forward_transfer", _compute_forward_transfer(run, scratch, task)


def has_plugin(stage: Stage) -> bool:
    """Return whether a retention or a plasticity method acts in `stage`."""
    settings = stage.sample.settings
    is_applicable = bool(stage.sample.old_tasks) if settings.source else settings.has_retention
    return (is_applicable and settings.retention != "none") or settings.plasticity != "none"


def _compute_ratio(run: RunResult, task: str, score: float, reference: list[float]) -> MetricValue:
    if not reference:
        return "excluded_not_evaluated"
    if (baseline := run.baselines.get(task)) is None:
        return "excluded_no_baseline"
    if not has_margin_over_random(reference, baseline):
        return "excluded_no_margin"
    return normalize_gain(score, fmean(reference), baseline.random)


def _compute_forward_transfer(run: RunResult, scratch: Stage, task: str) -> MetricValue:
    if (baseline := run.baselines.get(task)) is None:
        return "excluded_no_baseline"

    def has_curve(one: RunResult) -> bool:
        return one.settings.evaluated == "all" and bool(one.get_final_scores(task))

    references = {seed: one for seed, one in scratch.runs.items() if has_curve(one)}
    if not references or not has_curve(run):
        return "excluded_not_evaluated"
    last_step = min(one.counters.steps for one in (run, *references.values()))

    def compute_area(one: RunResult) -> float:
        if (curve := one.get_curve(task))[0, 0] > 0:  # an untrained head starts at random
            curve = np.vstack([[0, baseline.random], curve])
        return compute_mean_height(curve, last_step)

    areas = {seed: compute_area(one) for seed, one in references.items()}
    # Paired with the same seed where possible, so that the interval covers both runs' noise.
    advantage = compute_area(run) - areas.get(run.settings.seed, fmean(areas.values()))
    # The denominator is the final score, because the early area is too close to random's.
    return _compute_ratio(run, task, baseline.random + advantage, _pool_scores(scratch, task))


def _pool_scores(stage: Stage, task: str) -> list[float]:
    return [score for run in stage.runs.values() for score in run.get_final_scores(task)]


def _pair_scores(
    before: Sequence[EpisodeResult], after: Sequence[EpisodeResult]
) -> tuple[list[float], list[float]]:
    """Return both sides' scores, over the episode indices that have a score on both sides."""
    if is_legacy(before) or is_legacy(after) or not list_scores(before):
        return list_scores(before), list_scores(after)
    first, second = ({e.episode: e.score for e in side if not e.error} for side in (before, after))
    indices = sorted(first.keys() & second.keys())
    return [first[i] for i in indices], [second[i] for i in indices]


def _hash_recipe(run: RunResult) -> str:
    """Hash the tasks, code and settings of `run`, except its seed and its plug-ins."""
    excluded = {"seed", "define", "observations", "envs", "max_lag", *Continuation.model_fields}
    excluded |= {"plasticity", "plasticity_options"}
    values = {k: v for k, v in select_learning_settings(run.settings).items() if k not in excluded}
    code = [
        run.identity.code.get(name)
        for name in (run.settings.trunk, run.settings.loss, *values["tasks"])
    ]
    return hash_json(values | {"code": code})
