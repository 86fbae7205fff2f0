"""Collecting rollouts from every task of a run."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ugp.config.resource_plan import ResourcePlan
from ugp.config.schema import Settings
from ugp.data.compression import CompressedArray
from ugp.data.messages import Prediction, Weights
from ugp.data.rollout import FinalObservations, Rollout
from ugp.sampling.inference_channel import (
    MAX_GROUP_COUNT,
    BlockingClient,
    BlockingPredictor,
    ChannelLayout,
    InferenceClient,
    SharedMemoryClient,
)
from ugp.sampling.memory import BurnInHistory
from ugp_envs.env_batch import EnvBatch, Episode, StepResult
from ugp_envs.registry import make_env_batch
from ugp_envs.spec import TaskSpec, get_padded_spec

_Final = tuple[np.ndarray, np.ndarray]  # a final observation, and the recurrent state before it
_STEP_FIELDS = ("rewards", "terminated", "truncated", "life_lost")


class _EnvGroup(NamedTuple):
    """The envs of each task that share a request for actions."""

    rows: slice
    envs: dict[str, EnvBatch]


class _RolloutLog:
    """What accumulates during a rollout. The lists have an entry for each group."""

    def __init__(self, group_count: int, shape: tuple[int, int, int]) -> None:
        self.predictions: list[list[Prediction]] = [[] for _ in range(group_count)]
        self.steps: list[list[StepResult]] = [[] for _ in range(group_count)]  # by time, then task
        self.failed = np.zeros(shape, np.bool_)
        self.finals: dict[int, dict[tuple[int, int], _Final]] = defaultdict(dict)
        self.episodes: list[tuple[str, Episode]] = []
        self.env_errors: list[tuple[str, str]] = []

    def stack_field(self, field: str) -> np.ndarray:
        """Return a field of `StepResult` as [K, N, T]."""
        task_count, _, length = self.failed.shape
        blocks = [np.array([getattr(step, field) for step in steps]) for steps in self.steps]
        return np.concatenate(blocks, 1).reshape(length, task_count, -1).transpose(1, 2, 0).copy()

    def stack_predictions(self) -> Prediction:
        """Return one prediction whose table is [K, N, T, columns], with the oldest version."""
        tables = [np.stack([one.table for one in group], 2) for group in self.predictions]
        return Prediction(np.concatenate(tables, 1), self.predictions[0][0].version)


class RolloutCollector:
    """Holds the same number of envs of each task, so every rollout has an even task mix."""

    def __init__(
        self,
        settings: Settings,
        plan: ResourcePlan,
        seed: tuple[int, ...],
        *,
        known_specs: Mapping[str, TaskSpec],
        predictor: BlockingPredictor | str | None = None,
    ) -> None:
        """`known_specs` has the tasks that the driver inspected.

        A string for `predictor` is the address of a shared one, and None builds a local one.
        """
        self._settings, self._groups = settings, list[_EnvGroup]()
        group_count = min(MAX_GROUP_COUNT, plan.envs_per_task) if isinstance(predictor, str) else 1
        for index, rows in enumerate(np.array_split(range(plan.envs_per_task), group_count)):
            envs = {
                task: self._build_envs(
                    task, len(rows), (*seed, index) if index else seed, known_specs.get(task)
                )
                for task in settings.tasks
            }
            self._groups.append(_EnvGroup(slice(int(rows[0]), int(rows[-1]) + 1), envs))
        specs = self._get_acting_specs()
        self._spec = spec = get_padded_spec(list(specs.values()))
        shape = len(settings.tasks), plan.envs_per_task
        self._client: InferenceClient
        if isinstance(predictor, str):
            layout = ChannelLayout(spec, *shape, settings.state_size)
            self._client = SharedMemoryClient(predictor, layout)
        elif predictor is None:
            from ugp.sampling.predictor import build_predictor

            self._client = BlockingClient(build_predictor(settings, specs, seed=seed))
        else:
            self._client = BlockingClient(predictor)
        self._observations = spec.allocate_observations(*shape)
        self._blocks = [  # each task's view of `_observations`
            task_spec.unpad_observations(block, spec)
            for task_spec, block in zip(specs.values(), self._observations, strict=True)
        ]
        for group in self._groups:
            for block, batch in zip(self._blocks, group.envs.values(), strict=True):
                block[group.rows] = batch.observations
        states = np.zeros((*shape, settings.state_size), np.float32)
        self._burn_in = BurnInHistory(settings.burn_in_steps, self._observations, states)

    def get_specs(self) -> dict[str, TaskSpec]:
        return self._get_acting_specs()

    def close(self) -> None:
        for group in self._groups:
            for envs in group.envs.values():
                envs.close()

    def collect(self, weights: Weights | None) -> Rollout:
        """Step every env `rollout_length` times, after loading `weights` if they are given."""
        client, observations, burn_in = self._client, self._observations, self._burn_in
        if weights is not None:
            client.load(weights)
        task_count, env_count, _, *frame_shape = observations.shape
        length, first = self._settings.rollout_length, burn_in.frames.shape[2]
        frames = np.empty((task_count, env_count, first + length, *frame_shape), self._spec.dtype)
        frames[:, :, :first] = burn_in.frames
        first_states, burn_in_resets = burn_in.states[0], burn_in.resets
        log = _RolloutLog(len(self._groups), (task_count, env_count, length))
        for index, (rows, _) in enumerate(self._groups):
            client.submit(index, observations[:, rows], burn_in.states[-1][:, rows])
        for t in range(length):
            burn_in.states.append(states := np.empty_like(first_states))
            for index, (rows, _) in enumerate(self._groups):
                self._step_group(index, t, states, log)
                if t + 1 < length:
                    client.submit(index, observations[:, rows], states[:, rows])
            frames[:, :, first + t] = observations[:, :, -1]
        prediction = log.stack_predictions()
        rollout = Rollout(
            frames=CompressedArray.compress(frames),
            burn_in_resets=burn_in_resets,
            states=first_states,
            actions=prediction.get_actions(self._spec).copy(),
            log_probs=prediction.log_probs.copy(),
            **{field: log.stack_field(field) for field in _STEP_FIELDS},
            failed=log.failed,
            final_observations={row: _compress_finals(one) for row, one in log.finals.items()},
            env_errors=log.env_errors,
            episodes=log.episodes,
            version=prediction.version,
            visit=0,
        )
        burn_in.advance(frames, rollout.is_reset)
        return rollout

    def _get_acting_specs(self) -> dict[str, TaskSpec]:
        return {task: envs.spec for task, envs in self._groups[0].envs.items()}

    def _build_envs(
        self, task: str, count: int, seed: tuple[int, ...], spec: TaskSpec | None
    ) -> EnvBatch:
        protocol = self._settings.protocol_id
        return make_env_batch(task, protocol=protocol, count=count, seed=seed, spec=spec)

    def _step_group(self, index: int, t: int, all_states: np.ndarray, log: _RolloutLog) -> None:
        """Take step `t` in the group `index`, and write its next recurrent states."""
        spec, (rows, batches) = self._spec, self._groups[index]
        log.predictions[index].append(prediction := self._client.result(index))
        actions, states = prediction.get_actions(spec), all_states[:, rows]
        states[:] = prediction.get_states(spec)
        for k, (task, envs) in enumerate(batches.items()):
            step = envs.step(envs.spec.unpad_actions(actions[k], spec).tolist())
            log.steps[index].append(step)
            log.episodes += [(task, episode) for episode in step.episodes]
            for row, frame in step.final_frames.items():
                final = np.roll(self._observations[k, rows.start + row], -1, 0)
                envs.spec.unpad_frames(final[-1], spec)[:] = frame
                log.finals[rows.start + row][k, t] = final, states[k, row].copy()
            for row, message in step.errors.items():
                log.failed[k, rows.start + row, t] = True
                log.env_errors.append((task, message))
            if states.size:
                states[k, envs.lengths == 0] = 0
            self._blocks[k][rows] = envs.observations


def _compress_finals(by_position: Mapping[tuple[int, int], _Final]) -> FinalObservations:
    observations, states = map(np.stack, zip(*by_position.values(), strict=True))
    return FinalObservations(list(by_position), CompressedArray.compress(observations), states)
