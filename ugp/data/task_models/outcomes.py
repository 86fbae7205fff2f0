"""Counts of what followed each frame and action, for tasks whose frames recur exactly."""

from typing import NamedTuple

import numpy as np

from ugp.data.task_models.hashing import combine_hashes, hash_rows, to_indices
from ugp.data.transitions import Transitions

_INDEX_BITS, _HASH_COUNT = 16, 2
_MAX_OCCUPANCY, _MAX_COUNT = 0.3, 2**14
_MIN_CONTEXT_COUNT = 6
_MAX_CONTRADICTING_FRACTION = 0.02
EVENT_COUNT = 3  # the next frame, the reward's sign, and the sign of any nonzero reward


class OutcomeEvents(NamedTuple):
    indices: np.ndarray  # [hashes, 2, events, M]: of the context, and of it with its outcome
    is_valid: np.ndarray  # [events, M]


def allocate_outcome_counts() -> np.ndarray:
    """Return an empty count-min sketch (Cormode and Muthukrishnan, 2005)."""
    return np.zeros(_HASH_COUNT << _INDEX_BITS, np.uint16)


def extract_outcomes(transitions: Transitions) -> OutcomeEvents:
    _, before, actions, rewards, after, ended = transitions
    context = combine_hashes(hash_rows(before), hash_rows(actions))
    signs = np.sign(np.nan_to_num(rewards)).astype(np.int64) + 1
    contexts = np.array([context, context + 1, np.zeros_like(context)])
    outcomes = np.array([hash_rows(after), signs, signs], np.uint64)
    keys = np.array([combine_hashes(contexts), combine_hashes(contexts, outcomes, 1)])
    indices = [
        to_indices(combine_hashes(keys, row), _INDEX_BITS) + (row << _INDEX_BITS)
        for row in range(_HASH_COUNT)
    ]
    return OutcomeEvents(np.array(indices), np.array([~ended, ~np.isnan(rewards), signs != 1]))


def count_outcomes(counts: np.ndarray, events: OutcomeEvents) -> None:
    """Add `events` to `counts`, after halving a full sketch, which forgets what occurred once."""
    indices, increments = np.unique(events.indices[:, :, events.is_valid], return_counts=True)
    if np.count_nonzero(counts) > _MAX_OCCUPANCY * len(counts) or counts.max() > _MAX_COUNT:
        counts >>= 1
    counts[indices] += increments.clip(max=_MAX_COUNT).astype(counts.dtype)


def find_contradictions(counts: np.ndarray, events: OutcomeEvents) -> np.ndarray:
    """Return [events, M]: 1 for an outcome that hardly ever followed its context, and else 0.

    The value is NaN if the context is unfamiliar.
    """
    context_counts, outcome_counts = counts[events.indices].min(0)
    is_known = events.is_valid & (context_counts >= _MIN_CONTEXT_COUNT)
    return np.where(
        is_known, outcome_counts <= _MAX_CONTRADICTING_FRACTION * context_counts, np.nan
    )
