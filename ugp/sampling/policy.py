"""Selecting actions with a stored agent, and collecting the observations that it visits."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import Any

import numpy as np
import torch

from ugp.data.sequences import InputFormat, Sequences
from ugp.data.task_inference import TaskBeliefFilter, TaskModel
from ugp.data.transitions import Transitions
from ugp.models.distributions import MASKED_LOGIT
from ugp.sampling.episodes import BATCH_SIZE
from ugp.sampling.memory import SequenceWindow
from ugp.sampling.predictor import restore_predictors
from ugp.storage.checkpoint import Checkpoint
from ugp_envs.actions import select_by_weight
from ugp_envs.env_batch import EnvBatch
from ugp_envs.registry import make_env_batch
from ugp_envs.spec import TaskSpec

NEAR_BEST_MARGIN = 0.1
_EPSILON = 0.01  # that of Dopamine's training scores
_SHARPENING_EXPONENT = 3
_NOISE_SCALES = {"sample": 1.0, "sharpened": _SHARPENING_EXPONENT**-0.5}  # of a Gaussian policy
_VISITING_ENV_COUNT = 8  # few, so that each env gets far into its episodes
_TASK_MODEL_STEPS, _PRIOR_STEPS = 4000, 200


class ActionSampler:
    """Samples a stored agent's policy, in float32 so that scores do not depend on the hardware.

    Under "near-best" it samples uniformly among the actions whose probability is within 0.1 of the
    largest, as Ribeiro et al. evaluate. Under "epsilon-greedy" it takes a most probable action, or
    with probability 0.01 any valid one. A continuous action is then the policy's median.
    "sharpened" has the same ε, and otherwise samples in proportion to the cubed probabilities.
    """

    def __init__(self, checkpoint: Checkpoint, evaluation_actions: str) -> None:
        self.predictors, self._specs = restore_predictors(checkpoint), checkpoint.specs
        self._selection = evaluation_actions
        self._state_size = checkpoint.settings.state_size

    def allocate_states(self, count: int) -> np.ndarray:
        """Return the recurrent states at the start of `count` episodes."""
        return np.zeros((count, self._state_size), np.float32)

    def sample(
        self, observations: np.ndarray, states: np.ndarray, task: str, noise: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the actions of the head of `task`, and the next recurrent states.

        The actions are the inverse CDF at `noise`, which has their shape and is in [0, 1).
        """
        spec = self._specs[task]
        policy, states = self.predictors[task].compute_policy(observations, states)
        if spec.is_continuous:
            normal = torch.special.ndtri(torch.from_numpy(noise).clamp(min=1e-12)).float()
            scale = _NOISE_SCALES.get(self._selection, 0.0)
            return policy.transform_noise(normal * scale)[0].numpy(), states
        weights = policy.get_probabilities()[0].numpy()
        if self._selection == "near-best":
            best = _reduce_components(np.maximum, weights, spec)
            weights = (weights >= best - NEAR_BEST_MARGIN) & (weights > 0)
        elif self._selection != "sample":
            if self._selection == "sharpened":
                weights = weights**_SHARPENING_EXPONENT
            else:
                weights = weights == _reduce_components(np.maximum, weights, spec)
            is_valid = policy.logits[0].numpy() > MASKED_LOGIT
            weights, uniform = (
                x / _reduce_components(np.add, 1.0 * x, spec) for x in (weights, is_valid)
            )
            weights = weights + _EPSILON * (uniform - weights)
        return select_by_weight(spec, weights, noise), states


def _reduce_components(function: np.ufunc, values: np.ndarray, spec: TaskSpec) -> np.ndarray:
    """Reduce `values` [N, A] over each component's choices, and repeat the result for each."""
    sizes = spec.component_sizes
    return function.reduceat(values, np.cumsum([0, *sizes[:-1]]), 1).repeat(sizes, 1)


class AgentPolicy:
    """The `Policy` of a stored agent on `task`.

    With `infer_task`, the agent selects its head at each step, from a uniform belief at the start
    of each episode. An action of another head that `task` lacks becomes action 0. An agent that
    was trained with hidden labels always infers the task, from the belief that it has after 200
    unscored steps in it.
    """

    def __init__(self, checkpoint: Checkpoint, task: str, *, infer_task: bool = False) -> None:
        self._sampler = ActionSampler(checkpoint, checkpoint.settings.evaluation_actions)
        self._task, self._states = task, self._sampler.allocate_states(BATCH_SIZE)
        infer_task |= (is_hidden := checkpoint.settings.task_labels == "hidden")
        is_candidate = checkpoint.specs[task].is_interchangeable
        self._filter = (
            build_belief_filter(checkpoint, is_candidate, BATCH_SIZE) if infer_task else None
        )
        self._inferred_steps = np.zeros(BATCH_SIZE, np.int64)
        self._keeps_beliefs = False
        if self._filter and is_hidden:
            self._adapt_prior(self._filter, checkpoint)

    def select_actions(self, envs: EnvBatch, noise: np.ndarray) -> list[Any]:
        starting = envs.indices[envs.lengths == 0]
        self._states[starting] = 0
        if self._filter is None:
            return self._sample_rows(envs, np.s_[:], self._task, noise).tolist()
        indices = envs.indices.tolist()
        if not self._keeps_beliefs:
            self._filter.reset(starting.tolist())
        self._filter.end_episodes(starting.tolist())
        self._inferred_steps[starting] = 0
        tasks = np.array(self._filter.update(envs.observations[:, -1], envs.rewards, indices))
        self._inferred_steps[envs.indices] += tasks == self._task
        actions = np.zeros(noise.shape, np.float32 if envs.spec.is_continuous else np.int64)
        for task in set(tasks.tolist()):
            actions[tasks == task] = self._sample_rows(envs, tasks == task, task, noise)
        if not envs.spec.action_shape:
            actions[actions >= envs.spec.action_count] = 0
        self._filter.record_actions(actions, indices)
        return actions.tolist()

    def get_inferred_steps(self, env: int) -> int | None:
        return int(self._inferred_steps[env]) if self._filter else None

    def _adapt_prior(self, belief_filter: TaskBeliefFilter, checkpoint: Checkpoint) -> None:
        protocol, spec = checkpoint.settings.protocol_id, checkpoint.specs[self._task]
        envs = make_env_batch(self._task, protocol=protocol, count=1, seed=(0,), spec=spec)
        noises = np.random.default_rng(0).random((_PRIOR_STEPS, 1, *spec.action_shape))
        self._keeps_beliefs = True
        with closing(envs):
            for noise in noises:
                envs.step(self.select_actions(envs, noise))
        self._keeps_beliefs = False
        belief_filter.set_prior(0)

    def _sample_rows(self, envs: EnvBatch, rows: Any, task: str, noise: np.ndarray) -> np.ndarray:
        indices = envs.indices[rows]
        actions, self._states[indices] = self._sampler.sample(
            envs.observations[rows], self._states[indices], task, noise[rows]
        )
        return actions


def visit_observations(
    checkpoint: Checkpoint, task: str, *, steps: int, seed: tuple[int, ...]
) -> Iterator[np.ndarray | Sequences]:
    """Yield the observations of about `steps` on-policy steps. The next step overwrites them.

    For an agent with a core, each is the sequence that ends in that observation.
    """
    settings, window = checkpoint.settings, None
    layout = InputFormat(checkpoint.specs[task], settings.state_size, settings.recall_length)
    for envs, states, _ in _step_envs(checkpoint, task, steps, seed):
        inputs: Any = envs.observations
        if settings.state_size:
            window = window or SequenceWindow(layout, len(states))
            inputs = window.add_step(inputs, envs.lengths == 0, states)
        yield from (inputs[row] for row in range(len(inputs)))


def build_belief_filter(
    checkpoint: Checkpoint, is_candidate: Callable[[TaskSpec], bool], env_count: int
) -> TaskBeliefFilter:
    """A task without a stored model is run briefly to fit one."""
    stored, models = checkpoint.copy_task_models(), {}
    for task in (task for task, spec in checkpoint.specs.items() if is_candidate(spec)):
        models[task] = stored.get(task) or _fit_task_model(checkpoint, task)
    return TaskBeliefFilter(models, env_count)


def _fit_task_model(checkpoint: Checkpoint, task: str) -> TaskModel:
    model, previous = TaskModel.create_empty(checkpoint.specs[task]), None
    for envs, _, actions in _step_envs(checkpoint, task, _TASK_MODEL_STEPS, (0,)):
        frames, is_first = envs.observations[:, -1].copy(), envs.lengths == 0
        if previous:
            model.observe(Transitions(*previous, envs.rewards, frames, is_first))
        previous = envs.observations[:, -2:][:, 0].copy(), frames, actions
    return model


def _step_envs(
    checkpoint: Checkpoint, task: str, steps: int, seed: Sequence[int]
) -> Iterator[tuple[EnvBatch, np.ndarray, np.ndarray]]:
    """Yield the envs before each step, with the recurrent states and the actions they lead to."""
    sampler, rng = ActionSampler(checkpoint, "sample"), np.random.default_rng(seed)

    def build_envs(count: int) -> EnvBatch:
        protocol, spec = checkpoint.settings.protocol_id, checkpoint.specs[task]
        return make_env_batch(task, protocol=protocol, count=count, seed=seed, spec=spec)

    try:
        envs = build_envs(_VISITING_ENV_COUNT)
    except Exception:  # some emulators allow one instance per process
        envs = build_envs(1)
    with closing(envs):
        states = sampler.allocate_states(len(envs.indices))
        for _ in range(math.ceil(steps / len(envs.indices))):
            noise = rng.random((len(states), *envs.spec.action_shape))
            actions, next_states = sampler.sample(envs.observations, states, task, noise)
            yield envs, states, actions
            envs.step(actions.tolist())
            states = next_states * (envs.lengths > 0)[:, None]
