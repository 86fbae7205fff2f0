"""Writing `report.html` and `results.csv` for a finished or unfinished experiment."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean, stdev

from ugp.errors import BadInputError
from ugp.reporting.html import Section, Table, check_report_directory, write_csv, write_page
from ugp.whathow.experiments.directory import ExperimentDirectory
from ugp.whathow.experiments.figures import plot_figures
from ugp.whathow.experiments.planning import ExperimentPlan, get_experiment_config
from ugp.whathow.experiments.progress import TrialProgress

Trials = Mapping[str, Mapping[int, TrialProgress]]  # by method, then by seed

_COLUMNS = ("experiment", "method", "seed", "metric", "value")
_PAPER_SEEDS, _PAPER_IMAGES = 5, 50_000
_SCALE_SETTINGS = {"tasks", "iterations", "batch", "width", "inner_steps", "fisher_samples"}
_SCALE_SETTINGS |= {"validation", "bins", "binned_images", "inception_images"}
_CAPPED_NOTE = (
    "Where the settings below have capped true, σ is clamped to at most its initial value. The "
    "paper has no such cap; it keeps the update stable with few samples."
)


def write_report(directories: list[Path], output_directory: Path) -> Table:
    """Write both files into `output_directory`, and return the summary table."""
    if len(directories) > 1:
        raise BadInputError("a What & How directory must be the only directory in a report")
    check_report_directory(output_directory, _COLUMNS)
    directory = ExperimentDirectory(directories[0])
    plan = directory.read_plan()
    config = get_experiment_config(plan.experiment)
    trials = {
        method: {seed: directory.read_trial_summary(plan.get_spec(method, seed)) for seed in seeds}
        for method in config["methods"]
        if (seeds := plan.seeds.get(method)) is not None
    }
    scored = {
        method: finished
        for method, by_seed in trials.items()
        if (finished := {seed: trial for seed, trial in by_seed.items() if trial.scores})
    }
    summary, deviations = _build_summary(plan, trials), list(_list_deviations(plan, trials))
    table = Table(["", "This run", "The paper"], deviations, text_columns=3)
    notes = [table if deviations else "This run is at the paper's scale.", *config["notes"]]
    if any(settings.capped for settings in plan.settings.values()):
        notes.append(_CAPPED_NOTE)
    sections = [
        Section("Results", [config["scoring"], summary, *_list_divergences(trials)]),
        Section("Figures", plot_figures(plan.experiment, scored)),
        Section("Deviations from the paper", notes),
        Section("Results by seed", [_build_seed_table(trials)]),
        Section("Settings", [_build_settings_table(plan, list(trials))]),
    ]
    output_directory.mkdir(parents=True, exist_ok=True)
    write_csv(output_directory / "results.csv", _COLUMNS, _list_result_rows(plan, trials))
    title = f"{config['title']} ({plan.preset} preset)"
    write_page(output_directory / "report.html", title, sections)
    return summary


def _list_result_rows(plan: ExperimentPlan, trials: Trials) -> Iterator[Sequence[object]]:
    for method, seed, trial in _flatten_trials(trials):
        scores = {"diverged": 1} if trial.diverged else trial.scores or {}
        yield from ((plan.experiment, method, seed, *score) for score in scores.items())


def _flatten_trials(trials: Trials) -> list[tuple[str, int, TrialProgress]]:
    return [(method, seed, trial) for method in trials for seed, trial in trials[method].items()]


def _build_summary(plan: ExperimentPlan, trials: Trials) -> Table:
    config = get_experiment_config(plan.experiment)
    headings, rows = ["Method", "Seeds"], []
    for metric in config["metrics"]:
        headings += [metric, "Paper"] if "published" in config else [metric]
    for method, by_seed in trials.items():
        ended = [trial for trial in by_seed.values() if trial.has_ended]
        row = [method, str(len(ended))]
        for index, (metric, decimals) in enumerate(config["metrics"].items()):
            row.append(_format_mean_and_sem(ended, metric, decimals))
            if "published" in config:
                row.append(config["published"][method][index])
        rows.append(row)
    return Table(headings, rows)


def _format_mean_and_sem(ended: Sequence[TrialProgress], metric: str, decimals: int) -> str:
    """Format `metric` as mean ± SEM over seeds, or as a count if any seed diverged.

    A mean over only the seeds that did not diverge would be biased in the method's favour.
    """
    if diverged := sum(trial.diverged is not None for trial in ended):
        return f"{diverged} diverged"
    values = [trial.scores[metric] for trial in ended if trial.scores and metric in trial.scores]
    if len(values) < 2:
        return f"{values[0]:.{decimals}f}" if values else "–"
    sem = stdev(values) / math.sqrt(len(values))
    return f"{fmean(values):.{decimals}f} ± {sem:.{decimals}f}"


def _list_divergences(trials: Trials) -> Iterator[str]:
    for method, seed, trial in _flatten_trials(trials):
        if trial.diverged:
            yield f"{method} diverged on seed {seed}: {trial.diverged}."


def _list_deviations(plan: ExperimentPlan, trials: Trials) -> Iterator[list[str]]:
    """Yield [setting, value in this run, value in the paper] for each difference in scale."""
    config = get_experiment_config(plan.experiment)
    if missing := [method for method in config["methods"] if method not in trials]:
        yield ["methods omitted", ", ".join(missing), "–"]
    if 0 < plan.training_images < _PAPER_IMAGES:
        yield ["training images", f"{plan.training_images:,}", f"{_PAPER_IMAGES:,}"]
    methods_by_deviation: dict[tuple[str, object, object], list[str]] = {}
    for method, by_seed in trials.items():
        if (ended := sum(trial.has_ended for trial in by_seed.values())) < _PAPER_SEEDS:
            methods_by_deviation.setdefault(("seeds", ended, _PAPER_SEEDS), []).append(method)
        settings = plan.settings[method].model_dump()
        for name, value in (config["settings"] | config["methods"][method]).items():
            if name in _SCALE_SETTINGS and settings[name] != value:
                methods_by_deviation.setdefault((name, settings[name], value), []).append(method)
    for (name, actual, expected), methods in methods_by_deviation.items():
        suffix = "" if len(methods) == len(trials) else f" ({', '.join(methods)})"
        yield [name + suffix, _format_value(actual), _format_value(expected)]


def _build_seed_table(trials: Trials) -> Table:
    entries = _flatten_trials(trials)
    metrics = list({metric: None for *_, trial in entries for metric in trial.scores or {}})
    rows = [
        [
            method,
            str(seed),
            "diverged"
            if trial.diverged
            else "done"
            if trial.scores
            else f"{trial.fraction_done:.0%}",
            trial.hardware,
            f"{trial.seconds:,.0f}",
            *(_format_value((trial.scores or {}).get(metric, "")) for metric in metrics),
        ]
        for method, seed, trial in entries
    ]
    headings = ["Method", "Seed", "Status", "Hardware", "Seconds", *metrics]
    return Table(headings, rows, text_columns=4)


def _build_settings_table(plan: ExperimentPlan, methods: Sequence[str]) -> Table:
    rows = []
    for method in methods:
        values = plan.settings[method].model_dump(exclude_none=True)
        rows.append([method, ", ".join(f"{name} {_format_value(v)}" for name, v in values.items())])
    return Table(["Method", "Settings"], rows, text_columns=2)


def _format_value(value: object) -> str:
    if isinstance(value, bool | str):
        return str(value).lower()
    return f"{value:,}" if isinstance(value, int) else f"{value:.4g}"
