"""Synaptic intelligence (Zenke et al., 2017)."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ugp.config.schema import Settings
from ugp.continual.consolidation import WeightConsolidation, normalize_importances
from ugp.continual.path_integral import PathIntegral
from ugp.models.agent import Agent


class SynapticIntelligence(WeightConsolidation):
    """Each phase adds the positive part of its path integral to the importances."""

    def __init__(self, agent: Agent, settings: Settings, old_tasks: Sequence[str]) -> None:
        super().__init__(agent, settings, old_tasks)
        self._path = PathIntegral(self.weights)
        self._gradients = [torch.zeros_like(weight) for weight in self.weights.values()]
        self.tensors |= {f"path/{name}": total for name, total in self._path.totals.items()}
        self.penalty.set_anchor(self._path.totals, decay=0)

    def consolidate(self, *_: object) -> None:
        importances = self._path.take_importances(self.penalty.anchors)
        positive = {name: importance.relu() for name, importance in importances.items()}
        self.penalty.set_anchor(normalize_importances(positive), decay=1)

    def adjust(self, gradients: Mapping[str, Tensor]) -> None:
        torch._foreach_copy_(self._gradients, [gradients[name] for name in self.weights])
        self._path.begin_step()

    def after_update(self) -> None:
        super().after_update()
        self._path.end_step(self._gradients)
