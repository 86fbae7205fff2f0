"""Histograms of each feature (a sampled pixel, or a vector element), and of its changes."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ugp.data.transitions import Transitions
from ugp_envs.spec import TaskSpec

_PIXEL_STRIDE, _GREY_LEVELS, _VECTOR_LEVELS = 3, 32, 64
_MAX_VECTOR_FEATURES, _MAX_PLANE_FEATURES = 4096, 512
_MAX_ACTIONS = 18  # further actions share their counts with these
_UNSEEN_PROBABILITY = 1e-3  # reserved for levels that never occurred in training
_PRIOR_STEPS = 30  # the weight of the action-independent prior on each action's changes
# Neighbouring pixels and frames are correlated, so one frame's log-likelihood ratio is capped.
MAX_EVIDENCE = 2.5
_INDEPENDENT_FEATURES = 16  # the effective number of independent features in a frame
_MAX_RARE_FRACTION = 1e-3


class TaskHistogram(NamedTuple):
    levels: NDArray[np.int64]  # [features, levels]
    changes: NDArray[np.int64]  # [actions, features, levels of change]

    @classmethod
    def create_empty(cls, specs: TaskSpec) -> "TaskHistogram":
        features, actions = (
            _extract_features(specs.allocate_observations()).shape[1],
            1 if specs.action_shape else min(specs.action_count, _MAX_ACTIONS),
        )
        levels, changes = (_VECTOR_LEVELS,) * 2 if specs.vector_size else (_GREY_LEVELS, 3)
        return cls(
            np.zeros((features, levels), np.int64), np.zeros((actions, features, changes), np.int64)
        )

    def copy(self) -> "TaskHistogram":
        return TaskHistogram(self.levels.copy(), self.changes.copy())

    def observe(self, transitions: Transitions) -> None:
        _, before, actions, _, after, ended = transitions
        before, after, actions = *map(_extract_features, (before, after)), _to_rows(actions)
        np.add.at(self.levels.reshape(-1), _get_flat_indices(self.levels, _quantize(before)), 1)
        changes = _get_flat_indices(self.changes, _quantize_changes(before, after), actions)[~ended]
        np.add.at(self.changes.reshape(-1), changes, 1)

    def measure_novelty(self, frames: np.ndarray) -> np.ndarray:
        """Return the fraction [M] of each frame's features whose level has hardly ever occurred."""
        counts = self.levels.take(
            _get_flat_indices(self.levels, _quantize(_extract_features(frames)))
        )
        return (counts <= _MAX_RARE_FRACTION * self.levels[0].sum()).mean(1)

    def compute_log_probabilities(self) -> tuple[np.ndarray, np.ndarray]:
        """Return both tables as log-probabilities, the second with a row for every action."""
        marginal = _normalize_counts(self.changes.sum(0) + 1e-9)  # uniform for one-step episodes
        counts = np.pad(self.changes, [(0, _MAX_ACTIONS - len(self.changes)), (0, 0), (0, 0)])
        return np.log(_normalize_counts(self.levels)), np.log(
            _normalize_counts(counts + _PRIOR_STEPS * marginal)
        )


class HistogramEvidence:
    """The log-likelihoods of frames under the histograms of several tasks."""

    def __init__(self, histograms: Iterable[TaskHistogram]) -> None:
        self._tables = [histogram.compute_log_probabilities() for histogram in histograms]

    def compute(self, transitions: Transitions) -> np.ndarray:
        """Return [tasks, M] for the frames `after`, relative to the best task and capped."""
        before, after = map(_extract_features, (transitions.before, transitions.after))
        levels, changes = _quantize(after), _quantize_changes(before, after)
        actions = _to_rows(transitions.actions)
        by_value, by_change = np.zeros((2, len(self._tables), len(after)))
        for k, (level_table, change_table) in enumerate(self._tables):
            by_value[k] = level_table.take(_get_flat_indices(level_table, levels)).sum(1)
            indices = _get_flat_indices(change_table, changes, actions)
            by_change[k] = change_table.take(indices).sum(1) * ~transitions.ended
        by_value /= max(1, after.shape[1] / _INDEPENDENT_FEATURES)
        return cap_evidence(cap_evidence(by_value, 2 * MAX_EVIDENCE) + cap_evidence(by_change))


def _to_rows(actions: np.ndarray) -> np.ndarray:
    """Only Discrete actions have a row each in `TaskHistogram.changes`."""
    return actions if actions.ndim == 1 else np.zeros(len(actions), np.int64)


def cap_evidence(likelihoods: np.ndarray, limit: float = MAX_EVIDENCE) -> np.ndarray:
    return (likelihoods - likelihoods.max(0, keepdims=True)).clip(min=-limit)


def _extract_features(frames: np.ndarray) -> np.ndarray:
    """Return [N, features]: a grid of pixels, or some elements of a flat frame."""
    if frames.ndim == 2 and frames.dtype == np.uint8:
        columns = np.linspace(0, frames.shape[1] - 1, min(frames.shape[1], _MAX_PLANE_FEATURES))
        return frames[:, columns.round().astype(np.int64)].astype(np.float32)
    if frames.ndim == 2:
        return frames[:, :_MAX_VECTOR_FEATURES]
    grid = frames[:, 1::_PIXEL_STRIDE, 1::_PIXEL_STRIDE]
    return grid.reshape(len(grid), grid.shape[1] * grid.shape[2])


def _quantize(features: np.ndarray) -> np.ndarray:
    """Return bin indices: linear for pixels, and on an asinh scale for vector elements."""
    if features.dtype == np.uint8:
        return features // (256 // _GREY_LEVELS)
    scale = np.nan_to_num(2.5 * np.arcsinh(30 * features) + _VECTOR_LEVELS / 2)
    return scale.clip(0, _VECTOR_LEVELS - 1).astype(np.uint8)


def _quantize_changes(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Return bin indices of the change: its sign for pixels, and its size for vectors."""
    if after.dtype == np.uint8:
        return (after < before) + 2 * (after > before)
    return _quantize(after - before)


def _get_flat_indices(
    table: np.ndarray, levels: np.ndarray, actions: np.ndarray | None = None
) -> np.ndarray:
    """Return indices into the flattened `table`."""
    features, count = table.shape[-2:]
    cells = np.arange(0, features * count, count) + levels
    return (
        cells if actions is None else cells + (actions % _MAX_ACTIONS)[:, None] * features * count
    )


def _normalize_counts(counts: np.ndarray) -> np.ndarray:
    return (1 - _UNSEEN_PROBABILITY) * counts / counts.sum(
        -1, keepdims=True
    ) + _UNSEEN_PROBABILITY / counts.shape[-1]
