"""Holding back the rollouts of a stream until their task is certain. This does not import torch."""

import math
import threading
from collections import deque
from typing import NamedTuple

import numpy as np

from ugp.data.change_detection import ChangeDetector
from ugp.data.messages import Arrays
from ugp.data.rollout import DecompressedRollout
from ugp.data.task_inference import TaskModel
from ugp.data.task_models.dynamics import Events
from ugp.data.transitions import Transitions
from ugp_envs.spec import TaskSpec

_MAX_HELD_ROUNDS = 24
# The detector reads this many envs in all, and at least this many of each rollout.
_MONITORED_ENVS, _MIN_ENVS_PER_ROLLOUT = 32, 12


class Routing(NamedTuple):
    accepted: list[DecompressedRollout]  # these belong to the active task
    rejected: list[DecompressedRollout]  # another task's head collected these, or may have


class TaskRouter:
    """One thread may route rollouts while another reads."""

    def __init__(self, spec: TaskSpec, actors: int, envs_per_actor: int, max_tasks: int) -> None:
        self._spec, self._lock = spec, threading.Lock()
        share = max(_MIN_ENVS_PER_ROLLOUT, math.ceil(_MONITORED_ENVS / actors))
        self._env_count = min(envs_per_actor, share)
        self._detector = ChangeDetector(spec, actors * self._env_count, max_tasks)
        self._held: deque[tuple[DecompressedRollout, Transitions, Events]] = deque()

    @property
    def active(self) -> int:
        return self._detector.active

    def set_actor_count(self, count: int) -> None:
        with self._lock:
            self._detector.set_env_count(count * self._env_count)

    def route(self, prepared: DecompressedRollout) -> Routing:
        """Test `prepared`, which may change `active`. Return the rollouts that are now decided."""
        detector, held, env_count = self._detector, self._held, self._env_count
        transitions = Transitions.from_rollout(*prepared, 0, slice(env_count), slice(None))
        events, routing = Events.extract(transitions, self._spec), Routing([], [])
        held.append((prepared, transitions, events))
        with self._lock:
            previous = detector.active
            detector.inspect(transitions, events, env_count)
            while held and detector.active != previous:
                routing.rejected.append(held.popleft()[0])
            max_held_steps = _MAX_HELD_ROUNDS * detector.round_steps * detector.is_suspicious
            while len(held) * events.row_count > max_held_steps:
                prepared, transitions, events = held.popleft()
                detector.add_segments(transitions, events, env_count)
                routing.accepted.append(prepared)
        return routing

    def copy_arrays(self) -> Arrays:
        """Return the beliefs and the task models, for a checkpoint."""
        with self._lock:
            arrays = {name: array.copy() for name, array in self._get_arrays().items()}
            return arrays | {"router/active": np.array([self.active, len(self._detector.monitors)])}

    def copy_models(self) -> list[TaskModel]:
        with self._lock:
            return [monitor.model.copy() for monitor in self._detector.monitors]

    def load_arrays(self, arrays: Arrays) -> None:
        self._detector.active, task_count = arrays["router/active"].tolist()
        for _ in range(task_count - 1):
            self._detector.add_task(TaskModel.create_empty(self._spec))
        for name, array in self._get_arrays().items():
            array[:] = arrays[name]

    def _get_arrays(self) -> Arrays:
        arrays: Arrays = {}
        for index, monitor in enumerate(self._detector.monitors):
            _, histogram, dynamics = monitor.model
            parts = histogram._asdict() | dynamics.state | monitor.state
            arrays |= {f"router/{index}/{name}": array for name, array in parts.items()}
        return arrays
