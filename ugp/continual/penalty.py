"""EWC's penalty (Kirkpatrick et al., 2017), for any model."""

from collections.abc import Mapping

import torch
from torch import Tensor


class QuadraticPenalty:
    """(λ/2)·Σ F·(θ − θ*)², where `importances` is F and `anchors` is θ*. Both start at zero."""

    def __init__(self, parameters: Mapping[str, Tensor], strength: float) -> None:
        self._parameters, self._strength = dict(parameters), strength
        self.importances = {name: torch.zeros_like(p) for name, p in parameters.items()}
        self.anchors = {name: torch.zeros_like(p) for name, p in parameters.items()}

    @torch.no_grad()
    def set_anchor(self, importances: Mapping[str, Tensor], *, decay: float) -> None:
        """Set θ* ← θ, and F ← `importances` + `decay`·F, as online EWC does."""
        for name, parameter in self._parameters.items():
            self.anchors[name].copy_(parameter)
            self.importances[name].mul_(decay).add_(importances[name])

    @torch.no_grad()
    def add_anchor(self, importances: Mapping[str, Tensor]) -> None:
        """Add a penalty centred on θ. Up to a constant, the sum is again one quadratic."""
        for name, parameter in self._parameters.items():
            total = self.importances[name].add_(importances[name])
            self.anchors[name].lerp_(parameter, (importances[name] / total).nan_to_num_(1))

    def compute_loss(self) -> Tensor:
        terms = [
            (self.importances[name] * (parameter - self.anchors[name]).square()).sum()
            for name, parameter in self._parameters.items()
        ]
        return self._strength / 2 * torch.stack(terms).sum()

    @torch.no_grad()
    def apply_proximal_step(self, step_size: float) -> None:
        """Set θ ← θ* + (θ − θ*) / (1 + `step_size`·λ·F): an implicit step, which is stable."""
        rates = torch._foreach_mul([*self.importances.values()], step_size * self._strength)
        torch._foreach_div_(rates, torch._foreach_add(rates, 1))
        torch._foreach_lerp_([*self._parameters.values()], [*self.anchors.values()], rates)

    @torch.no_grad()
    def add_gradient(self, gradients: Mapping[str, Tensor]) -> None:
        """Add λ·F·(θ − θ*) in place, in two passes over the weights where autograd takes nine."""
        for name, parameter in self._parameters.items():
            displacement = parameter - self.anchors[name]
            gradients[name].addcmul_(self.importances[name], displacement, value=self._strength)
