"""The literature's metrics of a whole sequence of phases, for each arm and seed."""

from collections.abc import Iterator, Sequence
from itertools import takewhile
from statistics import fmean

import numpy as np

from ugp.study.measuring import ALL_TASKS, Measurement, Measurements
from ugp.study.metrics import compute_mean_height
from ugp.study.results import Arm, RunResult
from ugp_envs.reference_scores import normalize_score

_CORA_SCALE = 10

_Row = tuple[int, str, str, float]  # phase index, task, metric, value


class SequenceMeasurements:
    """Unlike those of `Measurements`, these values can differ between arms that share a phase."""

    def __init__(self, measurements: Measurements) -> None:
        self.arms, self._measurements = measurements.arms, measurements
        self._values: dict[tuple[Arm, int, str, str], dict[int, float]] = {}
        for arm in self.arms:
            for seed in arm.stages[0].runs:
                candidates = (stage.runs.get(seed) for stage in arm.stages)
                runs = [run for run in takewhile(lambda r: r and r.finished, candidates) if run]
                rows = [*_measure_matrix(runs), *self._measure_transfer(arm, runs)]
                rows += _measure_cora(runs) if len(runs) == len(arm.stages) else []
                for index, task, metric, value in rows:
                    self._values.setdefault((arm, index, task, metric), {})[seed] = value

    def get(
        self, arm: Arm, metric: str, task: str = ALL_TASKS, index: int = -1
    ) -> dict[int, float]:
        """Return the values after the phase `index`, by seed."""
        return self._values.get((arm, index % len(arm.stages), task, metric), {})

    def get_final_performances(self, arm: Arm) -> np.ndarray:
        """Return [tasks, seeds], in order of task name, for the seeds that have every score."""
        runs = [arm.stages[-1].runs[seed] for seed in self.get(arm, "average_performance")]
        return np.array([[_get_performances(run)[t] for t in sorted(run.specs)] for run in runs]).T

    def list_rows(self) -> Iterator[Measurement]:
        for (arm, index, task, metric), by_seed in self._values.items():
            for seed, value in by_seed.items():
                yield Measurement(arm.name, seed, arm.get_phase_name(index), task, metric, value)

    def _measure_transfer(self, arm: Arm, runs: Sequence[RunResult]) -> Iterator[_Row]:
        """Yield (AUC − AUC from scratch) / (1 − AUC from scratch), and its mean so far."""
        values = []
        for index, run in enumerate(runs[1:], 1):
            scratch = self._measurements.find_scratch(arm.stages[index])
            references = [one for one in scratch.runs.values() if one.finished] if scratch else []
            for task in run.settings.tasks if references else ():
                last_step = min(one.counters.steps for one in (run, *references))
                area, *areas = (_compute_area(one, task, last_step) for one in (run, *references))
                if np.isfinite([area, *areas]).all() and (reference := fmean(areas)) < 1:
                    values.append((area - reference) / (1 - reference))
                    yield index, task, "cw_forward_transfer", values[-1]
            if values:
                yield index, ALL_TASKS, "cw_forward_transfer", fmean(values)


def to_performance(task: str, score: float) -> float:
    """Return the human-normalised score of an Atari game that has one, and otherwise `score`."""
    normalized = normalize_score(task, score)
    return score if normalized is None else normalized


def _get_performances(run: RunResult) -> dict[str, float]:
    scores = {task: run.get_final_scores(task) for task in run.specs}
    return {task: to_performance(task, fmean(one)) for task, one in scores.items() if one}


def _compute_area(run: RunResult, task: str, last_step: int) -> float:
    """Return NaN unless there is a curve, on a scale where 1 is success or the human score."""
    curve = run.get_curve(task)
    if run.settings.evaluated != "all" or not len(curve) or task not in run.baselines:
        return np.nan
    if curve[0, 0] > 0:
        curve = np.vstack([[0, run.baselines[task].random], curve])
    if normalize_score(task, 0) is None and (abs(curve[:, 1]) > 1).any():
        return np.nan
    return to_performance(task, compute_mean_height(curve, last_step))


def _measure_matrix(runs: Sequence[RunResult]) -> Iterator[_Row]:
    best, when_trained = dict[str, float](), dict[str, float]()
    for index, run in enumerate(runs):
        current, old_tasks = _get_performances(run), run.old_tasks
        if len(current) == len(run.specs):
            yield index, ALL_TASKS, "average_performance", fmean(current.values())
        if old_tasks and all(task in current and task in when_trained for task in old_tasks):
            losses = [best[task] - current[task] for task in old_tasks]
            changes = [current[task] - when_trained[task] for task in old_tasks]
            yield index, ALL_TASKS, "average_forgetting", fmean(losses)
            yield index, ALL_TASKS, "backward_transfer", fmean(changes)
        best |= {task: max(value, best.get(task, value)) for task, value in current.items()}
        when_trained = {task: value for task, value in when_trained.items() if task in old_tasks}
        when_trained |= {task: current[task] for task in run.settings.tasks if task in current}


def _measure_cora(runs: Sequence[RunResult]) -> Iterator[_Row]:
    """Yield each phase's change to the other tasks, over the largest |score| on each, times 10."""
    by_metric: dict[str, list[float]] = {}
    for task in runs[-1].specs if len(runs) > 1 else ():
        largest = max(abs(run.get_curve(task)[:, 1]).max(initial=0) for run in runs)
        scores = [fmean(one) if (one := run.get_final_scores(task)) else np.nan for run in runs]
        untrained = runs[-1].baselines[task].random if task in runs[-1].baselines else np.nan
        for index, change in enumerate(np.diff([np.nan if runs[0].origin else untrained, *scores])):
            if largest and np.isfinite(change) and task not in runs[index].settings.tasks:
                is_old = task in runs[index].specs
                metric, sign = ("cora_forgetting", -1) if is_old else ("cora_transfer", 1)
                by_metric.setdefault(metric, []).append(
                    float(sign * _CORA_SCALE * change / largest)
                )
                yield index, task, metric, by_metric[metric][-1]
    for metric, values in by_metric.items():
        yield len(runs) - 1, ALL_TASKS, metric, fmean(values)
