"""The figure of every task's score across a whole sequence of phases."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import EngFormatter

from ugp.reporting.figures import RenderedFigure, render_figure
from ugp.study.figures import BASELINE_STYLE, align_curves
from ugp.study.results import Arm, Stage

_MAX_ROWS = 6
_MAX_ARMS_WITH_BANDS = 6
_SHADE = "#e8e8e8"
_JOINT_STYLE: dict[str, Any] = {"color": "black", "linestyle": "--", "linewidth": 1}


def plot_sequence(
    arms: Sequence[Arm], joint: Stage | None, styles: Mapping[Stage, Mapping[str, Any]]
) -> RenderedFigure:
    """Return a panel for each task of `arms`, whose phases train on the same tasks."""
    longest = max(arms, key=lambda arm: sum(bool(stage.runs) for stage in arm.stages))
    stages = [stage for stage in longest.stages if stage.runs]
    tasks = list(stages[-1].sample.specs)
    # Arms may differ in their budgets, so a phase is as wide as its longest run.
    widths = [
        max(1, *(run.counters.steps for arm in arms for run in arm.stages[index].runs.values()))
        for index in range(len(stages))
    ]
    edges, columns = np.cumsum([0, *widths]), 1 if len(tasks) <= _MAX_ROWS else 2
    rows = math.ceil(len(tasks) / columns)
    with render_figure(10.5, max(1.45 * rows + 0.6, 0.2 * len(arms) + 1)) as (figure, rendered):
        for index, task in enumerate(tasks):
            axes = figure.add_subplot(rows, columns, index + 1, xlim=(0, edges[-1]), ylabel="score")
            axes.set_title(task, loc="left")
            for stage, start, stop in zip(stages, edges, edges[1:], strict=False):
                if task in stage.sample.settings.tasks:
                    axes.axvspan(start, stop, color=_SHADE, linewidth=0)
            for arm in arms:
                style = styles[arm.stages[-1]]
                _plot_arm(axes, arm, task, edges, style, has_band=len(arms) <= _MAX_ARMS_WITH_BANDS)
            if baseline := stages[-1].sample.baselines.get(task):
                axes.axhline(baseline.best, **BASELINE_STYLE)
            if (
                scores := [s for r in joint.runs.values() for s in r.get_final_scores(task)]
                if joint
                else []
            ):
                axes.axhline(fmean(scores), **_JOINT_STYLE)
            is_last_row = index >= len(tasks) - columns
            axes.xaxis.set(major_formatter=EngFormatter(sep=""), label_text="steps" * is_last_row)
            axes.tick_params(labelbottom=is_last_row)
        legend = [(Line2D([], [], **styles[arm.stages[-1]]), arm.name[-40:]) for arm in arms]
        legend += [(Line2D([], [], **_JOINT_STYLE), "joint training")] if joint else []
        legend += [(Line2D([], [], **BASELINE_STYLE), "best baseline policy")]
        handles, labels = zip(*legend, (Patch(color=_SHADE), "in training"), strict=True)
        figure.legend(handles, labels, loc="outside right upper", frameon=False)
    return rendered


def _plot_arm(
    axes: Axes, arm: Arm, task: str, edges: np.ndarray, style: Mapping[str, Any], *, has_band: bool
) -> None:
    points = [np.empty((0, 4))]
    for stage, start in zip(arm.stages, edges, strict=False):
        steps, scores = align_curves(stage, task)
        points.append(np.stack([start + steps, scores.mean(0), scores.min(0), scores.max(0)], 1))
    steps, means, lows, highs = np.concatenate(points).T
    axes.plot(steps, means, marker=".", markersize=3, linewidth=1.3, **style)
    if has_band:
        axes.fill_between(steps, lows, highs, color=style["color"], alpha=0.12, linewidth=0)
