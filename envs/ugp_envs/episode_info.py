"""The numbers that a Gymnasium env reports in `info` about an episode."""

import math
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np

MAX_INFO_KEYS = 64  # of one env, since each key is a TensorBoard tag
_MAX_VALUE = float(np.finfo(np.float32).max)  # TensorBoard stores float32


class ScoreFromInfo(gymnasium.Wrapper):
    """Marks an env whose score is the `info` number `score_key`. Rewards are unchanged."""

    def __init__(self, env: gymnasium.Env, score_key: str) -> None:
        super().__init__(env)
        self.ugp_score_key = score_key


def find_score_key(env: gymnasium.Env) -> str:
    """Return the key of the `ScoreFromInfo` wrapper of `env`, or "" if it has none."""
    return env.get_wrapper_attr("ugp_score_key") if env.has_wrapper_attr("ugp_score_key") else ""


class EpisodeInfo:
    """Each key has its value at the episode's latest step, except for `success`.

    That is the maximum over the episode, because Meta-World, which defines the key, counts an
    episode as a success if any step is one.
    """

    def __init__(self, score_key: str = "") -> None:
        self._keys = {"success", score_key or "success"}
        self.reset()

    def reset(self) -> None:
        self._latest: Mapping[Any, Any] = {}
        self._success = -math.inf

    def update(self, info: Mapping[Any, Any]) -> None:
        self._latest = info
        if "success" in info and (value := _to_number(info["success"])) is not None:
            self._success = max(self._success, value)

    def get_numbers(self) -> dict[str, float]:
        """Return the finite scalars. New keys are omitted once there are MAX_INFO_KEYS."""
        numbers = {}
        for key, value in {**self._latest, "success": self._success}.items():
            if isinstance(key, str) and (number := _to_number(value)) is not None:
                if len(self._keys) < MAX_INFO_KEYS:
                    self._keys.add(key)
                if key in self._keys:
                    numbers[key] = number
        return numbers


def _to_number(value: object) -> float | None:
    if isinstance(value, np.ndarray | np.generic) and value.size == 1:
        value = value.item()
    return float(value) if isinstance(value, int | float) and abs(value) <= _MAX_VALUE else None
