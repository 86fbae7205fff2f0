"""The tables of a study's report."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from ugp.reporting.html import Table
from ugp.reporting.scores import compute_mean_and_margin, format_score
from ugp.study.measuring import ALL_TASKS, COUNTS, REASONS, Measurements, has_plugin
from ugp.study.metrics import Difference, compute_paired_difference
from ugp.study.results import Stage
from ugp.study.schema import Claim, Published
from ugp.study.sequence_metrics import SequenceMeasurements
from ugp.study.statistics import MIN_INTERVAL_SEEDS

TITLES = {
    "retention": "Retention",
    "new_score": "New-task score",
    "new_gain": "New-task gain",
    "forward_transfer": "Forward transfer",
}
_RATIO_METRICS = {"retention", "new_gain", "forward_transfer"}


def build_summary(measurements: Measurements, sequences: SequenceMeasurements) -> Table:
    """Return a row for each arm that ends in a continued phase, or else the score matrix.

    `TITLES` do not show a failure to learn a middle phase, so longer arms add the average.
    """
    arms = [
        arm for arm in measurements.arms if (s := arm.stages[-1]).runs and s.sample.settings.source
    ]
    if not arms:
        return build_score_matrix(measurements)
    headings = ["Arm", *TITLES.values()]
    rows = [
        [arm.name, *(_format_cell(measurements, arm.stages[-1], metric) for metric in TITLES)]
        for arm in arms
    ]
    if any(len(arm.stages) > 2 for arm in arms):
        headings.append("Average performance")
        for row, arm in zip(rows, arms, strict=True):
            row.append(format_seeds(sequences.get(arm, "average_performance")))
    return Table(headings, rows, name="retention")


def build_score_matrix(measurements: Measurements) -> Table:
    tasks = _list_tasks(list(measurements.histories))
    rows = []
    for stage, history in measurements.histories.items():
        before = history[-2].name if len(history) > 1 else ""
        rows.append(
            [stage.name, before, *(_format_cell(measurements, stage, "score", t) for t in tasks)]
        )
    baselines = {
        k: v for stage in measurements.histories for k, v in stage.sample.baselines.items()
    }
    for label, field in (("Best baseline policy", "best"), ("Random policy", "random")):
        cells = (
            format_score(getattr(baselines[t], field)) if t in baselines else "" for t in tasks
        )
        rows.append([label, "", *cells])
    return Table(["After", "From", *tasks], rows, text_columns=2)


def build_forgetting(measurements: Measurements) -> Table:
    rows = [
        [
            stage.name,
            task,
            *(_format_cell(measurements, stage, m, task) for m in ("forgetting", "retention")),
        ]
        for stage in measurements.histories
        for task in stage.sample.old_tasks
    ]
    return Table(["After", "Old task", "Points lost", "Retention"], rows, text_columns=2)


def compare_with_fine_tuning(measurements: Measurements) -> Table:
    rows = [
        [stage.name, reference.name, *_compare_stages(measurements, stage, reference, metric)]
        for metric in ("retention", "new_score")
        for stage in measurements.histories
        if has_plugin(stage) and (reference := measurements.find_fine_tuning(stage))
    ]
    return Table(["Arm", "Against", "In", "Verdict", "Difference"], rows, text_columns=4)


def compare_with_scratch(measurements: Measurements) -> Table:
    rows = []
    for stage in measurements.histories:
        if (values := measurements.get(stage, "forward_transfer")) and (
            reference := measurements.find_scratch(stage)
        ):
            difference = Difference(*compute_mean_and_margin(list(values.values())))
            rows.append(
                [
                    stage.name,
                    reference.name,
                    difference.verdict,
                    format_seeds(values, "forward_transfer"),
                ]
            )
    return Table(["Arm", "Against", "Verdict", TITLES["forward_transfer"]], rows, text_columns=3)


def assess_claim(measurements: Measurements, claim: Claim, prefix: str) -> tuple[str, Table]:
    """Return a verdict on the whole claim, and the table of its comparisons."""
    last_stages = {arm.name: arm.stages[-1] for arm in measurements.arms}
    rows = [
        [
            ours,
            theirs,
            *_compare_stages(
                measurements, last_stages[prefix + ours], last_stages[prefix + theirs], claim.metric
            ),
        ]
        for ours in claim.arms
        for theirs in claim.above
    ]
    verdicts = {row[3] for row in rows}
    if verdicts == {"higher"}:
        verdict = "Supported."
    elif "lower" in verdicts:
        verdict = "Contradicted."
    elif "not measured" in verdicts or "one seed cannot tell" in verdicts:
        verdict = "Undecided: it takes at least two finished seeds."
    else:
        some = "some" if "higher" in verdicts else "the"
        verdict = f"Not shown: {some} differences are within the noise."
    return verdict, Table(["Arm", "Against", "In", "Verdict", "Difference"], rows, text_columns=4)


def compare_with_published(measurements: Measurements, published: Published, prefix: str) -> Table:
    stages = {stage.name: stage for arm in measurements.arms for stage in arm.stages}
    stages |= {arm.name: arm.stages[-1] for arm in measurements.arms}
    rows = [
        [
            name,
            task,
            format_score(score),
            _format_cell(measurements, stages[prefix + name], "score", task),
        ]
        for name, scores in published.scores.items()
        for task, score in scores.items()
        if prefix + name in stages
    ]
    return Table(["After", "Task", "Published", "Here"], rows, text_columns=2)


def build_budgets(measurements: Measurements) -> Table:
    rows = []
    for stage in dict.fromkeys(stage for arm in measurements.arms for stage in arm.stages):
        runs = [run for run in stage.runs.values() if run.finished]
        means = (
            f"{fmean(run.counters.steps for run in runs):,.0f}",
            f"{fmean(run.counters.episodes for run in runs):,.0f}",
            f"{fmean(run.counters.seconds for run in runs) / 60:,.1f}",
            f"{min(len(run.get_final_scores(t)) for run in runs for t in run.settings.tasks):,}",
        ) if runs else ("",) * 4  # fmt: skip
        finished = f"{len(runs)} of {len(stage.planned_seeds)}"
        rows.append([stage.name, stage.description, finished, *means])
    headings = [
        "Phase",
        "Trains on",
        "Seeds done",
        "Steps",
        "Episodes",
        "Minutes",
        "Episodes scored",
    ]
    return Table(headings, rows, text_columns=2)


def build_notes(measurements: Measurements) -> Table:
    """Return a row for each group of seeds that a metric omits or qualifies."""
    seeds: dict[tuple[str, ...], list[str]] = {}
    for stage, seed, task, metric, reason, count in measurements.notes:
        key = stage.name, task, metric.replace("_", " "), REASONS[reason]
        seeds.setdefault(key, []).append(f"{seed} ({count})" if reason in COUNTS else str(seed))
    rows = [[*key, ", ".join(cells)] for key, cells in seeds.items()]
    return Table(
        ["Phase", "Task", "Metric", "Note", "Seeds (episodes)"], rows, text_columns=5, name="notes"
    )


def _list_tasks(stages: Sequence[Stage]) -> list[str]:
    runs = (stage.sample for stage in stages)
    return list(dict.fromkeys(t for run in runs for t in (*run.old_tasks, *run.settings.tasks)))


def _compare_stages(
    measurements: Measurements, ours: Stage, theirs: Stage, metric: str
) -> list[str]:
    values, references = measurements.get(ours, metric), measurements.get(theirs, metric)
    if (difference := compute_paired_difference(values, references)) is None:
        return [TITLES[metric].lower(), "not measured", ""]
    by_seed = {seed: values[seed] - references[seed] for seed in values if seed in references}
    return [TITLES[metric].lower(), difference.verdict, format_seeds(by_seed, metric)]


def _format_cell(
    measurements: Measurements, stage: Stage, metric: str, task: str = ALL_TASKS
) -> str:
    by_seed = measurements.get(stage, metric, task)
    mark = "†" if measurements.has_notes(stage, metric, task) else ""
    return format_seeds(by_seed, metric) + mark


def format_seeds(by_seed: Mapping[int, float], metric: str = "score") -> str:
    """Return the mean with Student's interval or, for too few seeds, with each seed's value."""
    if not (values := [by_seed[seed] for seed in sorted(by_seed)]):
        return ""
    if len(values) >= MIN_INTERVAL_SEEDS:
        return _format_interval(metric, *compute_mean_and_margin(values))
    mean, *seeds = (_format_interval(metric, value, None) for value in (fmean(values), *values))
    return f"{mean} ({'; '.join(seeds)})" if len(seeds) > 1 else mean


def _format_interval(metric: str, mean: float, margin: float | None) -> str:
    if metric not in _RATIO_METRICS:
        return format_score(mean, margin)
    return f"{mean:z.0%}" + ("" if margin is None else f" ± {margin:.0%}")
