"""The predictor: batched inference from observations to actions."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ugp.config.schema import Settings
from ugp.data.messages import Prediction, Weights
from ugp.learning.cuda_graph import CudaGraphRunner
from ugp.models.agent import Agent
from ugp.objectives.registry import build_agent, restore_agent
from ugp.storage.checkpoint import Checkpoint
from ugp_envs.spec import TaskSpec

# Each batch size needs its own CUDA graph, so the number of sizes is bounded.
MAX_REQUESTS_PER_BATCH = 8


class _Graph(NamedTuple):
    """The CUDA graph for one batch size, with its pinned inputs and output."""

    observations: Tensor
    states: Tensor
    table: Tensor
    run: CudaGraphRunner


class Predictor:
    """Selects actions for observations [K, N, ...], where K indexes `tasks`."""

    def __init__(self, agent: Agent, tasks: Sequence[str]) -> None:
        self._agent = agent.requires_grad_(False)
        self._tasks = tasks
        self._device = next(agent.parameters()).device
        self._graphs: dict[int, _Graph] = {}  # by N
        self._heads = agent.stack_heads(tasks)
        self._state, self._version = agent.state_dict(), -1

    def load(self, weights: Weights) -> None:
        if weights.version != self._version:
            tensors = {name: torch.tensor(array) for name, array in weights.arrays.items()}
            tensors |= {name: tensors[name].view(torch.bfloat16) for name in weights.bfloat16_names}
            self.load_tensors(tensors, weights.version)

    def load_tensors(self, tensors: Mapping[str, Tensor], version: int) -> None:
        """Copy the agent's `state_dict` in place, so that the captured CUDA graphs read it."""
        for name, tensor in self._state.items():
            tensor.copy_(tensors[name])
        heads = self._agent.stack_heads(self._tasks)
        for tensor, new_tensor in zip(self._heads.tensors, heads.tensors, strict=True):
            tensor.copy_(new_tensor)
        self._version = version

    def synchronize(self) -> None:
        """Wait for the current CUDA stream, without the busy loop that would occupy a core."""
        if self._device.type == "cuda":
            torch.cuda.current_stream().record_event(torch.cuda.Event(blocking=True)).synchronize()

    def predict(self, observations: np.ndarray, states: np.ndarray) -> Prediction:
        """Return the actions for `observations` [K, N, ...] and recurrent `states` [K, N, size]."""
        if self._device.type != "cpu":
            return self.predict_batch([observations], states)
        with torch.inference_mode():
            table = self._select_actions(torch.from_numpy(observations), torch.from_numpy(states))
        return Prediction(table.numpy(), self._version)

    def predict_batch(self, requests: Sequence[np.ndarray], states: np.ndarray) -> Prediction:
        """Like `predict`, for the observations of `requests` concatenated along N."""
        if self._device.type == "cpu":
            return self.predict(np.concatenate(requests, axis=1), states)
        graph = self._get_graph(states.shape[1])
        np.concatenate(requests, axis=1, out=graph.observations.numpy())
        graph.states.numpy()[:] = states
        graph.run()
        self.synchronize()
        return Prediction(graph.table.numpy().copy(), self._version)

    def compute_policy(
        self, observations: np.ndarray, states: np.ndarray
    ) -> tuple[Any, np.ndarray]:
        """Return the policy [1, N] of this predictor's only task, and the next states [N, size]."""
        inputs = (torch.from_numpy(array)[None] for array in (observations, states))
        with torch.no_grad():
            policy, next_states = self._agent.run_step(next(inputs), next(inputs), self._heads)
        return policy, next_states[0].numpy()

    def _get_graph(self, count: int) -> _Graph:
        if count not in self._graphs:
            spec, shape = self._heads.padded_spec, (len(self._tasks), count)
            observations = torch.from_numpy(spec.allocate_observations(*shape)).pin_memory()
            states = torch.empty(*shape, self._agent.state_size, pin_memory=True)
            column_count = 1 + math.prod(spec.action_shape) + self._agent.state_size
            table = torch.empty(*shape, column_count, pin_memory=True)

            def run_inference() -> None:
                inputs = [one.to(self._device, non_blocking=True) for one in (observations, states)]
                table.copy_(self._select_actions(*inputs), non_blocking=True)

            runner = CudaGraphRunner(run_inference, self._device)
            self._graphs[count] = _Graph(observations, states, table, runner)
        return self._graphs[count]

    def _select_actions(self, observations: Tensor, states: Tensor) -> Tensor:
        policy, states = self._agent.run_step(observations, states, self._heads)
        log_probs = policy.log_prob(actions := policy.sample())[..., None]
        return torch.cat([log_probs, actions.reshape(*log_probs.shape[:2], -1), states], -1)


def build_predictor(
    settings: Settings, specs: Mapping[str, TaskSpec], *, seed: Sequence[int], device: str = "cpu"
) -> Predictor:
    """Seed this process's torch and limit it to one thread. The predictor still needs `load`."""
    torch.set_num_threads(1)
    agent = build_agent(settings, specs, device)
    agent.freeze()
    torch.manual_seed(derive_torch_seed(seed))
    return Predictor(agent, settings.tasks)


def restore_predictors(checkpoint: Checkpoint) -> dict[str, Predictor]:
    """Return a float32 CPU predictor for each task of `checkpoint`. They share one agent."""
    agent = restore_agent(checkpoint.for_inference(precision="float32"))
    return {task: Predictor(agent, [task]) for task in checkpoint.specs}


def derive_torch_seed(seed: Sequence[int]) -> int:
    return int(np.random.SeedSequence(seed).generate_state(1)[0])
