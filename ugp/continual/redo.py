"""ReDo (Sokar et al., 2023): recycling dormant units."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import Field
from torch import Tensor

from ugp.config.schema import Settings
from ugp.continual.retention import Retention
from ugp.models.agent import Agent
from ugp.models.hidden_layers import find_dormant_units

_MEASURED_BATCHES = 4  # one batch has few independent segments


class ReDo(Retention):
    """Every `interval` updates, resets the units with at most `threshold` of the mean activity."""

    interval: Annotated[int, Field(ge=1)] = 250
    threshold: Annotated[float, Field(ge=0, lt=1)] = 0.025

    def __init__(self, agent: Agent, settings: Settings, old_tasks: Sequence[str]) -> None:
        super().__init__(agent, settings, old_tasks)
        self._activity: dict[str, Tensor] = {}
        self._reset_count = 0

    def after_update(self) -> None:
        context = self.context
        if (remaining := -context.counters.updates % self.interval) >= _MEASURED_BATCHES:
            return
        for name, activity in context.measure_activity()[0].items():
            self._activity[name] = activity + self._activity.get(name, 0)
        if remaining:
            return
        for layer in (layer for layer in context.hidden_layers if layer.outgoing):
            is_dormant = find_dormant_units(self._activity[layer.name], self.threshold)
            context.reset_units(layer, is_dormant)
            self._reset_count += int(is_dormant.sum())
        self._activity.clear()

    def scalars(self) -> dict[str, float]:
        return {"plasticity/reset_units": self._reset_count}
