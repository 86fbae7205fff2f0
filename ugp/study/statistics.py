"""Aggregates over seeds and tasks, with stratified bootstrap intervals (Agarwal et al., 2021)."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

MIN_INTERVAL_SEEDS = 5  # with fewer, a report shows each seed's value
_RESAMPLE_COUNT = 2000


class Estimate(NamedTuple):
    """A statistic and its 95% interval, which is None for too few seeds."""

    value: float
    interval: tuple[float, float] | None


def estimate_iqm(scores: np.ndarray) -> Estimate:
    """Return the mean of the middle half of `scores` [tasks, seeds]."""
    from scipy.stats import trim_mean

    return _bootstrap(lambda *tasks: trim_mean(np.concatenate(tasks, -1), 0.25, -1), [*scores])


def estimate_probability_of_improvement(ours: np.ndarray, theirs: np.ndarray) -> Estimate:
    """Return the mean over tasks of P(a seed of `ours` beats one of `theirs`). A tie counts ½."""

    def compute(*samples: np.ndarray) -> np.ndarray:
        pairs = zip(samples[: len(ours)], samples[len(ours) :], strict=True)
        signs = [np.sign(x[..., :, None] - y[..., None, :]).mean((-2, -1)) for x, y in pairs]
        return (np.mean(signs, 0) + 1) / 2

    return _bootstrap(compute, [*ours, *theirs])


def _bootstrap(statistic: Callable[..., np.ndarray], strata: list[np.ndarray]) -> Estimate:
    """Resample the seeds of each stratum independently, and take percentiles."""
    from scipy.stats import bootstrap

    value = float(statistic(*strata))
    if min(map(len, strata)) < MIN_INTERVAL_SEEDS:
        return Estimate(value, None)
    result = bootstrap(
        strata,
        lambda *samples, axis: statistic(*samples),
        n_resamples=_RESAMPLE_COUNT,
        batch=200,
        vectorized=True,
        method="percentile",
        rng=0,
    )
    low, high = result.confidence_interval
    return Estimate(value, (float(low), float(high)))
