"""How often each shape and each displacement occurs among the moving objects of an image."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ugp.data.transitions import Transitions
from ugp_envs.spec import FRAME_SHAPE

_HEIGHT, _WIDTH = FRAME_SHAPE
_SHIFTS = sorted(itertools.product(range(-5, 6), range(-3, 4)), key=lambda yx: math.hypot(*yx))
_DISPLACEMENTS = np.array([y * _WIDTH + x for y, x in _SHIFTS])
_SHAPE_OFFSETS = (np.arange(0, 8, 2)[:, None] * _WIDTH + np.arange(2)).ravel()  # one for each bit
_DISPLACEMENT_BANDS, _SHAPE_BANDS = 4, 21  # of rows
_DISPLACEMENT_FEATURES = _DISPLACEMENT_BANDS * len(_DISPLACEMENTS)
FEATURE_COUNT = _DISPLACEMENT_FEATURES + _SHAPE_BANDS * 2 ** len(_SHAPE_OFFSETS)
_MAX_CORNERS_PER_STEP = 64
# A feature tells tasks apart if it is this frequent in one, and this many times rarer in another.
_MIN_DECISIVE_RATE, _DECISIVE_RATIO = 0.01, 15


class MotionEvents(NamedTuple):
    """The distinct pairs of a transition's index and a feature that occurs in it."""

    rows: np.ndarray
    features: np.ndarray


def extract_motion(transitions: Transitions) -> MotionEvents:
    """Describe each region that has become brighter, by its top left corner.

    One feature is its shape. Another is its offset from the nearest corner of one step earlier.
    """
    _, earlier_corners = _find_corners(transitions.earlier, transitions.before)
    is_brighter, corners = _find_corners(transitions.before, transitions.after)
    corners[transitions.ended] = False
    indices = np.flatnonzero(corners)
    indices = indices[:: 1 + len(indices) // (_MAX_CORNERS_PER_STEP * len(corners))]
    rows, y = np.divmod(indices // _WIDTH, _HEIGHT)
    neighbours = earlier_corners.take(indices[:, None] - _DISPLACEMENTS, mode="clip")
    offsets = neighbours[matches := neighbours.any(1)].argmax(1)
    displacements = y[matches] * _DISPLACEMENT_BANDS // _HEIGHT * len(_DISPLACEMENTS) + offsets
    bits = np.packbits(is_brighter.take(indices[:, None] + _SHAPE_OFFSETS, mode="clip"), 1)[:, 0]
    shapes = _DISPLACEMENT_FEATURES + (y * _SHAPE_BANDS // _HEIGHT << len(_SHAPE_OFFSETS)) + bits
    keys = np.concatenate([rows[matches], rows]) * FEATURE_COUNT
    return MotionEvents(
        *np.divmod(np.unique(keys + np.concatenate([displacements, shapes])), FEATURE_COUNT)
    )


def compute_motion_evidence(
    rates: Sequence[np.ndarray], events: MotionEvents, row_count: int
) -> np.ndarray:
    """Return each task's Poisson log-likelihood [tasks, row_count], over the decisive features.

    `rates` are per step. The tasks that have a feature share its mean rate, so that a difference
    in frequency, which a policy can cause, is no evidence.
    """
    table = np.array(rates)
    floors = table.max(0) / _DECISIVE_RATIO
    is_common = table >= floors
    is_decisive = ~is_common.all(0) & (table.max(0) >= _MIN_DECISIVE_RATE)
    means = (table * is_common).sum(0) / is_common.sum(0)
    table = np.where(is_decisive, np.where(is_common, means, means / _DECISIVE_RATIO), 1)
    sums = [np.bincount(events.rows, np.log(one[events.features]), row_count) for one in table]
    return np.array(sums) - (table * is_decisive).sum(1, keepdims=True)


def _find_corners(before: np.ndarray, after: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    is_brighter = after > before
    corners = is_brighter.copy()
    corners[:, 1:] &= ~is_brighter[:, :-1]
    corners[:, :, 1:] &= ~is_brighter[:, :, :-1]
    return is_brighter, corners
