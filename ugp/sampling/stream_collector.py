"""Collecting rollouts from the task that a stream's schedule selects."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from ugp.config.resource_plan import ResourcePlan
from ugp.config.schema import Settings
from ugp.config.streams import ACTING_HEAD, TaskSchedule, hide_schedule, hide_specs
from ugp.data.messages import Weights
from ugp.data.rollout import Rollout
from ugp.sampling.collector import RolloutCollector
from ugp_envs.env_batch import EnvBatch
from ugp_envs.padding import pad_specs
from ugp_envs.registry import make_env_batch
from ugp_envs.spec import TaskSpec

_MAX_IDLE_ENVS = 256  # kept for their task's next visit, because construction takes time
_STAGGER_STEPS = 384  # of each env, from the start of a visit


class StreamCollector(RolloutCollector):
    """Replaces its envs between two rollouts. No flag, mask or recurrent state marks the switch.

    The episodes that a switch interrupts are discarded.
    """

    def __init__(
        self,
        settings: Settings,
        plan: ResourcePlan,
        seed: tuple[int, ...],
        *,
        known_specs: Mapping[str, TaskSpec],
        predictor: Any = None,
        step: int = 0,
    ) -> None:
        """The stream is at `step`."""
        self._schedule = TaskSchedule(settings)
        self._visit = self._schedule.get_visit(step)
        self._idle_envs: dict[tuple[str, tuple[int, ...]], EnvBatch] = {}  # by task and seed
        self._env_steps = 0  # since the envs were started
        self._seeds: list[tuple[int, ...]] = []  # of each group
        specs = dict(known_specs)
        for task in (task for task in settings.tasks if task not in specs):
            with closing(
                make_env_batch(task, protocol=settings.protocol_id, count=1, seed=seed)
            ) as envs:
                specs[task] = envs.spec
        self._task_specs = pad_specs({task: specs[task] for task in settings.tasks})
        super().__init__(hide_schedule(settings), plan, seed, known_specs={}, predictor=predictor)

    def get_specs(self) -> dict[str, TaskSpec]:
        return self._task_specs

    def close(self) -> None:
        super().close()
        for envs in self._idle_envs.values():
            envs.close()

    def collect(self, weights: Weights | None, step: int = 0) -> Rollout:
        """Collect the rollout that begins at the stream's `step`."""
        previous, self._visit = self._visit, self._schedule.get_visit(step)
        if (task := self._schedule.get_task(previous)) != self._schedule.get_task(self._visit):
            self._replace_envs(task)
        rollout = super().collect(weights)
        self._env_steps += self._settings.rollout_length
        is_staggering = self._env_steps < _STAGGER_STEPS + self._settings.rollout_length
        if is_staggering and not self._spec.is_vector:
            self._stagger_episodes()
        return replace(rollout, visit=self._visit)

    def _get_acting_specs(self) -> dict[str, TaskSpec]:
        return hide_specs(self._task_specs)

    def _build_envs(self, _: str, count: int, seed: tuple[int, ...], __: object) -> EnvBatch:
        self._seeds.append(seed)
        return self._start_envs(count, seed)

    def _start_envs(self, count: int, seed: tuple[int, ...]) -> EnvBatch:
        task = self._schedule.get_task(self._visit)
        if envs := self._idle_envs.pop((task, seed), None):
            envs.reset()
            return envs
        return super()._build_envs(task, count, (*seed, self._visit), self._task_specs[task])

    def _replace_envs(self, previous_task: str) -> None:
        for (rows, batches), seed in zip(self._groups, self._seeds, strict=True):
            count = len((envs := batches[ACTING_HEAD]).indices)
            if (len(self._idle_envs) + 1) * count <= _MAX_IDLE_ENVS:
                self._idle_envs[previous_task, seed] = envs
            else:
                envs.close()
            batches[ACTING_HEAD] = self._start_envs(count, seed)
            self._blocks[0][rows] = batches[ACTING_HEAD].observations
        self._burn_in.frames[:] = self._observations[:, :, -1:]
        self._env_steps = 0

    def _stagger_episodes(self) -> None:
        """Restart each env that is still in its first episode once, at a step of its own.

        Otherwise a scene that follows a game's clock would begin in all envs at once, like a task.
        """
        steps, env_count = self._env_steps, self._observations.shape[1]
        restart_steps = np.arange(env_count) * _STAGGER_STEPS / env_count
        is_due = (steps - self._settings.rollout_length < restart_steps) & (restart_steps <= steps)
        for rows, batches in self._groups:
            envs = batches[ACTING_HEAD]
            if (is_restarted := is_due[rows] & (envs.lengths == steps)).any():
                envs.restart_rows(np.flatnonzero(is_restarted).tolist())
                self._blocks[0][rows] = envs.observations
                first_frames = self._observations[0, rows][is_restarted, -1:]
                self._burn_in.frames[0, rows][is_restarted] = first_frames
