"""The interface between ugp and a platform's envs."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ugp_envs.spec import TaskSpec

MAX_ACTIONS = 1024
DEFAULT_MAX_STEPS = 27_000
VIDEO_FRAME_RATE = 60

Pixels = NDArray[np.uint8]
FrameCallback = Callable[[Pixels], None]  # receives the RGB frames of a video


class Outcome(NamedTuple):
    """The result of `Handler.step`. Each field has one value per env, or one scalar for all."""

    rewards: ArrayLike
    terminated: ArrayLike
    truncated: ArrayLike = False
    life_lost: ArrayLike = False


class Handler(ABC):
    """A batch of envs of one task, constructed as `Handler(seeds)` and indexed like `seeds`.

    It writes observations into frames that the caller owns, so that a step allocates nothing. A
    frame is uint8 [84, 84], or float32 [`vector_size`] if that is set.
    """

    action_count: int
    vector_size: int = 0
    reward_limit: float = math.inf  # training clips rewards to ±this; scores are never clipped
    max_steps: int = DEFAULT_MAX_STEPS  # the episode length at which ugp truncates
    score_key: str = ""  # the key of `get_episode_info` that replaces the return as the score
    is_rendering: bool = False  # whether it sends frames to a video; set by ugp's own handlers

    @abstractmethod
    def reset(self, env: int, frame: np.ndarray) -> None:
        """Start an episode in the env with index `env`, and write its first frame."""

    @abstractmethod
    def step(self, envs: NDArray[np.int64], actions: Sequence[Any], frames: np.ndarray) -> Outcome:
        """Step the envs with indices `envs`, and write their next frames."""

    def get_spec(self) -> TaskSpec:
        return TaskSpec(int(self.action_count), int(self.vector_size))

    def get_episode_info(self, env: int) -> dict[str, float]:
        """Return numbers to log for the episode of env `env`, which has just ended."""
        return {}

    def close(self) -> None:  # noqa: B027 (optional)
        """Release the resources of all envs."""
