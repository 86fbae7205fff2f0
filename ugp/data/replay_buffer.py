"""Storage for recent experience on the learner's device. Each frame is stored once."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ugp.config.schema import Settings
from ugp.data.novelty import VisitCounts
from ugp.data.rollout import FinalObservations, Rollout
from ugp.data.sequences import Sequences, map_inputs
from ugp_envs.spec import TaskSpec, get_padded_spec


@dataclass(frozen=True, kw_only=True)
class Batch:
    """S segments of T steps for each of K tasks. Tensors are [K, S, T] unless noted."""

    observations: Tensor  # [K, S, T + 1, history, ...]
    actions: Tensor  # [K, S, T, *action_shape]
    log_probs: Tensor  # under the behaviour policy
    rewards: Tensor  # divided by the task's reward scale, with outliers compressed, plus any bonus
    discounts: Tensor  # γ, or 0 where the return ends
    is_reset: Tensor  # whether the next entry of `observations` starts a new episode
    final_values: Tensor  # V(final observation) at truncated steps, and arbitrary elsewhere
    is_valid: Tensor  # false where the env failed, so that the step is not a transition
    sequences: Sequences | None = None  # for an agent with a core: the same, after the burn-in

    @property
    def inputs(self) -> Tensor | Sequences:
        """The observations as the agent reads them: [K, S·(T + 1), ...], or S sequences."""
        return self.sequences or self.observations.flatten(1, 2)


class ReplayBuffer:
    """`capacity` slots that never move. A slot holds one segment of each task.

    A segment is one env's part of a rollout. A sampler chooses the slots to write and to read.
    """

    def __init__(
        self, settings: Settings, specs: Sequence[TaskSpec], capacity: int, device: str
    ) -> None:
        self._specs, spec = specs, get_padded_spec(specs)
        self._settings, self._spec = settings, spec
        self._burn_in = settings.burn_in_steps
        task_count, length = len(settings.tasks), settings.rollout_length
        observation = torch.from_numpy(spec.allocate_observations()).to(device)
        self._history, *frame_shape = observation.shape
        shape, frame_count = (task_count, capacity), self._history + self._burn_in + length
        self._frames = observation.new_empty(*shape, frame_count, *frame_shape)
        self._steps = torch.empty(*shape, 6 + math.prod(spec.action_shape), length, device=device)
        # The recurrent state, then the resets of the burn-in.
        self._contexts = torch.empty(*shape, settings.state_size + self._burn_in, device=device)
        self.visits = (
            VisitCounts(settings.tasks, spec.frame_size, device)
            if settings.novelty_weight
            else None
        )
        self._final_observations: dict[int, FinalObservations | None] = {}  # by slot
        # The inputs of `gather_batch`. They are written in place, so a CUDA graph can read them.
        segment_count = settings.segment_count
        self._selected_slots = torch.zeros(segment_count, dtype=torch.long, device=device)
        self._reward_scales = torch.ones(task_count, 1, 1, device=device)
        self._reward_bounds = torch.ones(task_count, 1, 1, device=device)
        self._final_values = torch.zeros(task_count, segment_count, length, device=device)

    def write(
        self, slots: Sequence[int], rollout: Rollout, frames: Tensor, host_frames: np.ndarray
    ) -> None:
        """Store env n of `rollout` in `slots[n]`. Both copies of its frames are decompressed."""
        buckets = np.zeros_like(rollout.rewards)
        if self.visits:
            buckets = self.visits.add_frames(host_frames[:, :, -self._settings.rollout_length :])
        ends_return = rollout.terminated | (rollout.life_lost & self._settings.life_ends_return)
        fields: list[np.ndarray] = [rollout.log_probs, rollout.rewards]
        fields.append(self._settings.discount * ~ends_return)
        fields += [~rollout.failed, rollout.is_reset, buckets]
        fields += list(np.moveaxis(rollout.actions.reshape(*rollout.rewards.shape, -1), -1, 0))
        steps = torch.from_numpy(np.stack(fields, axis=2, dtype=np.float32, casting="unsafe"))
        pairs = [(self._frames, frames), (self._steps, steps)]
        if self._settings.state_size:
            contexts = np.concatenate([rollout.states, rollout.burn_in_resets], -1)
            pairs.append((self._contexts, torch.from_numpy(contexts)))
        for env_index, slot in enumerate(slots):
            self._final_observations[slot] = rollout.final_observations.get(env_index)
        # Copying each run of consecutive slots is ten times as fast as one indexed copy.
        run_starts = (np.flatnonzero(np.diff(slots) != 1) + 1).tolist()
        for start, stop in pairwise([0, *run_starts, len(slots)]):
            for storage, values in pairs:
                storage[:, slots[start] : slots[stop - 1] + 1] = values[:, start:stop]

    def select_batch(
        self,
        slots: Sequence[int],
        reward_scales: Sequence[float],
        reward_bounds: Sequence[float],
        compute_values: Callable[[Tensor | Sequences, str], Tensor],
    ) -> None:
        """Set the slots that `gather_batch` reads, and each task's reward divisor and bound.

        `compute_values(observations, task)` evaluates the final observations of truncated steps.
        Their number varies, so this is done here and not in the graphed update. A batch without
        truncations costs nothing extra.
        """
        self._selected_slots.copy_(torch.tensor(slots), non_blocking=True)
        self._reward_scales.copy_(torch.tensor(reward_scales)[:, None, None], non_blocking=True)
        self._reward_bounds.copy_(torch.tensor(reward_bounds)[:, None, None], non_blocking=True)
        finals = [
            (s, final) for s, slot in enumerate(slots) if (final := self._final_observations[slot])
        ]
        if not finals:
            return
        positions = np.array([(k, s, t) for s, final in finals for k, t in final.positions])
        inputs = np.concatenate([final.observations.decompress() for _, final in finals])
        device, padded = self._final_values.device, self._spec
        states = np.concatenate([final.states for _, final in finals])
        for k in np.unique(positions[:, 0]).tolist():
            rows, spec = positions[:, 0] == k, self._specs[k]
            own: Any = spec.unpad_observations(inputs[rows], padded).astype(spec.dtype)[None]
            if states.size:
                own = Sequences(
                    own[:, :, None], np.zeros((*own.shape[:2], 1), bool), states[None, rows]
                )
            own = map_inputs(lambda array: torch.from_numpy(array).to(device), own)
            index = torch.from_numpy(positions[rows]).to(device).unbind(1)
            self._final_values[index] = compute_values(own, self._settings.tasks[k])

    def gather_batch(self) -> Batch:
        """Return the selected batch, with static shapes and no host synchronisation."""
        slots, spec, state_size = self._selected_slots, self._spec, self._settings.state_size
        steps = self._steps[:, slots]
        log_probs, rewards, discounts, is_valid, is_reset, buckets = steps[:, :, :6].unbind(2)
        actions = steps[:, :, 6:].mT if spec.action_shape else steps[:, :, 6]
        resets, sequences = is_reset, None
        if state_size:
            contexts = self._contexts[:, slots]
            resets = torch.cat([contexts[..., state_size:], is_reset], -1)
        task_count, capacity, frames_per_segment = self._frames.shape[:3]
        segments = torch.arange(task_count, device=slots.device)[:, None] * capacity + slots
        offsets = compute_frame_offsets(resets, self._history)
        indices = segments[..., None, None] * frames_per_segment + offsets
        frames = self._frames.flatten(0, 2).index_select(0, indices.flatten())
        observations = frames.unflatten(0, indices.shape)
        if state_size:
            is_first = torch.nn.functional.pad(resets, (1, 0)).bool()
            output_count = is_reset.shape[-1] + 1
            sequences = Sequences(observations, is_first, contexts[..., :state_size], output_count)
        rewards = _compress_outliers(rewards / self._reward_scales, self._reward_bounds)
        if self.visits:
            rewards = rewards + self._settings.novelty_weight * self.visits.compute_bonuses(buckets)
        return Batch(
            observations=observations[:, :, self._burn_in :],
            sequences=sequences,
            actions=actions if spec.is_continuous else actions.long(),
            log_probs=log_probs,
            rewards=rewards,
            discounts=discounts,
            is_reset=is_reset.bool(),
            final_values=self._final_values,
            is_valid=is_valid.bool(),
        )


def _compress_outliers(rewards: Tensor, bounds: Tensor) -> Tensor:
    """Map r to sign(r)·b·(1 + ln(|r| / b) / 10) where |r| > b: a clip that preserves order."""
    ratios = (rewards.abs() / bounds).clamp(1, torch.finfo(rewards.dtype).max)
    return rewards.clamp(-bounds, bounds) * (1 + ratios.log() / 10)


def compute_frame_offsets(is_reset: Tensor, history: int) -> Tensor:
    """Map [..., T] to [..., T + 1, history]: each observation's frames within its segment.

    The first frame of an episode stands in for the frames before it.
    """
    time = torch.arange(is_reset.shape[-1] + 1, device=is_reset.device)
    is_first = torch.nn.functional.pad(is_reset.long(), (1, 0))
    first_frame = (is_first * (time + history - 1)).cummax(-1).values
    window = time[:, None] + torch.arange(history, device=is_reset.device)
    return torch.maximum(window, first_frame[..., None])
