"""The formulas of the forgetting and transfer metrics."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean, stdev
from typing import Literal, NamedTuple

import numpy as np

from ugp.reporting.scores import compute_mean_and_margin
from ugp.sampling.baselines import BaselineScores

_MARGIN_CONFIDENCE = 0.999


def has_margin_over_random(scores: Sequence[float], baseline: BaselineScores) -> bool:
    """Return whether `scores` exceed the random policy's, by a one-sided Welch test at 0.1%.

    A ratio whose denominator fails this test is mostly noise.
    """
    from scipy.special import stdtrit

    if min(len(scores), baseline.episodes) < 2:
        return False
    std = stdev(scores)
    random_std = std if baseline.random_std is None else baseline.random_std
    ours, theirs = std**2 / len(scores), random_std**2 / baseline.episodes
    threshold = 1e-9 * abs(baseline.random)  # rounding, where no score varies
    if variance := ours + theirs:
        shares = ours / variance, theirs / variance
        degrees = 1 / (
            shares[0] ** 2 / (len(scores) - 1) + shares[1] ** 2 / (baseline.episodes - 1)
        )
        threshold += float(stdtrit(degrees, _MARGIN_CONFIDENCE)) * math.sqrt(variance)
    return fmean(scores) - baseline.random > threshold


def normalize_gain(score: float, reference: float, random: float) -> float:
    """Return (score − random) / (reference − random).

    With the score before a phase as `reference` this is retention, and with fine-tuning's score
    it is the new-task gain.
    """
    return (score - random) / (reference - random)


def compute_mean_height(curve: np.ndarray, last_step: float) -> float:
    """Return the area under `curve` [points, (step, score)] up to `last_step`, over `last_step`.

    The curve is linear between points, and flat before the first and after the last.
    """
    steps = np.concatenate([[0], curve[curve[:, 0] < last_step, 0], [last_step]])
    return float(np.trapezoid(np.interp(steps, *curve.T), steps) / last_step)


class Difference(NamedTuple):
    """A mean difference over seeds, and the half-width of its 95% interval."""

    mean: float
    margin: float | None

    @property
    def verdict(self) -> Literal["higher", "lower", "within the noise", "one seed cannot tell"]:
        if self.margin is None:
            return "one seed cannot tell"
        if abs(self.mean) <= self.margin:
            return "within the noise"
        return "higher" if self.mean > 0 else "lower"


def compute_paired_difference(
    values: Mapping[int, float], references: Mapping[int, float]
) -> Difference | None:
    """Pair by seed, because arms that share a phase start from the same agent on each seed."""
    differences = [values[seed] - references[seed] for seed in values if seed in references]
    return Difference(*compute_mean_and_margin(differences)) if differences else None
