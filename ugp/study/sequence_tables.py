"""The tables of the metrics of whole sequences."""

from collections.abc import Iterator, Mapping
from statistics import fmean

import numpy as np

from ugp.reporting.html import Table
from ugp.reporting.scores import format_score
from ugp.study.measuring import Measurements
from ugp.study.results import Arm
from ugp.study.sequence_metrics import SequenceMeasurements
from ugp.study.statistics import Estimate, estimate_iqm, estimate_probability_of_improvement
from ugp.study.tables import format_seeds

_MEAN_TITLES = {
    "average_performance": "Average performance",
    "average_forgetting": "Forgetting",
    "backward_transfer": "Backward transfer",
    "cw_forward_transfer": "Forward transfer (CW)",
}
_CORA_TITLES = {"cora_forgetting": "Forgetting", "cora_transfer": "Zero-shot transfer"}


def build_performance_table(
    measurements: Measurements, sequences: SequenceMeasurements, arms: list[Arm]
) -> Table:
    """Return a row for each of `arms`, which end with the same tasks. Empty columns are omitted."""
    performances = {arm.stages[-1]: sequences.get_final_performances(arm) for arm in arms}
    rows = [["Arm", "IQM", "P(above fine-tuning)", *_MEAN_TITLES.values()]]
    for arm in arms:
        ours, cells = performances[last := arm.stages[-1]], ["", ""]
        if ours.size:
            cells[0] = _format_estimate(estimate_iqm(ours))
            reference = measurements.find_fine_tuning(last) if last.runs else None
            theirs = performances.get(reference or last, np.empty(0))
            if reference not in (None, last) and theirs.size:
                cells[1] = _format_estimate(estimate_probability_of_improvement(ours, theirs))
        means = (format_seeds(sequences.get(arm, metric)) for metric in _MEAN_TITLES)
        rows.append([arm.name, *cells, *means])
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    headings, *body = zip(*columns, strict=True)
    return Table(headings, body, name="performance")


def build_cora_tables(sequences: SequenceMeasurements, arms: list[Arm]) -> Iterator[Table]:
    """Yield the mean of each arm, and then CORA's matrices of tasks by phases."""
    titles = {m: t for m, t in _CORA_TITLES.items() if any(sequences.get(a, m) for a in arms)}
    if not titles:
        return
    rows = [[arm.name, *(format_seeds(sequences.get(arm, m)) for m in titles)] for arm in arms]
    yield Table(["Arm", *titles.values()], rows, name="cora")
    for metric, title in titles.items():
        for arm in (arm for arm in arms if sequences.get(arm, metric)):
            indices = range(len(arm.stages))
            matrix = [
                [task, *(_format_mean(sequences.get(arm, metric, task, i)) for i in indices)]
                for task in arm.stages[-1].sample.specs
            ]
            headings = ["Task", *map(arm.get_phase_name, indices)]
            yield Table(headings, matrix, name=f"{title}: {arm.name}", is_collapsed=True)


def _format_mean(by_seed: Mapping[int, float]) -> str:
    return f"{fmean(by_seed.values()):z.1f}" if by_seed else ""


def _format_estimate(estimate: Estimate) -> str:
    text = format_score(estimate.value)
    if estimate.interval is None:
        return text
    return f"{text} [{', '.join(map(format_score, estimate.interval))}]"
