"""`report.html` and `results.csv`, for studies and plain runs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from ugp.continual.options import format_option
from ugp.reporting.html import (
    CaptionedFigure,
    Part,
    Section,
    Table,
    check_report_directory,
    write_csv,
    write_page,
)
from ugp.study import tables
from ugp.study.completion import complete_results
from ugp.study.figures import Figures
from ugp.study.measuring import RESULT_COLUMNS, Measurement, Measurements, has_plugin
from ugp.study.results import Arm, Stage, read_arms
from ugp.study.schema import Plan
from ugp.study.sequence_figure import plot_sequence
from ugp.study.sequence_metrics import SequenceMeasurements
from ugp.study.sequence_tables import build_cora_tables, build_performance_table
from ugp.study.stream_report import StreamMeasurements

_INTERVALS = (
    "A value is the mean over finished seeds ± the half-width of Student's 95% interval. With "
    "fewer than five seeds, their values follow in parentheses. Differences are paired by seed."
)
_SEQUENCE = (
    "Each task's evaluation score across the sequence, averaged over seeds. "
    "Any bands are the range over seeds."
)
_PERFORMANCE = (
    "Performance is the human-normalised score on Atari, and otherwise the score. IQM is the mean "
    "of the middle half of the final performances of all tasks and seeds. Brackets are 95% "
    "stratified bootstrap intervals. Forgetting is an old task's best earlier performance less its "
    "final one. Backward transfer is its final performance less that after its training. Forward "
    "transfer is Continual World's."
)
_CORA = (
    "The change that each phase causes in another task's score, divided by the largest absolute "
    "score on that task, times 10. Forgetting is the loss on an earlier task, and zero-shot "
    "transfer the gain on a task that is yet to be trained."
)
_MAX_STAGES_WITH_CURVES = 2  # an arm's stages; the sequence's figure covers longer arms
_METRICS = (
    "Retention is (score after − random) / (score before − random), averaged over the old tasks. "
    "New-task gain is the score above the random policy, divided by that of fine-tuning. "
    "Forward transfer is the mean height of the evaluation curve above that of training from "
    "scratch, divided by the final score from scratch above the random policy."
)
_NOTES = "† marks a value that omits a seed or a task, or that needs one of these notes."
_CURVES = "Dots are evaluations, averaged over seeds. Bands are the range over seeds."


def write_report(directories: list[Path], out: Path) -> tuple[Table, list[Measurement]]:
    """Write both files into `out`, and return the main table and the measurements."""
    check_report_directory(out, RESULT_COLUMNS)
    arms, plans, problems = read_arms(directories)
    problems += complete_results(arms, directories, out)
    measurements = Measurements(arms)
    sequences, groups = SequenceMeasurements(measurements), _group_by_sequence(arms)
    figures, summary = Figures(measurements), tables.build_summary(measurements, sequences)
    cora_tables = [table for group in groups for table in build_cora_tables(sequences, group)]
    streams = StreamMeasurements(arms)
    sections = [
        Section("Streams", list(streams.build_parts())),
        Section("Sequence", list(_build_sequences(measurements, sequences, figures, groups))),
        Section("Results", list(_build_results(measurements, figures, summary, problems))),
        *(
            one
            for prefix, plan in plans.items()
            for one in _build_claims(measurements, plan, prefix)
        ),
        Section("Scores after each phase", [tables.build_score_matrix(measurements)]),
        *_build_curve_sections(measurements, figures),
        Section("CORA's metrics", [_CORA, *cora_tables] if cora_tables else []),
        Section("Budgets", ["Means over the finished seeds.", tables.build_budgets(measurements)]),
    ]
    title = next(iter(plans.values())).title if len(plans) == 1 else "Transfer and forgetting"
    out.mkdir(parents=True, exist_ok=True)
    rows = [*measurements.list_rows(), *sequences.list_rows(), *streams.list_rows()]
    _write_results(out / "results.csv", arms, rows)
    write_page(out / "report.html", title, sections)
    return streams.build_summary() or summary, rows


def _write_results(path: Path, arms: Sequence[Arm], rows: Sequence[Measurement]) -> None:
    swept = list(dict.fromkeys(name for arm in arms for name in arm.swept_settings))
    cells = {
        arm.name: [_to_cell(arm.swept_settings.get(name, "")) for name in swept] for arm in arms
    }
    write_csv(path, [*RESULT_COLUMNS, *swept], ([*row, *cells[row.method]] for row in rows))


def _to_cell(value: object) -> object:
    return value if isinstance(value, int | float) else format_option(value)


def _group_by_sequence(arms: Sequence[Arm]) -> list[list[Arm]]:
    """Group the arms that have continued an agent by their phases' tasks, the largest first."""
    groups: dict[object, list[Arm]] = {}
    for arm in (arm for arm in arms if len(arm.stages) > 1 and arm.stages[1].runs):
        tasks = (frozenset(stage.sample.settings.tasks) for stage in arm.stages if stage.runs)
        groups.setdefault(arm.phase_tasks or tuple(tasks), []).append(arm)
    return sorted(groups.values(), key=len, reverse=True)


def _build_sequences(
    measurements: Measurements,
    sequences: SequenceMeasurements,
    figures: Figures,
    groups: list[list[Arm]],
) -> Iterator[Part]:
    for group in groups:
        tasks = {task for arm in group for s in arm.stages if s.runs for task in s.sample.specs}
        joint = [
            arm
            for arm in measurements.arms
            if len(arm.stages) == 1 and arm.stages[0].runs
            if len(tasks) > 1 and set(arm.stages[0].sample.specs) == tasks
        ]
        rendered = plot_sequence(group, joint[0].stages[0] if joint else None, figures.styles)
        yield CaptionedFigure(rendered, _SEQUENCE)
        yield build_performance_table(measurements, sequences, [*group, *joint])
    if groups:
        yield _PERFORMANCE


def _build_results(
    measurements: Measurements, figures: Figures, summary: Table, problems: list[str]
) -> Iterator[Part]:
    stages = {stage for arm in measurements.arms for stage in arm.stages}
    done = sum(run.finished for stage in stages for run in stage.runs.values())
    if done < (planned := sum(len(stage.planned_seeds) for stage in stages)):
        yield f"Unfinished: {done} of {planned} runs are done, and the tables use only those."
    yield from (f"Left out: {problem}" for problem in dict.fromkeys(problems))
    yield from (summary, _INTERVALS)
    if any(stage.sample.settings.source for stage in measurements.histories):
        yield _METRICS
    if measurements.notes:
        yield from (_NOTES, tables.build_notes(measurements))
    by_new_tasks: dict[frozenset[str], list[Stage]] = {}
    last_stages = {arm.stages[-1] for arm in measurements.arms}
    for stage in measurements.histories:
        if stage in last_stages and (
            measurements.get(stage, "retention").keys()
            & measurements.get(stage, "new_score").keys()
        ):
            by_new_tasks.setdefault(frozenset(stage.sample.settings.tasks), []).append(stage)
    for group in by_new_tasks.values():
        caption = "Retention against the new score. Small dots are seeds, and bars 95% intervals."
        yield CaptionedFigure(figures.plot_trade_off(group), caption)


def _build_claims(measurements: Measurements, plan: Plan, prefix: str) -> Iterator[Section]:
    parts: list[Part] = []
    for claim in plan.claims:
        verdict, table = tables.assess_claim(measurements, claim, prefix)
        parts += [f"“{claim.text}” {verdict}", table]
    yield Section("Claims", parts)
    if plan.published:
        table = tables.compare_with_published(measurements, plan.published, prefix)
        descriptions = dict.fromkeys(phase.description for phase, _ in plan.list_phases())
        ours = f"The budget here, on {len(plan.seeds)} seed(s): {'; '.join(descriptions)}."
        budget = f"The published budget: {plan.published.budget}"
        yield Section("Beside the published scores", [table, budget, ours])


def _build_curve_sections(measurements: Measurements, figures: Figures) -> Iterator[Section]:
    """Yield the counterparts of Ribeiro et al.'s Figures 2 to 6, each with its table."""
    short_arms = [arm for arm in measurements.arms if len(arm.stages) <= _MAX_STAGES_WITH_CURVES]
    stages = [s for s in measurements.histories if any(s in arm.stages for arm in short_arms)]
    continued = [stage for stage in stages if stage.sample.settings.source]
    first = [stage for stage in stages if stage not in continued]
    retaining = [stage for stage in continued if has_plugin(stage)]
    fine_tuned = [stage for stage in continued if stage not in retaining]
    compared = [*filter(None, map(measurements.find_fine_tuning, retaining)), *retaining]
    scratch = list(filter(None, map(measurements.find_scratch, fine_tuned)))

    def get_trained_tasks(stage: Stage) -> Sequence[str]:
        return stage.sample.settings.tasks

    def get_old_tasks(stage: Stage) -> Sequence[str]:
        return stage.sample.old_tasks

    def build_figure(
        plotted: Iterable[Stage], tasks: Callable[[Stage], Sequence[str]], number: int, caption: str
    ) -> list[Part]:
        panels: dict[str, list[Stage]] = {}
        for stage in dict.fromkeys(plotted):
            for task in tasks(stage):
                panels.setdefault(task, []).append(stage)
        text = f"{caption} (after Figure {number} of Ribeiro et al.). {_CURVES}"
        return [CaptionedFigure(figures.plot_curves(panels), text)] if panels else []

    def keep_nonempty(table: Table) -> list[Part]:
        return [table] if table.rows else []

    yield Section(
        "First phases", build_figure(first, get_trained_tasks, 2, "Learning from scratch")
    )
    yield Section(
        "Transfer",
        build_figure(
            [*scratch, *fine_tuned], get_trained_tasks, 3, "New tasks, with no retention method"
        )
        + keep_nonempty(tables.compare_with_scratch(measurements)),
    )
    yield Section(
        "Forgetting",
        build_figure(fine_tuned, get_old_tasks, 4, "Old tasks, with no retention method")
        + keep_nonempty(tables.build_forgetting(measurements)),
    )
    yield Section(
        "Retention methods",
        build_figure(compared, get_old_tasks, 5, "Old tasks under each method")
        + build_figure(compared, get_trained_tasks, 6, "New tasks under each method")
        + keep_nonempty(tables.compare_with_fine_tuning(measurements)),
    )
