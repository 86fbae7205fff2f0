"""The base of the methods that pull the shared weights towards their earlier values."""

from collections.abc import Mapping, Sequence
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from ugp.config.schema import Settings
from ugp.continual.penalty import QuadraticPenalty
from ugp.continual.retention import Retention
from ugp.data.messages import Arrays
from ugp.models.agent import Agent, load_arrays, to_arrays


class WeightConsolidation(Retention):
    """Takes a proximal step on (`strength`/2)·Σ Ω·(θ − θ*)² after each step of the optimizer.

    The penalty is decoupled from the loss, as in AdamW, and each task's importances Ω have a mean
    of 1. So `strength` depends on the scale of neither the objective nor the importances.
    """

    strength: Annotated[float, Field(ge=0)] = 30.0

    def __init__(self, agent: Agent, settings: Settings, old_tasks: Sequence[str]) -> None:
        super().__init__(agent, settings, old_tasks)
        self.weights = {name: p for name, p in self.get_protected().items() if p.requires_grad}
        self.penalty = penalty = QuadraticPenalty(self.weights, self.strength)
        self.tensors = {
            f"{kind}/{name.removeprefix('trunk.')}": tensor
            for kind, group in (("fisher", penalty.importances), ("anchor", penalty.anchors))
            for name, tensor in group.items()
        }

    def get_protected(self) -> dict[str, Tensor]:
        return self.agent.get_shared_parameters()

    def state(self) -> Arrays:
        return to_arrays(self.tensors)

    def load(self, state: Arrays) -> None:
        load_arrays(self.tensors, state, strict=False)  # the trunk may have grown

    def after_update(self) -> None:
        self.penalty.apply_proximal_step(self.context.learning_rate)

    @torch.no_grad()
    def scalars(self) -> dict[str, float]:
        return {"retention/loss": self.penalty.compute_loss().item()}


def normalize_importances(importances: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Scale `importances` to a mean of 1 over the tensors that are not all zero."""
    used = [value.double().flatten() for value in importances.values() if value.any()]
    mean = torch.cat(used).mean() if used else 1
    return {name: (value.double() / mean).float() for name, value in importances.items()}
