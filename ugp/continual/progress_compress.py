"""Progress & Compress (Schwarz et al., 2018)."""

import copy
from collections.abc import Sequence
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from ugp.config.schema import Settings
from ugp.continual.ewc import OnlineEWC
from ugp.models.agent import Agent

_VALUE_WEIGHT = 0.5


class ProgressCompress(OnlineEWC):
    """The agent is the active column, which learns without a penalty.

    In the last `compress_fraction` of a phase it is also distilled into the knowledge base, a copy
    that online EWC protects. The knowledge base replaces it when the phase ends. So the next active
    column starts from the knowledge base's weights, where the paper has lateral connections.
    """

    compress_fraction: Annotated[float, Field(gt=0, le=1)] = 0.5

    def __init__(self, agent: Agent, settings: Settings, old_tasks: Sequence[str]) -> None:
        self._base = copy.deepcopy(agent)
        super().__init__(agent, settings, old_tasks)
        self._parameters = {n: p for n, p in self._base.named_parameters() if p.requires_grad}
        self._optimizer = self.context.build_optimizer(self._parameters)
        self._is_compressing = torch.tensor(False)
        self.tensors |= {f"base/{name}": p for name, p in self._base.state_dict().items()}
        self.tensors |= {f"optimiser/{name}": p for name, p in self._optimizer.state.items()}
        self.tensors["is_compressing"] = self._is_compressing

    def get_protected(self) -> dict[str, Tensor]:
        return self._base.get_shared_parameters()

    def consolidate(self, *arguments: object) -> None:
        self._base.load_state_dict(self.agent.state_dict())
        self._is_compressing.fill_(False)
        super().consolidate(*arguments)  # type: ignore[arg-type]

    def after_update(self) -> None:
        if self.context.progress < 1 - self.compress_fraction:
            return
        for task in self.context.tasks:
            heads, base_heads = self.agent.get_heads(task), self._base.get_heads(task)
            if not (self._is_compressing or self.agent.has_shared_head):
                base_heads.load_state_dict(heads.state_dict())
            base_heads.load_state_dict(dict(heads.named_buffers()), strict=False)
        self._is_compressing.fill_(True)
        self._distill_batch()
        super().after_update()

    def on_phase_end(self) -> None:
        self.agent.load_state_dict(self._base.state_dict())
        self._is_compressing.fill_(False)

    @torch.enable_grad()
    def _distill_batch(self) -> None:
        context, base = self.context, self._base
        heads = base.stack_heads(context.tasks)
        policy, values = base.evaluate(context.batch.inputs, heads, context.values.shape[1:])
        loss = policy.compute_cloning_loss(context.policy.get_target())
        loss = loss + _VALUE_WEIGHT * (values - context.values).square().mean()
        gradients = torch.autograd.grad(loss, self._optimizer.parameters, materialize_grads=True)
        learning_rate = torch.tensor(context.learning_rate, device=self.device)
        self._optimizer.step(gradients, learning_rate, max_norm=self.settings.max_gradient_norm)
