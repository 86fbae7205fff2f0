"""Gymnasium's action spaces as the agent sees them, and selecting discrete actions."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from ugp_envs.spec import TaskSpec

ActionConverter = Callable[[Any], Any]  # from the agent's action to the env's


def adapt_action_space(space: spaces.Space) -> tuple[TaskSpec, ActionConverter]:
    """Return a spec with only the action fields set, and the converter.

    The agent's discrete actions are indices from 0. Its continuous ones are flat, and [−1, 1]
    spans each bounded value's range.
    """
    if isinstance(space, spaces.Discrete):
        return TaskSpec(int(space.n)), int(space.start).__add__
    if isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating):
        return _adapt_box(space)
    if isinstance(space, spaces.MultiBinary):
        sizes, starts = np.full(space.shape, 2), np.zeros(space.shape, np.int64)
    elif isinstance(space, spaces.MultiDiscrete):
        sizes, starts = space.nvec, space.start
    else:
        raise ValueError(
            f"its actions are {space!s:.80}, and ugp needs Discrete, MultiDiscrete, MultiBinary "
            "or a Box of floats; wrap the env to take one of those"
        )
    spec = TaskSpec(int(sizes.sum()), 0, "MultiDiscrete", tuple(sizes.ravel().tolist()))
    return spec, lambda action: (np.reshape(action, sizes.shape) + starts).astype(space.dtype)


def _adapt_box(space: spaces.Box) -> tuple[TaskSpec, ActionConverter]:
    low, high = space.low.astype(np.float64), space.high.astype(np.float64)
    # Some envs write an infinite bound as the largest float32.
    is_bounded = np.maximum(abs(low), abs(high)) < np.finfo(np.float32).max
    finite_low, finite_high = np.where(is_bounded, low, -1), np.where(is_bounded, high, 1)
    center, radius = (finite_high + finite_low) / 2, (finite_high - finite_low) / 2

    def convert(action: Any) -> np.ndarray:
        scaled = np.array(action).reshape(low.shape) * radius + center
        return np.minimum(np.maximum(scaled, low), high).astype(space.dtype)

    return TaskSpec(low.size, 0, "Box" if is_bounded.all() else "unbounded Box"), convert


def select_by_weight(spec: TaskSpec, weights: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Return discrete actions, by the inverse CDF of `weights` [N, action_count] at `noise`.

    `noise` is in [0, 1), and has the shape of the actions.
    """
    components = np.split(weights, np.cumsum(spec.component_sizes)[:-1], axis=1)
    actions = []
    for component, quantiles in zip(components, noise.reshape(len(noise), -1).T, strict=True):
        cumulative = component.cumsum(1, np.float64)
        actions.append((cumulative <= quantiles[:, None] * cumulative[:, -1:]).sum(1))
    return np.stack(actions, 1).reshape(noise.shape)
