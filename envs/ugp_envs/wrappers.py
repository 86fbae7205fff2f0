"""Gymnasium wrappers for `[define]` tables: contradictory tasks, and inputs that reveal them."""

from typing import Any, SupportsFloat

import gymnasium
import numpy as np
from gymnasium import spaces


class ReversedActions(gymnasium.ActionWrapper):
    """Reverses the order of Discrete actions, or mirrors a Box within its bounds."""

    def action(self, action: Any) -> Any:
        space: Any = self.action_space
        if isinstance(space, spaces.Discrete):
            return 2 * int(space.start) + int(space.n) - 1 - action
        if isinstance(space, spaces.Box) and space.is_bounded():
            return space.low + space.high - action
        raise ValueError(f"ReversedActions needs Discrete or bounded Box actions, got {space}")


class NegatedRewards(gymnasium.RewardWrapper):
    def reward(self, reward: SupportsFloat) -> float:
        return -float(reward)


class LastActionAndReward(gymnasium.Wrapper):
    """Appends both to the flattened observation, so that a recurrent agent can infer the task."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self._added_size = spaces.flatdim(env.action_space) + 1
        size = spaces.flatdim(env.observation_space) + self._added_size
        self.observation_space = spaces.Box(-np.inf, np.inf, (size,))

    def reset(self, **options: Any) -> tuple[np.ndarray, dict[str, Any]]:
        observation, info = self.env.reset(**options)
        return self._extend(observation, np.zeros(self._added_size)), info

    def step(self, action: Any) -> tuple[np.ndarray, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        added = np.append(np.asarray(spaces.flatten(self.action_space, action)), float(reward))
        return self._extend(observation, added), reward, terminated, truncated, info

    def _extend(self, observation: Any, added: np.ndarray) -> np.ndarray:
        flat = np.asarray(spaces.flatten(self.env.observation_space, observation))
        return np.concatenate([flat, added], dtype=np.float32)
