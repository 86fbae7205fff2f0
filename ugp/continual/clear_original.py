"""CLEAR as Rolnick et al. (2019) define it: replay of rollouts stored during training."""

import math
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from ugp.config.schema import Settings
from ugp.continual.clear import build_targets, compute_cloning_losses
from ugp.continual.retention import Retention
from ugp.data.messages import Arrays
from ugp.data.replay_buffer import Batch
from ugp.data.reservoir import StreamingReservoir
from ugp.data.sequences import Sequences
from ugp.models.agent import Agent, TrunkInputs
from ugp.models.distributions import MASKED_LOGIT
from ugp_envs.spec import TaskSpec

_STEP_FIELDS = ("log_probs", "rewards", "discounts", "is_reset", "final_values", "is_valid")


class OriginalClear(Retention):
    """Adds the run's own objective and `Clear`'s cloning losses, on segments of the old tasks.

    Each task has a reservoir sample of all the segments that it was trained on, with the agent's
    outputs at that time as the targets.
    """

    replay_ratio: Annotated[float, Field(gt=0, le=16)] = 1.0  # old segments per segment of a batch

    def __init__(self, agent: Agent, settings: Settings, old_tasks: Sequence[str]) -> None:
        super().__init__(agent, settings, old_tasks)
        max_bytes = int(settings.clear_megabytes * 10**6) // len(agent.specs)
        self._reservoirs = {task: StreamingReservoir(max_bytes) for task in agent.specs}
        self._dtypes = {task: self._get_segment_dtype(spec) for task, spec in agent.specs.items()}
        if not old_tasks:
            return
        self._padded_spec = agent.get_batch_spec(old_tasks)
        count = self.replay_ratio * settings.segment_count * len(settings.tasks) / len(old_tasks)
        shape = len(old_tasks), math.ceil(count)
        segments = np.zeros(shape, self._get_segment_dtype(self._padded_spec))
        self._host = {name: segments[name].copy() for name in segments.dtype.names or ()}
        self._host["targets"][:] = MASKED_LOGIT
        self._replayed = {n: torch.from_numpy(a).to(self.device) for n, a in self._host.items()}

    def state(self) -> Arrays:
        return {
            f"{task}/{name}": array
            for task, reservoir in self._reservoirs.items()
            for name, array in reservoir.get_arrays().items()
        }

    def load(self, state: Arrays) -> None:
        for task, reservoir in self._reservoirs.items():
            if f"{task}/data" in state:
                reservoir.load_arrays({key: state[f"{task}/{key}"] for key in reservoir.KEYS})

    def after_update(self) -> None:
        settings, context, fields = self.settings, self.context, None
        padded = self.agent.get_batch_spec(context.tasks)
        for k, task in enumerate(context.tasks):
            for s in range(settings.new_segment_count):
                if (priority := context.rng.random()) >= self._reservoirs[task].threshold:
                    fields = fields or self._copy_batch_to_host()
                    segment = np.zeros((), self._dtypes[task])
                    for name, view in self._get_views(fields, (k, s), task, padded).items():
                        segment[name] = view
                    self._reservoirs[task].add(priority, segment.tobytes())

    def draw(self, rng: np.random.Generator) -> None:
        for k, task in enumerate(self.old_tasks):
            for s in range(self._host["targets"].shape[1]):
                segment = np.frombuffer(self._reservoirs[task].draw(rng), self._dtypes[task])
                views = self._get_views(self._host, (k, s), task, self._padded_spec)
                for name, view in views.items():
                    view[...] = segment[name][0]
        for name, array in self._host.items() if self.old_tasks else ():
            self._replayed[name].copy_(torch.from_numpy(array), non_blocking=True)

    def loss(self, inputs: TrunkInputs, features: Tensor) -> Tensor | None:
        if not self.old_tasks:
            return None
        agent, settings, batch = self.agent, self.settings, self._get_replayed_batch()
        targets, objective = self._replayed["targets"], self.context.objective
        with agent.use_evaluation_mode():
            policy, values = agent.evaluate(batch.inputs, self.get_old_heads(), targets.shape[1:3])
        loss = compute_cloning_losses(policy, values, targets, settings)
        if objective.has_task_state:
            return loss
        return loss + objective.compute_loss(policy, values, batch).total.mean()

    def _get_segment_dtype(self, spec: TaskSpec) -> np.dtype:
        settings, length = self.settings, self.settings.rollout_length
        observation_count = settings.burn_in_steps + length + 1
        return np.dtype(
            [
                ("observations", spec.dtype, (observation_count, *spec.observation_shape)),
                ("actions", np.float32, (length, *spec.action_shape)),
                ("steps", np.float32, (len(_STEP_FIELDS), length)),
                ("targets", np.float32, (length + 1, 2 + spec.policy_size)),
                ("is_first", np.bool_, (observation_count * bool(settings.state_size),)),
                ("states", np.float32, (settings.state_size,)),
            ]
        )

    def _get_views(
        self, fields: Arrays, index: tuple[int, int], task: str, padded: TaskSpec
    ) -> Arrays:
        """Return the part of each field that holds the segment `index` of `task`."""
        spec, views = self.agent.specs[task], {name: a[index] for name, a in fields.items()}
        return views | {
            "observations": spec.unpad_observations(views["observations"], padded),
            "actions": spec.unpad_actions(views["actions"], padded),
            "targets": views["targets"][:, : 2 + spec.policy_size],
        }

    def _copy_batch_to_host(self) -> Arrays:
        context, batch = self.context, self.context.batch
        fields = {
            "observations": batch.observations,
            "actions": batch.actions,
            "steps": torch.stack([getattr(batch, name).float() for name in _STEP_FIELDS], 2),
            "targets": build_targets(context.policy, context.values),
        }
        if batch.sequences:
            names = "observations", "is_first", "states"
            fields |= dict(zip(names, batch.sequences.fields, strict=True))
        count = self.settings.new_segment_count
        return {name: tensor[:, :count].cpu().numpy() for name, tensor in fields.items()}

    def _get_replayed_batch(self) -> Batch:
        replayed, settings = self._replayed, self.settings
        steps: dict[str, Any] = dict(zip(_STEP_FIELDS, replayed["steps"].unbind(2), strict=True))
        steps |= {name: steps[name].bool() for name in ("is_reset", "is_valid")}
        observations, actions = replayed["observations"], replayed["actions"]
        fields = observations, replayed["is_first"], replayed["states"]
        return Batch(
            observations=observations[:, :, settings.burn_in_steps :],
            actions=actions if self._padded_spec.is_continuous else actions.long(),
            sequences=Sequences(*fields, settings.rollout_length + 1)
            if settings.state_size
            else None,
            **steps,
        )
