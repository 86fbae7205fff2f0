"""What a recurrent agent has seen in each env, as the sequences that the learner replays."""

from collections import deque

import numpy as np

from ugp.data.sequences import InputFormat, Sequences


class BurnInHistory:
    """The last `length` steps of K × N envs, which the next rollout begins with."""

    def __init__(self, length: int, observations: np.ndarray, states: np.ndarray) -> None:
        """Before the first episode, each step is a reset to its first observation."""
        self._history = history = observations.shape[2]
        self.frames = observations[:, :, -1:].repeat(history + length, 2)
        self._resets = np.ones((*states.shape[:2], history + length - 1), np.bool_)  # of `frames`
        # The recurrent state before each of the last `length` + 1 observations.
        self.states = deque([states] * (length + 1), maxlen=length + 1)

    @property
    def resets(self) -> np.ndarray:
        """Return [K, N, length]: whether a new episode follows each step."""
        return self._resets[:, :, self._history - 1 :]

    def advance(self, frames: np.ndarray, is_reset: np.ndarray) -> None:
        """Keep the end of a rollout's `frames`, which began with this history's."""
        self.frames = frames[:, :, -self.frames.shape[2] :].copy()
        self._resets = np.concatenate([self._resets, is_reset], 2)[:, :, is_reset.shape[2] :]
        # In the first stack, an episode's first frame stands in for the frames before it.
        for index in reversed(range(self._history - 1)):
            is_earlier_episode = self._resets[:, :, index : self._history - 1].any(2)
            self.frames[is_earlier_episode, index] = self.frames[is_earlier_episode, index + 1]


class SequenceWindow:
    """The last observations of N envs of one task, with the recurrent state before them."""

    def __init__(self, layout: InputFormat, env_count: int) -> None:
        self._sequences = layout.allocate(env_count)
        self._states = np.zeros((layout.length, *self._sequences.states.shape), np.float32)

    def add_step(
        self, observations: np.ndarray, is_first: np.ndarray, states: np.ndarray
    ) -> Sequences:
        """Return the sequences that end in `observations`, which follow `states`."""
        sequences = self._sequences
        timelines = sequences.observations.swapaxes(0, 1), sequences.is_first.T, self._states
        for timeline, latest in zip(timelines, (observations, is_first, states), strict=True):
            timeline[:-1], timeline[-1] = timeline[1:], latest
        sequences.states[:] = self._states[0]
        return sequences
