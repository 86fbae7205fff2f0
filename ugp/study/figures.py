"""The figures of a study's report."""

import math
from collections.abc import Mapping, Sequence
from itertools import cycle, product
from statistics import fmean
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from ugp.reporting.figures import RenderedFigure, render_figure
from ugp.reporting.scores import compute_mean_and_margin
from ugp.study.measuring import Measurements
from ugp.study.results import Stage
from ugp.study.statistics import MIN_INTERVAL_SEEDS

_COLUMNS = 3
BASELINE_STYLE: dict[str, Any] = {"color": "black", "linestyle": ":", "linewidth": 1}


class Figures:
    """Renders figures. A stage has the same line style in all of them."""

    def __init__(self, measurements: Measurements) -> None:
        self._measurements = measurements
        palette = [*matplotlib.color_sequences["tab10"], "navy", "gold", "darkgreen", "darkred"]
        styles = cycle(product(("-", "--", "-."), palette))
        arms = sorted(measurements.arms, key=lambda arm: len(arm.stages) == 1)
        stages = [*(arm.stages[-1] for arm in arms), *measurements.histories]
        self.styles: dict[Stage, dict[str, Any]] = {
            stage: {"color": colour, "linestyle": dashes}
            for stage, (dashes, colour) in zip(dict.fromkeys(stages), styles, strict=False)
        }

    def plot_curves(self, panels: Mapping[str, Sequence[Stage]]) -> RenderedFigure:
        """Return a panel for each task: its evaluation score against steps, in each stage."""
        columns = min(len(panels), _COLUMNS)
        rows = math.ceil(len(panels) / columns)
        shown = list(dict.fromkeys(stage for stages in panels.values() for stage in stages))
        size = 3.2 * columns + 2.2 + (columns == 1), max(2.8 * rows, 0.2 * len(shown) + 0.6)
        with render_figure(*size) as (figure, rendered):
            for index, (task, stages) in enumerate(panels.items(), 1):
                axes = figure.add_subplot(rows, columns, index, title=task, xlabel="steps")
                for stage in stages:
                    self._plot_curve(axes, stage, task)
                if baseline := stages[0].sample.baselines.get(task):
                    axes.axhline(baseline.best, **BASELINE_STYLE)
                axes.xaxis.set(major_formatter=EngFormatter(sep=""), major_locator=MaxNLocator(4))
                axes.set_ylabel("score" if index % columns == 1 % columns else "")
            self._add_legend(figure, shown)
        return rendered

    def plot_trade_off(self, stages: Sequence[Stage]) -> RenderedFigure:
        """Return retention against the score on the new tasks."""
        tasks = stages[0].sample.settings.tasks
        with render_figure(7.5, max(4.2, 0.2 * len(stages) + 0.6)) as (figure, rendered):
            axes = figure.add_subplot(xlabel=f"score on {' + '.join(tasks)}", ylabel="retention")
            intervals = {}
            for stage in stages:
                scores, retention = (
                    self._measurements.get(stage, m) for m in ("new_score", "retention")
                )
                seeds = [(scores[seed], retention[seed]) for seed in retention if seed in scores]
                intervals[stage] = list(map(compute_mean_and_margin, zip(*seeds, strict=True)))
                colour = self.styles[stage]["color"]
                axes.plot(*zip(*seeds, strict=True), ".", color=colour, alpha=0.6)
            if (baselines := stages[0].sample.baselines).keys() >= set(tasks):
                axes.axvline(fmean(baselines[task].best for task in tasks), **BASELINE_STYLE)
            axes.axhline(1, color="grey", linewidth=0.5)
            # The seeds set the axis limits, because an interval can be far wider.
            axes.set(xlim=axes.get_xlim(), ylim=axes.get_ylim())
            for stage, ((x, x_margin), (y, y_margin)) in intervals.items():
                has_bars = len(self._measurements.get(stage, "retention")) >= MIN_INTERVAL_SEEDS
                margins = (y_margin, x_margin) if has_bars else (None, None)
                colour = self.styles[stage]["color"]
                bars = axes.errorbar(x, y, *margins, "o", color=colour, markersize=9)
                for bar in bars.lines[2]:
                    bar.set(alpha=0.3, linewidth=1)
            axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
            self._add_legend(figure, stages)
        return rendered

    def _plot_curve(self, axes: Axes, stage: Stage, task: str) -> None:
        (steps, scores), colour = align_curves(stage, task), self.styles[stage]["color"]
        axes.plot(steps, scores.mean(0), marker="o", markersize=3, **self.styles[stage])
        axes.fill_between(steps, scores.min(0), scores.max(0), color=colour, alpha=0.13, lw=0)

    def _add_legend(self, figure: Figure, stages: Sequence[Stage]) -> None:
        lines = [Line2D([], [], lw=2, **self.styles[stage]) for stage in stages]
        names = [stage.name[-40:] for stage in stages]
        figure.legend(
            [*lines, Line2D([], [], **BASELINE_STYLE)],
            [*names, "best baseline policy"],
            loc="outside right center",
            frameon=False,
        )


def align_curves(stage: Stage, task: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the steps of the densest curve that all seeds cover, and the scores [seeds, steps]."""
    runs = [run for run in stage.runs.values() if run.finished] or stage.runs.values()
    if not (curves := [curve for run in runs if len(curve := run.get_curve(task))]):
        return np.empty(0), np.empty((1, 0))
    last_step = min(curve[-1, 0] for curve in curves)
    steps = np.unique(max(curves, key=len)[:, 0].clip(max=last_step))
    return steps, np.array([np.interp(steps, *curve.T) for curve in curves])
