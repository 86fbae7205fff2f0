"""The figures of an experiment's report."""

from collections.abc import Iterator, Mapping
from statistics import fmean

import numpy as np
from matplotlib.ticker import MaxNLocator
from scipy.ndimage import gaussian_filter

from ugp.reporting.figures import render_figure
from ugp.reporting.html import CaptionedFigure
from ugp.whathow.experiments.progress import TrialProgress

ScoredTrials = Mapping[str, Mapping[int, TrialProgress]]  # by method, then by seed

_PLOT_LIMIT = 3  # the density plots span ±3 on both axes


def plot_figures(experiment: str, trials: ScoredTrials) -> list[CaptionedFigure]:
    plotters = {"sine": _plot_sine, "gaussians": _plot_gaussians, "cifar10": _plot_image_grids}
    return list(plotters.get(experiment, _plot_accuracy)(trials)) if trials else []


def _select_examples(trials: ScoredTrials) -> dict[str, TrialProgress]:
    """Return each method's trial, by label, for the lowest seed that the most methods finished."""
    seeds = sorted(seed for by_seed in trials.values() for seed in by_seed)
    seed = max(seeds, key=seeds.count)
    return {f"{name} (seed {seed})": runs[seed] for name, runs in trials.items() if seed in runs}


def _average_metrics(trial: TrialProgress, prefix: str) -> list[tuple[int, float]]:
    """Return, for each logged step, the mean of the metrics whose names start with `prefix`."""
    matches = {
        step: [value for name, value in point.items() if name.startswith(prefix)]
        for step, point in trial.curve
    }
    return [(step, fmean(values)) for step, values in matches.items() if values]


def _plot_curves(trials: ScoredTrials, prefix: str, label: str, caption: str) -> CaptionedFigure:
    with render_figure(7, 3.2) as (figure, rendered):
        axes = figure.add_subplot(xlabel="batches", ylabel=label)
        for method, by_seed in trials.items():
            curves = [_average_metrics(trial, prefix) for trial in by_seed.values()]
            steps, means = np.mean(curves, 0).T
            is_whathow = method in ("whathow", "whgan")
            style = {"color": "black", "linewidth": 2} if is_whathow else {"linewidth": 1}
            axes.plot(steps, means, "o-" if len(steps) < 30 else "-", label=method, ms=3, **style)
        axes.xaxis.set_major_locator(MaxNLocator(5))
        figure.legend(loc="outside right upper", frameon=False)
    return CaptionedFigure(rendered, f"{caption} Lines are means over seeds.")


def _plot_accuracy(trials: ScoredTrials) -> Iterator[CaptionedFigure]:
    caption = "Mean accuracy on the tasks trained so far, on 2,000 images of each."
    yield _plot_curves(trials, "task/", "accuracy, %", caption)


def _plot_sine(trials: ScoredTrials) -> Iterator[CaptionedFigure]:
    examples = _select_examples(trials)
    with render_figure(9, 3) as (figure, rendered):
        for index, curve in enumerate(("seen", "unseen"), 1):
            title = "First training curve" if curve == "seen" else "Unseen curve"
            axes = figure.add_subplot(1, 2, index, title=title)
            first = next(iter(examples.values())).arrays
            axes.plot(first["x"], first[curve][:, 0], ":", color="black", label="target")
            for name, trial in examples.items():
                axes.plot(trial.arrays["x"], trial.arrays[curve][:, 1], label=name)
        figure.legend(*axes.get_legend_handles_labels(), loc="outside right upper", frameon=False)
    yield CaptionedFigure(rendered, "Figure 2: final models after five SGD steps on a context.")


def _plot_gaussians(trials: ScoredTrials) -> Iterator[CaptionedFigure]:
    examples = _select_examples(trials)
    with render_figure(10, 1.7 * len(examples)) as (figure, rendered):
        for row, (name, trial) in enumerate(examples.items()):
            titles = [*(f"step {step:,}" for step in trial.arrays["steps"]), "real"]
            panels = zip(titles, [*trial.arrays["fake"], trial.arrays["real"]], strict=True)
            for column, (title, points) in enumerate(panels):
                index = row * len(titles) + column + 1
                axes = figure.add_subplot(len(examples), len(titles), index)
                counts = np.histogramdd(points, 96, [(-_PLOT_LIMIT, _PLOT_LIMIT)] * 2)[0]
                axes.imshow(np.sqrt(gaussian_filter(counts.T, 2)), "Greens", origin="lower")
                axes.set(title=title, xticks=[], yticks=[], ylabel="" if column else name)
                axes.set_frame_on(False)
    yield CaptionedFigure(rendered, "Figure 3: the density of 512 generated points.")
    yield _plot_curves(trials, "modes", "modes covered", "Modes covered by 512 generated points.")


def _plot_image_grids(trials: ScoredTrials) -> Iterator[CaptionedFigure]:
    examples = {name: trial.arrays for name, trial in _select_examples(trials).items()}
    grids = {name: arrays["fake"] for name, arrays in examples.items()}
    grids["real"] = next(iter(examples.values()))["real"]
    with render_figure(3.6 * len(grids), 3.8) as (figure, rendered):
        for index, (name, images) in enumerate(grids.items(), 1):
            tiles = images.reshape(8, 8, 3, 32, 32).transpose(0, 3, 1, 4, 2).reshape(256, 256, 3)
            axes = figure.add_subplot(1, len(grids), index, title=name)
            axes.imshow(tiles, interpolation="none")
            axes.set_axis_off()
    yield CaptionedFigure(rendered, "The first 64 images from each generator, and real images.")
