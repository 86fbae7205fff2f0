"""Each task's model and reward scale, over all the phases that trained on it."""

import itertools
import threading
from collections.abc import Mapping

import numpy as np

from ugp.data.messages import Arrays
from ugp.data.rollout import Rollout
from ugp.data.task_inference import TaskModel
from ugp.data.transitions import Transitions
from ugp.learning.reward_scaling import RewardScaler
from ugp.storage.checkpoint import Checkpoint
from ugp_envs.registry import is_built_in
from ugp_envs.spec import TaskSpec, get_padded_spec

# The models see the end of some envs' segments in every fourth rollout, since a call has overhead.
_MODELLED_ENVS, _MODELLED_STEPS, _MODELLED_INTERVAL = 8, 8, 4


class TaskStatistics:
    """Updated from the rollouts of the tasks in `specs`. Those of old tasks are carried over.

    One thread may add rollouts while another reads.
    """

    def __init__(
        self,
        specs: Mapping[str, TaskSpec],
        discount: float,
        previous: Checkpoint | None,
        *,
        scales_rewards: bool = True,
    ) -> None:
        self._specs, self._padded = specs, get_padded_spec(list(specs.values()))
        self._lock, self._rollout_indices = threading.Lock(), itertools.count()
        self.reward_scales = dict(previous.reward_scales) if previous else {}
        self._scalers = {
            task: RewardScaler(discount, self.reward_scales.get(task, 0))
            for task in specs
            if scales_rewards and not is_built_in(task)  # those have rewards within ±1
        }
        self._arrays = dict(previous.statistics) if previous else {}
        for task, scaler in self._scalers.items():
            for key, array in scaler.state.items():
                array[:] = self._arrays.get(f"{task}/{key}", array)
                self._arrays[f"{task}/{key}"] = array
        self._models = {task: TaskModel.create_empty(spec) for task, spec in specs.items()}
        self._models |= previous.copy_task_models() if previous else {}

    def copy_models(self) -> dict[str, TaskModel]:
        with self._lock:
            return {
                task: one.copy() for task, one in self._models.items() if one.histogram.levels.any()
            }

    def copy_arrays(self) -> Arrays:
        with self._lock:
            return {key: array.copy() for key, array in self._arrays.items()}

    def get_reward_divisors(self) -> list[float]:
        """Return the divisor of each trained task's rewards."""
        return [self.reward_scales.get(task) or 1.0 for task in self._specs]

    def get_reward_bounds(self) -> list[float]:
        """Return the magnitude above which each trained task's scaled rewards are compressed."""
        return [self._scalers[task].bound if task in self._scalers else 1.0 for task in self._specs]

    def add_rollout(self, rollout: Rollout, frames: np.ndarray) -> None:
        """`frames` is `rollout.frames`, decompressed."""
        envs, steps = slice(_MODELLED_ENVS), slice(-_MODELLED_STEPS, None)
        is_modelled = next(self._rollout_indices) % _MODELLED_INTERVAL == 0
        for k, (task, spec) in enumerate(self._specs.items()):
            with self._lock:
                if is_modelled:
                    transitions = Transitions.from_rollout(rollout, frames, k, envs, steps)
                    self._models[task].observe(transitions.unpad(spec, self._padded))
                if scaler := self._scalers.get(task):
                    scaler.add_rewards(rollout.rewards[k], rollout.is_reset[k])
                    self.reward_scales[task] = scaler.scale
