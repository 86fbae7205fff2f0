"""Transitions of one task, as the task models read them. This module does not import torch."""

from typing import Any, NamedTuple

import numpy as np

from ugp.data.rollout import Rollout
from ugp_envs.spec import TaskSpec


class Transitions(NamedTuple):
    """M transitions. Frames are [M, ...], and the other fields [M]."""

    earlier: np.ndarray  # the frame before `before`, or `before` itself if there is none
    before: np.ndarray
    actions: np.ndarray  # [M, *action_shape]
    rewards: np.ndarray  # NaN where it is unknown
    after: np.ndarray
    ended: np.ndarray  # whether `after` belongs to another episode

    @classmethod
    def from_rollout(
        cls, rollout: Rollout, frames: np.ndarray, task_index: int, envs: slice, steps: slice
    ) -> "Transitions":
        """Return `steps` of `envs` of one task, ordered by env. `frames` are decompressed."""
        length = rollout.rewards.shape[-1]
        times, own = np.arange(length)[steps], frames[task_index, envs]
        offset = own.shape[1] - length
        earlier, before, after = (own[:, (offset + times - lag).clip(0)] for lag in (2, 1, 0))
        is_reset = rollout.is_reset[task_index, envs]
        is_first = np.pad(is_reset, [(0, 0), (1, 0)])[:, times]
        earlier[is_first] = before[is_first]
        rewards = np.where(rollout.failed, np.nan, rollout.rewards)
        actions, rewards = (one[task_index, envs][:, times] for one in (rollout.actions, rewards))
        fields = earlier, before, actions, rewards, after, is_reset[:, times]
        return cls(*(field.reshape(-1, *field.shape[2:]) for field in fields))

    def unpad(self, spec: TaskSpec, padded: TaskSpec) -> "Transitions":
        """Return the part of these transitions, laid out as `padded`, that belongs to `spec`."""
        frames: dict[str, Any] = {
            name: spec.unpad_frames(getattr(self, name), padded).astype(spec.dtype, copy=False)
            for name in ("earlier", "before", "after")
        }
        return self._replace(actions=spec.unpad_actions(self.actions, padded), **frames)
