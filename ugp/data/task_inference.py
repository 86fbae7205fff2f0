"""Inferring which of an agent's tasks each env is running. This module does not import torch."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ugp.data.task_models.dynamics import DynamicsModel, Events, compute_evidence
from ugp.data.task_models.histogram import (
    MAX_EVIDENCE,
    HistogramEvidence,
    TaskHistogram,
    cap_evidence,
)
from ugp.data.transitions import Transitions
from ugp_envs.spec import TaskSpec

_SWITCH_PROBABILITY = 1e-4  # at each step
# Histograms reflect a head's policy as well as its task, so they would confirm a wrong head.
_HISTOGRAM_WEIGHT = 0.05
# The excess fractions of unfamiliar features at which evidence begins, and is complete.
_PIXEL_NOVELTY_RANGE, _VECTOR_NOVELTY_RANGE = (0.01, 0.03), (0.25, 0.75)


class TaskModel(NamedTuple):
    """All that is known of a task. It is independent of the trunk, so later phases keep it."""

    spec: TaskSpec
    histogram: TaskHistogram
    dynamics: DynamicsModel

    @classmethod
    def create_empty(cls, spec: TaskSpec) -> "TaskModel":
        return cls(spec, TaskHistogram.create_empty(spec), DynamicsModel(spec))

    def copy(self) -> "TaskModel":
        return TaskModel(
            self.spec, self.histogram.copy(), DynamicsModel(self.spec, self.dynamics.state)
        )

    def observe(self, transitions: Transitions) -> None:
        self.histogram.observe(transitions)
        self.dynamics.add_events(Events.extract(transitions, self.spec))


class TaskBeliefFilter:
    """A Bayes filter over tasks of one observation layout, for each of `env_count` envs."""

    def __init__(self, models: dict[str, TaskModel], env_count: int) -> None:
        self._tasks, self._models = list(models), list(models.values())
        self._histograms = HistogramEvidence(model.histogram for model in self._models)
        self._spec = spec = self._models[0].spec
        # Dynamics are comparable if they have the same features, which depend on the actions.
        self._has_dynamics = all(
            model.dynamics.step_count
            and model.spec.is_interchangeable(spec)
            and (model.spec.action_count == spec.action_count or not spec.is_vector)
            for model in self._models
        )
        self._beliefs = np.zeros((len(models), env_count))  # log-odds against the best
        self._earlier, self._before = spec.allocate_observations(2, env_count)[:, :, 0]
        self._actions = np.zeros((env_count, *spec.action_shape), _get_action_dtype(spec))
        self._is_first = np.ones(env_count, np.bool_)  # of an episode
        self._has_previous = np.zeros(env_count, np.bool_)
        self._prior = np.zeros((len(models), 1))

    def reset(self, envs: Sequence[int]) -> None:
        """Begin an episode with the prior belief, which is uniform at first."""
        self._beliefs[:, envs] = self._prior
        self._is_first[envs], self._has_previous[envs] = True, False

    def end_episodes(self, envs: Sequence[int]) -> None:
        """Keep the belief. The next update has the last reward, and the next episode's frame."""
        self._is_first[envs] = True

    def set_prior(self, env: int) -> None:
        self._prior = self._beliefs[:, [env]]

    def update(self, frames: np.ndarray, rewards: np.ndarray, envs: Sequence[int]) -> list[str]:
        """Update on the newest frame and reward of `envs`, and return their most probable tasks.

        A reward that is unknown is NaN.
        """
        is_first, before = self._is_first[envs], self._before[envs]
        rewards, actions = np.where(self._has_previous[envs], rewards, np.nan), self._actions[envs]
        transitions = Transitions(self._earlier[envs], before, actions, rewards, frames, is_first)
        evidence = self._histograms.compute(transitions)
        if self._has_dynamics:
            evidence = _HISTOGRAM_WEIGHT * evidence + self._compute_novelty_evidence(frames)
            dynamics = [model.dynamics for model in self._models]
            by_dynamics = compute_evidence(dynamics, Events.extract(transitions, self._spec))
            evidence += cap_evidence(by_dynamics, 2 * MAX_EVIDENCE) * self._has_previous[envs]
        beliefs = np.logaddexp(self._beliefs[:, envs], np.log(_SWITCH_PROBABILITY)) + evidence
        self._beliefs[:, envs] = beliefs - beliefs.max(0)
        before[is_first] = frames[is_first]
        self._earlier[envs], self._before[envs] = before, frames
        self._is_first[envs], self._has_previous[envs] = False, True
        return [self._tasks[index] for index in beliefs.argmax(0)]

    def record_actions(self, actions: np.ndarray, envs: Sequence[int]) -> None:
        """Record the actions taken after the frames of the last `update`."""
        if actions.shape[1:] == self._actions.shape[1:]:
            self._actions[envs] = actions

    def _compute_novelty_evidence(self, frames: np.ndarray) -> np.ndarray:
        novelties = np.array([model.histogram.measure_novelty(frames) for model in self._models])
        limits = _VECTOR_NOVELTY_RANGE if self._spec.is_vector else _PIXEL_NOVELTY_RANGE
        return np.interp(novelties - novelties.min(0), limits, (0, -MAX_EVIDENCE))


def _get_action_dtype(spec: TaskSpec) -> type[np.generic]:
    return np.float32 if spec.is_continuous else np.int64
