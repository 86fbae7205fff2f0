"""Catch: a pixel task that is learned in seconds, for checking an installation or a cluster."""

import numpy as np

from ugp_envs.handler import DEFAULT_MAX_STEPS, Pixels
from ugp_envs.sequential import SingleEnv
from ugp_envs.spec import FRAME_SHAPE, TaskSpec

_CELLS = 6
_CELL_PIXELS = FRAME_SHAPE[0] // _CELLS

# The paddle's move for each action. The observations are identical, so the tasks conflict.
MOVES = {"Catch": (0, -1, 1), "CatchMirrored": (0, 1, -1, 0), "CatchInverted": (0, -1, 1)}


class CatchEnv(SingleEnv):
    """A ball falls for five steps. Catching it scores 1; a baseline policy catches one in six.

    In CatchInverted, missing it scores 1.
    """

    max_steps, is_rendering = DEFAULT_MAX_STEPS, False

    def __init__(self, name: str, seed: int) -> None:
        self._moves, self._is_inverted = MOVES[name], name == "CatchInverted"
        self._rng = np.random.default_rng(seed)
        self._row = self._ball = self._paddle = 0
        self.spec = TaskSpec(len(self._moves))

    def reset(self, frame: Pixels) -> None:
        self._row, self._ball, self._paddle = 0, int(self._rng.integers(_CELLS)), _CELLS // 2
        self._render(frame)

    def step(self, action: int, frame: Pixels) -> tuple[float, bool, bool, bool]:
        self._paddle = min(max(self._paddle + self._moves[action], 0), _CELLS - 1)
        self._row += 1
        self._render(frame)
        has_landed = self._row == _CELLS - 1
        is_rewarded = has_landed and (self._ball == self._paddle) != self._is_inverted
        return float(is_rewarded), has_landed, False, False

    def close(self) -> None:
        """There is nothing to release."""

    def _render(self, frame: Pixels) -> None:
        frame.fill(0)
        cells = frame.reshape(_CELLS, _CELL_PIXELS, _CELLS, _CELL_PIXELS)
        cells[-1, :, self._paddle] = 128
        cells[self._row, :, self._ball] = 255
