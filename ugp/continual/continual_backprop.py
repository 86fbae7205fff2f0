"""Continual backpropagation (Dohare et al., 2024)."""

from collections.abc import Sequence
from typing import Annotated

import numpy as np
import torch
from pydantic import Field

from ugp.config.schema import Settings
from ugp.continual.retention import Retention
from ugp.data.messages import Arrays
from ugp.models.agent import Agent
from ugp.models.hidden_layers import HiddenLayer


class ContinualBackprop(Retention):
    """Resets the mature units of least utility: the running mean of |h|·Σ|outgoing weights|.

    The utilities are updated every `interval` updates. All other options count single updates.
    """

    replacement_rate: Annotated[float, Field(ge=0, le=1)] = 1e-4  # of the mature units
    maturity: Annotated[int, Field(ge=0)] = 200
    decay: Annotated[float, Field(ge=0, lt=1)] = 0.99
    interval: Annotated[int, Field(ge=1)] = 16

    def __init__(self, agent: Agent, settings: Settings, old_tasks: Sequence[str]) -> None:
        super().__init__(agent, settings, old_tasks)
        self._state: Arrays = {}
        self._reset_count = 0

    def state(self) -> Arrays:
        return {key: array.copy() for key, array in self._state.items()}

    def load(self, state: Arrays) -> None:
        self._state = {key: array.copy() for key, array in state.items()}

    def after_update(self) -> None:
        if self.context.counters.updates % self.interval == 0:
            activity, _ = self.context.measure_activity()
            for layer in (layer for layer in self.context.hidden_layers if layer.outgoing):
                contributions = activity[layer.name] * self._sum_outgoing_weights(layer)
                self._replace_units(layer, contributions.cpu().numpy())

    def scalars(self) -> dict[str, float]:
        return {"plasticity/reset_units": self._reset_count}

    def _sum_outgoing_weights(self, layer: HiddenLayer) -> torch.Tensor:
        sums = torch.zeros(layer.unit_count + 1, device=self.device)
        for name, units in layer.outgoing:
            columns = self.context.parameters[name].abs().transpose(0, 1).flatten(1).sum(1)
            sums.index_add_(0, units + 1, columns)
        return sums[1:]

    def _replace_units(self, layer: HiddenLayer, contributions: np.ndarray) -> None:
        sizes = {"utility": layer.unit_count, "age": layer.unit_count, "due": 1}
        utility, age, due = (
            self._state.setdefault(f"{layer.name}/{key}", np.zeros(n)) for key, n in sizes.items()
        )
        age += self.interval
        utility += (1 - self.decay**self.interval) * (contributions - utility)
        mature = np.flatnonzero(age > self.maturity)
        due += self.replacement_rate * self.interval * len(mature)
        unbiased = utility[mature] / (1 - self.decay ** age[mature])
        if len(replaced := mature[unbiased.argsort()[: int(due[0])]]):
            due %= 1
            utility[replaced] = age[replaced] = 0
            self.context.reset_units(layer, torch.from_numpy(age == 0).to(self.device))
            self._reset_count += len(replaced)
