"""PackNet (Mallya and Lazebnik, 2018): each phase gets its own subset of the trunk's weights."""

from collections.abc import Mapping, Sequence
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from ugp.config.schema import Settings
from ugp.continual.retention import Retention
from ugp.data.messages import Arrays
from ugp.errors import BadInputError
from ugp.models.agent import Agent, load_arrays, to_arrays


class PackNet(Retention):
    """Trains the free weights, prunes the smallest in each layer, and retrains the others.

    The next phase freezes those, and masks the later ones out of this phase's tasks. Biases and
    normalisation layers are frozen after the phase that first trains them.
    """

    keep_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.3  # of a layer's free weights
    retrain_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.4  # of the budget

    def __init__(self, agent: Agent, settings: Settings, old_tasks: Sequence[str]) -> None:
        super().__init__(agent, settings, old_tasks)
        self._weights = {n: p for n, p in agent.trunk.named_parameters() if p.requires_grad}
        self._is_frozen = {
            n: torch.zeros_like(p, dtype=torch.bool) for n, p in self._weights.items()
        }
        self._is_trainable = {name: ~mask for name, mask in self._is_frozen.items()}
        self._has_pruned = torch.tensor(False)
        self._fixed_values = {name: p.detach().clone() for name, p in self._weights.items()}
        buffers = agent.trunk.buffers() if settings.source else ()
        self._fixed_buffers = [(buffer, buffer.clone()) for buffer in buffers]
        self._tensors = {f"frozen/{name}": mask for name, mask in self._is_frozen.items()}
        self._tensors |= {f"trainable/{name}": mask for name, mask in self._is_trainable.items()}
        self._tensors["has_pruned"] = self._has_pruned
        self._stored_names = set[str]()

    def state(self) -> Arrays:
        return to_arrays(self._tensors)

    def load(self, state: Arrays) -> None:
        load_arrays(self._tensors, state, strict=False)
        self._stored_names = {name for name in self._weights if f"frozen/{name}" in state}

    def consolidate(self, *_: object) -> None:
        if not self._has_pruned:
            raise BadInputError(
                f"packnet has not pruned the agent of {self.settings.source}; finish that run first"
            )
        for name in self._stored_names:  # the others are layers that this phase has added
            self._is_frozen[name] |= self._is_trainable[name]
            self._is_trainable[name].copy_(~self._is_frozen[name])
        masks = {name: self._is_frozen[name] for name in sorted(self._stored_names)}
        for task in self.unconsolidated_tasks:
            self.agent.set_trunk_mask(task, masks)
        self._has_pruned.fill_(False)

    def adjust(self, gradients: Mapping[str, Tensor]) -> None:
        for name, is_trainable in self._is_trainable.items():
            gradients[f"trunk.{name}"].mul_(is_trainable)

    def after_update(self) -> None:
        """Undo what momentum or another plug-in has done to the weights that are not trainable."""
        if not self._has_pruned and self.context.progress >= 1 - self.retrain_fraction:
            self._prune()
        for name, weight in self._weights.items():
            torch.where(self._is_trainable[name], weight, self._fixed_values[name], out=weight)
        for buffer, value in self._fixed_buffers:
            buffer.copy_(value)

    def scalars(self) -> dict[str, float]:
        masks = torch.cat([mask.flatten() for mask in self._is_frozen.values()])
        return {"retention/frozen_fraction": masks.float().mean().item()}

    def _prune(self) -> None:
        for name, weight in self._weights.items():
            is_free = self._is_trainable[name]
            if weight.ndim > 1 and len(magnitudes := weight[is_free].abs()):
                rank = max(1, round(len(magnitudes) * (1 - self.keep_fraction)))
                is_pruned = is_free & (weight.abs() <= magnitudes.kthvalue(rank).values)
                self._fixed_values[name][is_pruned] = 0
                is_free &= ~is_pruned
        self._has_pruned.fill_(True)
