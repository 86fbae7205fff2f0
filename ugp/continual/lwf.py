"""Learning without forgetting (Li and Hoiem, 2018)."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor

from ugp.config.schema import Settings
from ugp.continual.retention import Retention
from ugp.data.messages import Arrays
from ugp.models.agent import Agent, TrunkInputs, load_arrays, to_arrays
from ugp.models.distributions import Distribution
from ugp.models.heads import StackedHeads


class LwF(Retention):
    """Adds lwf_weight·KL(π_teacher ‖ π) for the old heads, on the new tasks' observations.

    The teacher is a copy of the agent from the start of the phase, in evaluation mode.
    """

    def __init__(self, agent: Agent, settings: Settings, old_tasks: Sequence[str]) -> None:
        super().__init__(agent, settings, old_tasks)
        self._teacher = teacher = copy.deepcopy(agent).requires_grad_(False).eval()
        self._stored = teacher if agent.has_shared_head else teacher.trunk
        self._teacher_heads = teacher.stack_heads(old_tasks)

    def consolidate(self, *_: object) -> None:
        self._teacher.load_state_dict(self.agent.state_dict())
        self._teacher_heads = self._teacher.stack_heads(self.old_tasks)

    def state(self) -> Arrays:
        return to_arrays(self._stored.state_dict())

    def load(self, state: Arrays) -> None:
        load_arrays(self._stored.state_dict(), state, strict=False)  # it may have grown
        self._teacher_heads = self._teacher.stack_heads(self.old_tasks)

    def loss(self, inputs: TrunkInputs, features: Tensor) -> Tensor:
        with torch.no_grad():
            teacher_features = self._teacher.encode(inputs)
            target = self._apply_heads(teacher_features, self._teacher_heads).get_target()
        policy = self._apply_heads(features, self.get_old_heads())
        return self.settings.lwf_weight * policy.compute_cloning_loss(target)

    def _apply_heads(self, features: Tensor, heads: StackedHeads) -> Distribution:
        return self.agent.apply_heads(features.expand(len(self.old_tasks), -1, -1), heads)[0]
