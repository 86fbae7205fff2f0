"""L2 Init (Kumar et al., 2023): regularisation towards the initial weights."""

from collections.abc import Sequence
from typing import Annotated

import torch
from pydantic import Field

from ugp.config.schema import Settings
from ugp.continual.retention import Retention
from ugp.data.messages import Arrays
from ugp.models.agent import Agent, load_arrays, to_arrays


class L2Init(Retention):
    """Takes a proximal step on (`strength`/2)·‖θ − θ₀‖² after each step of the optimizer."""

    strength: Annotated[float, Field(ge=0)] = 0.1

    def __init__(self, agent: Agent, settings: Settings, old_tasks: Sequence[str]) -> None:
        super().__init__(agent, settings, old_tasks)
        named = self.context.parameters.items()
        self._weights = {name: p for name, p in named if p.requires_grad and p.ndim}
        initial = self.context.initial_parameters
        self._anchors = {name: initial[name].clone() for name in self._weights}

    def state(self) -> Arrays:
        return to_arrays(self._anchors)

    def load(self, state: Arrays) -> None:
        load_arrays(self._anchors, state, strict=False)

    def after_update(self) -> None:
        step = self.context.learning_rate * self.strength
        torch._foreach_lerp_(
            [*self._weights.values()], [*self._anchors.values()], step / (1 + step)
        )
