"""Replay of old tasks with CLEAR's cloning losses (Rolnick et al., 2019)."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from ugp.config.schema import Settings
from ugp.continual.retention import Retention
from ugp.data.messages import Arrays
from ugp.data.reservoir import OVERHEAD_BYTES, CompressedReservoir, Quota
from ugp.data.sequences import map_inputs
from ugp.models.agent import Agent, TrunkInputs
from ugp.models.distributions import MASKED_LOGIT, Distribution


class Clear(Retention):
    """Adds policy_cloning·KL(π_stored ‖ π) + value_cloning·(V − V_stored)² on stored observations.

    An observation's targets are its value, then the policy's `get_target()`, as they were at the
    end of the last phase that trained on its task.
    """

    def __init__(self, agent: Agent, settings: Settings, old_tasks: Sequence[str]) -> None:
        super().__init__(agent, settings, old_tasks)
        self._bytes_per_task = int(settings.clear_megabytes * 10**6) // len(old_tasks)
        self._stored: dict[str, tuple[CompressedReservoir, np.ndarray]] = {}
        heads = self.get_old_heads()
        row_count = math.ceil(settings.clear_states / len(old_tasks))
        task_count = len(old_tasks)
        if agent.is_stacked:  # an update samples tasks, so its batch does not grow with their count
            task_count = math.ceil(settings.clear_states / row_count)
        shape = task_count, row_count, 2 + heads.action_mask.shape[-1]
        self._host_task_indices = np.arange(task_count)
        self._host_targets = np.empty(shape, np.float32)
        self._host_inputs = agent.get_recall_format(old_tasks).allocate(task_count, row_count)
        self._formats = [agent.get_recall_format([task]) for task in old_tasks]
        self._padded_spec = heads.padded_spec
        self._transfers: list[tuple[Tensor, Tensor]] = []
        self._task_indices = self._mirror_on_device(self._host_task_indices)
        self._observations = map_inputs(self._mirror_on_device, self._host_inputs)
        self._targets = self._mirror_on_device(self._host_targets)

    def wanted(self) -> dict[str, Quota]:
        max_bytes = self._bytes_per_task
        return {
            task: Quota(max(1, max_bytes // self._compute_overhead(task)), max_bytes)
            for task in self.unconsolidated_tasks
        }

    def consolidate(
        self, recalled: Mapping[str, CompressedReservoir], rng: np.random.Generator
    ) -> None:
        for task, reservoir in recalled.items():
            targets = build_targets(*self.evaluate_store(task, reservoir))
            self._store(task, reservoir, targets[0].cpu().numpy())

    def state(self) -> Arrays:
        state: Arrays = {}
        for task, (reservoir, targets) in self._stored.items():
            arrays = reservoir.data, reservoir.offsets, targets
            state.update(zip(_get_state_keys(task), arrays, strict=True))
        return state

    def load(self, state: Arrays) -> None:
        for task in self.old_tasks:
            data, offsets, targets = _get_state_keys(task)
            if data in state:
                self._store(task, CompressedReservoir(state[data], state[offsets]), state[targets])

    def draw(self, rng: np.random.Generator) -> None:
        task_count, row_count, _ = self._host_targets.shape
        if task_count < len(self.old_tasks):
            self._host_task_indices[:] = rng.choice(len(self.old_tasks), task_count, replace=False)
        self._host_targets.fill(MASKED_LOGIT)
        for k, task_index in enumerate(self._host_task_indices.tolist()):
            reservoir, targets = self._stored[self.old_tasks[task_index]]
            indices = rng.integers(len(reservoir), size=row_count)
            layout = self._formats[task_index]
            # The padding may keep another task's values, which meet zero weights.
            rows = layout.unpad(self._host_inputs[k], self._padded_spec)
            reservoir.decompress(indices, layout, rows)
            self._host_targets[k, :, : targets.shape[1]] = targets[indices]
        for host, device in self._transfers:
            device.copy_(host, non_blocking=True)

    def loss(self, inputs: TrunkInputs, features: Tensor) -> Tensor:
        agent, settings, heads = self.agent, self.settings, self.get_old_heads()
        if len(self._task_indices) < len(self.old_tasks):
            heads = heads.select(self._task_indices)
        # In training mode, BatchNorm would use and record the statistics of this small batch.
        with agent.use_evaluation_mode():
            policy, values = agent.evaluate(self._observations, heads)
        return compute_cloning_losses(policy, values, self._targets, settings)

    def _mirror_on_device(self, array: np.ndarray) -> Tensor:
        """Return a tensor that `draw` keeps equal to `array`. On a CPU they share memory."""
        self._transfers.append((host := torch.from_numpy(array), host.to(self.device)))
        return self._transfers[-1][1]

    def _compute_overhead(self, task: str) -> int:
        """Return a bound on the bytes of one observation's int64 offsets and float32 targets."""
        return max(OVERHEAD_BYTES, 2 * 8 + 4 * (2 + self.agent.specs[task].policy_size))

    def _store(self, task: str, reservoir: CompressedReservoir, targets: np.ndarray) -> None:
        reservoir = reservoir.take_prefix(self._bytes_per_task, self._compute_overhead(task))
        self._stored[task] = reservoir, targets[: len(reservoir)].copy()


def build_targets(policy: Distribution, values: Tensor) -> Tensor:
    """Return [..., 2 + outputs]: the value, then the policy's `get_target()`."""
    return torch.cat([values[..., None], policy.get_target()], -1)


def compute_cloning_losses(
    policy: Distribution, values: Tensor, targets: Tensor, settings: Settings
) -> Tensor:
    """Return the weighted sum of the policy's and the value's losses against stored `targets`."""
    policy_loss = policy.compute_cloning_loss(targets[..., 1:])
    value_loss = (values - targets[..., 0]).square().mean()
    return settings.policy_cloning * policy_loss + settings.value_cloning * value_loss


def _get_state_keys(task: str) -> tuple[str, str, str]:
    """Return the checkpoint keys of a task's reservoir data, its offsets, and its targets."""
    return f"{task}/data", f"{task}/bounds", f"{task}/notes"
