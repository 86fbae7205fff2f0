"""The diagonal of the Fisher information matrix, for any model."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

Tensors = dict[str, Tensor]


def compute_diagonal_fisher(
    log_likelihoods: Iterable[Tensor], parameters: Mapping[str, Tensor]
) -> Tensors:
    """Return the mean of (∂ log p / ∂θ)² over samples, each with its own autograd graph.

    The square of a batch's gradient would be wrong, since per-sample gradients cancel.
    """
    sums, count = {name: torch.zeros_like(p) for name, p in parameters.items()}, 0
    for log_likelihood in log_likelihoods:
        gradients = torch.autograd.grad(
            log_likelihood, list(parameters.values()), materialize_grads=True
        )
        for total, gradient in zip(sums.values(), gradients, strict=True):
            total.addcmul_(gradient, gradient)
        count += 1
    return {name: total / count for name, total in sums.items()}
