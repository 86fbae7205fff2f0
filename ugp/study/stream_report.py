"""The part of a report on streams: the table of their metrics, and their figure."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch
from matplotlib.ticker import EngFormatter

from ugp.reporting.figures import RenderedFigure, render_figure
from ugp.reporting.html import CaptionedFigure, Part, Table
from ugp.storage.logs import EpisodeLog, open_stream_log
from ugp.storage.run_directory import RunDirectory
from ugp.study.measuring import ALL_TASKS, Measurement
from ugp.study.results import Arm, RunResult
from ugp.study.stream_metrics import StreamHistory
from ugp.study.tables import format_seeds

_TITLES = {
    "recovery_steps": "Steps to recover",
    "unrecovered_visits": "Never recovered",
    "inferred_fraction": "Task inferred",
    "detection_delay": "Detection delay",
    "missed_switches": "Missed",
    "false_alarms": "False alarms",
    "head_count": "Heads",
}
_METRICS = (
    "Steps to recover are those until a returning task is back at 90% of the score that its last "
    "visit ended with; a visit that never recovers counts in full. Detection delay is the steps of "
    "one env before the right head acts. A final score is that of the last quarter of a task's "
    "last visit."
)
_CAPTION = (
    "The first seed of each arm. The upper band is the true task, and the lower one the task of "
    "the acting head, which is grey for a head that has none. The line is the episodes' score, "
    "with each task scaled to its own range."
)
_POINTS_PER_VISIT = 25
_UNMATCHED_COLOUR = "#999999"


class StreamMeasurements:
    """The metrics of the finished runs of those `arms` that begin with a stream."""

    def __init__(self, arms: Sequence[Arm]) -> None:
        self._arms = [a for a in arms if a.stages[0].runs and a.stages[0].sample.settings.is_stream]
        self._examples: dict[Arm, StreamHistory] = {}
        self._values: dict[tuple[Arm, str, str], dict[int, float]] = {}  # by arm, task and metric
        for arm in self._arms:
            for seed, run in sorted(arm.stages[0].runs.items()):
                if not (history := read_history(run)).records:
                    continue
                self._examples.setdefault(arm, history)
                values = {(ALL_TASKS, name): value for name, value in history.measure().items()}
                values |= {(k, "final_score"): v for k, v in history.compute_final_scores().items()}
                for key, value in values.items() if run.finished else ():
                    self._values.setdefault((arm, *key), {})[seed] = value

    def list_rows(self) -> Iterator[Measurement]:
        for (arm, task, metric), by_seed in self._values.items():
            for seed, value in by_seed.items():
                yield Measurement(arm.name, seed, arm.get_phase_name(0), task, metric, value)

    def build_summary(self) -> Table | None:
        columns = {title: (ALL_TASKS, metric) for metric, title in _TITLES.items()}
        return self._build_table(columns, "streams") if self._values else None

    def build_parts(self) -> Iterator[Part]:
        if self._examples:
            histories = {arm.name: history for arm, history in self._examples.items()}
            yield CaptionedFigure(plot_streams(histories), _CAPTION)
        if summary := self.build_summary():
            tasks = (task for _, task, _ in self._values if task != ALL_TASKS)
            columns = {f"Final score on {task}": (task, "final_score") for task in tasks}
            yield from (summary, self._build_table(columns, "stream scores"), _METRICS)

    def _build_table(self, columns: Mapping[str, tuple[str, str]], name: str) -> Table:
        rows = [
            [
                arm.name,
                *(format_seeds(self._values.get((arm, *key), {})) for key in columns.values()),
            ]
            for arm in self._arms
        ]
        return Table(["Arm", *columns], rows, name=name)


def read_history(run: RunResult) -> StreamHistory:
    directory = RunDirectory(run.path)
    records, episodes = open_stream_log(directory.stream), EpisodeLog(directory.episodes)
    return StreamHistory([*records.read()], [*episodes.read()], run.counters.steps, run.env_count)


def plot_streams(histories: Mapping[str, StreamHistory]) -> RenderedFigure:
    """Return a panel for each history: the true task, the inferred one, and the score."""
    tasks = dict.fromkeys(record.task for one in histories.values() for record in one.records)
    colours = {task: f"C{index}" for index, task in enumerate(tasks)}
    ranges = {
        task: (min(scores), max(scores))
        for task in tasks
        if (
            scores := [
                e.score for one in histories.values() for e in one.episodes if e.task == task
            ]
        )
    }
    height = max(1.35 * len(histories) + 0.6, 0.2 * len(tasks) + 0.6)
    with render_figure(10.5, height) as (figure, rendered):
        for index, (name, history) in enumerate(histories.items(), 1):
            axes = figure.add_subplot(len(histories), 1, index)
            _plot_bands(axes, history, colours)
            _plot_scores(axes, history, colours, ranges)
            axes.set_title(name, loc="left")
            axes.set(xlim=(0, history.steps[-1]), ylim=(-0.62, 1.05))
            axes.set_yticks([-0.49, -0.21, 0.5], ["inferred", "true", "score"])
            label = "steps" * (index == len(histories))
            axes.xaxis.set(major_formatter=EngFormatter(sep=""), label_text=label)
        handles = [Patch(color=colour) for colour in colours.values()]
        figure.legend(handles, [t[-40:] for t in tasks], loc="outside right upper", frameon=False)
    return rendered


def _plot_bands(axes: Axes, history: StreamHistory, colours: Mapping[str, str]) -> None:
    matches = history.match_heads()
    spans = [(start, stop - start) for start, stop in pairwise(history.steps.tolist())]
    true_colours = [colours[record.task] for record in history.records]
    inferred = [
        colours.get(matches.get(one.head, ""), _UNMATCHED_COLOUR) for one in history.records
    ]
    axes.broken_barh(spans, (-0.33, 0.24), facecolors=true_colours)
    axes.broken_barh(spans, (-0.61, 0.24), facecolors=inferred)


def _plot_scores(
    axes: Axes, history: StreamHistory, colours: Mapping[str, str], ranges: Mapping[str, Any]
) -> None:
    for visit in (visit for visit in history.visits if visit.episodes):
        low, high = ranges[visit.task]
        points = np.array([(episode.step, episode.score) for _, episode in visit.episodes])
        groups = np.array_split(points, min(len(points), _POINTS_PER_VISIT))
        steps, scores = np.array([group.mean(0) for group in groups]).T
        axes.plot(
            steps, (scores - low) / (high - low or 1), color=colours[visit.task], linewidth=1.2
        )
