"""Memory aware synapses (Aljundi et al., 2018)."""

import numpy as np
import torch
from torch import Tensor

from ugp.continual.ewc import OnlineEWC, evaluate_rows
from ugp.data.reservoir import CompressedReservoir


class MAS(OnlineEWC):
    """Each phase adds the mean of |∂‖f(s)‖² / ∂θ|, where f is the output of the policy head."""

    def get_decay(self) -> float:
        return 1

    def compute_importances(
        self, task: str, reservoir: CompressedReservoir, rng: np.random.Generator
    ) -> dict[str, Tensor]:
        sums = {name: torch.zeros_like(weight) for name, weight in self.weights.items()}
        for policy, _ in evaluate_rows(self, task, reservoir):
            norm = (policy.preferences * policy.mask).square().sum()  # type: ignore[operator]
            gradients = torch.autograd.grad(norm, [*self.weights.values()], materialize_grads=True)
            for total, gradient in zip(sums.values(), gradients, strict=True):
                total += gradient.abs()
        return {name: total / len(reservoir) for name, total in sums.items()}
