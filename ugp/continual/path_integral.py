"""The importances of synaptic intelligence (Zenke et al., 2017), for any model."""

from collections.abc import Mapping

import torch
from torch import Tensor

_DAMPING = 0.1


class PathIntegral:
    """`totals` is ω = −Σ gradient·step: each weight's contribution to the decrease of the loss."""

    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        self._parameters = dict(parameters)
        self.totals = {name: torch.zeros_like(p) for name, p in parameters.items()}
        self._previous = [torch.zeros_like(p) for p in parameters.values()]

    @torch.no_grad()
    def begin_step(self) -> None:
        torch._foreach_copy_(self._previous, list(self._parameters.values()))

    @torch.no_grad()
    def end_step(self, gradients: list[Tensor]) -> None:
        """Add the change since `begin_step`. `gradients` are in the parameters' order."""
        torch._foreach_sub_(self._previous, list(self._parameters.values()))
        torch._foreach_addcmul_(list(self.totals.values()), gradients, self._previous)

    @torch.no_grad()
    def take_importances(self, starts: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return 2·ω / ((θ − `starts`)² + 0.1), and reset ω. The 2 cancels a penalty's ½."""
        importances = {
            name: 2 * self.totals[name] / ((parameter - starts[name]).square() + _DAMPING)
            for name, parameter in self._parameters.items()
        }
        torch._foreach_zero_(list(self.totals.values()))
        return importances
