"""The messages to and from a predictor. This module does not import torch."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ugp_envs.spec import TaskSpec

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Weights:
    """The agent's `state_dict` after `version` updates."""

    arrays: Arrays
    version: int
    bfloat16_names: tuple[str, ...] = ()  # of the arrays whose int16 values are bfloat16 bits


@dataclass(frozen=True)
class Prediction:
    """`table` is [K, N, columns], so that one device-to-host copy returns everything.

    Its columns are the log-probability, the values of the action, and the next recurrent state.
    """

    table: NDArray[np.float32]
    version: int

    @property
    def log_probs(self) -> NDArray[np.float32]:
        return self.table[..., 0]

    def get_actions(self, spec: TaskSpec) -> np.ndarray:
        """Return [K, N, *action_shape], for the padded `spec` of the K tasks."""
        actions = self.table[..., 1 : 1 + math.prod(spec.action_shape)]
        actions = actions if spec.action_shape else actions[..., 0]
        return actions if spec.is_continuous else actions.astype(np.int64)

    def get_states(self, spec: TaskSpec) -> NDArray[np.float32]:
        return self.table[..., 1 + math.prod(spec.action_shape) :]
