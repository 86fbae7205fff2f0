"""The divisor that brings a task's values to the size of Atari's, robust to outlier rewards."""

import math

import numpy as np

from ugp.data.messages import Arrays

_TYPICAL_VALUE = 3  # on Atari, with clipped rewards
_MIN_EXPONENT, _BIN_COUNT = -150, 279  # a bin for each binary exponent of float32
_COMMON_FRACTION, _MIN_COMMON_COUNT = 0.01, 5
_OUTLIER_BINS = 7  # a factor of 2⁷
_BOUND_FACTOR, _BOUND_OFFSET = 2, 4  # the bound stays at 1 for the first six outliers


class RewardScaler:
    """scale = the maximum over rollouts of max(max |r|, mean |r| / (3·(1 − γ))), without outliers.

    A magnitude is common if 1% of all steps reach it, or 1% of the last steps of episodes, or half
    of the nonzero rewards. An outlier has a binary exponent more than 7 above that of the largest
    common magnitude. The scale is tracked for every possible cutoff, so a large reward that turns
    out to be common raises it, and one that turns out to be rare stops counting.

    `bound` = max(1, 2·√(outlier count) − 4) limits scaled rewards. It keeps growing, as in a
    truncated mean estimator, so a rare reward that recurs converges to its full expected value.

    The keys of `state` are checkpoint keys.
    """

    def __init__(self, discount: float, initial_scale: float) -> None:
        self._horizon, self.scale = 1 / (1 - discount), initial_scale
        self.bound = 1.0
        # Bin 0 holds the zeros. `reward_scale_bins[b]` ignores the rewards above bin b.
        self.state: Arrays = {
            "reward_counts": np.zeros(_BIN_COUNT, np.int64),
            "last_reward_counts": np.zeros(_BIN_COUNT, np.int64),
            "reward_scale_bins": np.full(_BIN_COUNT, initial_scale, np.float64),
        }

    def add_rewards(self, rewards: np.ndarray, is_last: np.ndarray) -> None:
        """Update `scale` and `bound` with a rollout's `rewards`. `is_last` marks episode ends."""
        counts, last_counts, scales = self.state.values()
        magnitudes = np.abs(rewards).ravel()
        bins = (np.frexp(magnitudes)[1] - _MIN_EXPONENT) * (magnitudes > 0)
        counts += np.bincount(bins, minlength=_BIN_COUNT)
        last_counts += np.bincount(bins[is_last.ravel()], minlength=_BIN_COUNT)
        cutoffs = np.unique(bins)
        included = np.where(bins <= cutoffs[:, None], magnitudes, 0)
        dense_scales = included.mean(1) * self._horizon / _TYPICAL_VALUE
        scales[cutoffs] = np.maximum(scales[cutoffs], np.maximum(included.max(1), dense_scales))
        common_bin = max(
            _find_top_bin(counts, max(_MIN_COMMON_COUNT, _COMMON_FRACTION * counts.sum())),
            _find_top_bin(
                last_counts, max(_MIN_COMMON_COUNT, _COMMON_FRACTION * last_counts.sum())
            ),
            _find_top_bin(counts, counts[1:].sum() // 2 + 1),
        )
        first_outlier_bin = common_bin + _OUTLIER_BINS + 1
        self.scale = float(scales[:first_outlier_bin].max())
        outlier_count = counts[first_outlier_bin:].sum()
        self.bound = max(1.0, _BOUND_FACTOR * math.sqrt(outlier_count) - _BOUND_OFFSET)


def _find_top_bin(counts: np.ndarray, min_count: float) -> int:
    """Return the highest bin that at least `min_count` samples reach, or -1."""
    return int((counts[::-1].cumsum() >= min_count).sum()) - 1
