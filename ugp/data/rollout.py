"""The message from an actor to the learner. This module does not import torch."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ugp.data.compression import CompressedArray
from ugp_envs.env_batch import Episode


class FinalObservations(NamedTuple):
    """The observations that followed the truncated steps of one env index, before the resets."""

    positions: list[tuple[int, int]]  # (task index, time) of each step
    observations: CompressedArray  # [len(positions), history, ...]
    states: NDArray[np.float32]  # [len(positions), state size]: the recurrent state before each


@dataclass(frozen=True, kw_only=True)
class Rollout:
    """T steps of N envs for each of K tasks. Arrays are [K, N, T] unless noted."""

    # [K, N, history + B + T, ...]: the frames of the first observation, then one for each step.
    # The B burn-in steps repeat the end of the previous rollout. Without a core, B is 0.
    frames: CompressedArray
    burn_in_resets: NDArray[np.bool_]  # [K, N, B]: like `is_reset`
    states: NDArray[np.float32]  # [K, N, state size]: the recurrent state before the first frame
    actions: np.ndarray  # [K, N, T, *action_shape]
    log_probs: NDArray[np.float32]
    rewards: NDArray[np.float32]
    terminated: NDArray[np.bool_]
    truncated: NDArray[np.bool_]
    life_lost: NDArray[np.bool_]
    failed: NDArray[np.bool_]  # the env raised and was rebuilt, so the step is not a transition
    final_observations: dict[int, FinalObservations]  # by env index, where there are any
    env_errors: list[tuple[str, str]]  # the task and message of each failure
    episodes: list[tuple[str, Episode]]  # those that ended, each with its task
    version: int  # of the oldest weights that selected these actions
    visit: int = 0  # in a stream, the index of the schedule's entry; the learner always gets 0

    @property
    def is_reset(self) -> NDArray[np.bool_]:
        """Whether the frame after each step is the first of a new episode."""
        return self.terminated | self.truncated | self.failed


class DecompressedRollout(NamedTuple):
    rollout: Rollout
    frames: np.ndarray
