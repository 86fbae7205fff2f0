"""Loss weights that give each task an equal share of the trunk's gradient."""

import torch
from torch import Tensor

_AVERAGING_RATE = 0.01  # per update
_MAX_WEIGHT = 30  # so that the noise of a task with nothing to learn is not amplified without bound


class TaskBalancer:
    """Weighs task k by mean(n) / n[k], where n is the RMS of its gradient at the trunk's output.

    The gradients of games with frequent rewards are otherwise many times those of the others.
    """

    def __init__(self, task_count: int, device: torch.device) -> None:
        self.mean_squares = torch.zeros(task_count, device=device)

    def compute_weights(self) -> Tensor:
        """Return [K], which is 1 before the first gradient."""
        norms = self.mean_squares.sqrt() + 1e-20
        return (norms.mean() / norms).clamp(max=_MAX_WEIGHT)

    def add_gradient(self, feature_gradient: Tensor, weights: Tensor) -> None:
        """Record the gradient [K·N, features] of a loss that had `weights`."""
        mean_squares = feature_gradient.reshape(len(weights), -1).square().mean(1)
        self.mean_squares.lerp_(mean_squares / weights.square(), _AVERAGING_RATE)
