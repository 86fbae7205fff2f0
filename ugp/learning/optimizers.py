"""The optimizers. Their state is plain tensors, for checkpoints and CUDA graphs.

`torch.optim` has no RMSProp with TensorFlow's epsilon, and its first step imports TorchDynamo,
which takes seconds. So this module, and no other, calls PyTorch's multi-tensor kernels directly.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor


class Optimizer(ABC):
    """Updates `parameters` in place. The keys of `state`, `PARAMETER/SLOT`, are checkpoint keys."""

    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        self.named_parameters = parameters
        self.parameters = list(parameters.values())
        self.state: dict[str, Tensor] = {}
        self.gradient_norm = self.parameters[0].new_zeros(())  # of the latest step, before clipping
        self._initial_values: dict[str, float] = {}  # of the slots with a value for each weight

    def reset_state(self, name: str, index: Any) -> None:
        """Forget the gradients of the weights at `index` of the parameter `name`."""
        for slot, initial in self._initial_values.items() if name in self.named_parameters else ():
            self.state[f"{name}/{slot}"][index] = initial

    @torch.no_grad()
    def step(
        self, gradients: Sequence[Tensor], learning_rate: Tensor, *, max_norm: float = 0
    ) -> None:
        """Apply `gradients`, with their global norm clipped to `max_norm` unless that is 0."""
        # Fused kernels ignore strides, so a gradient must have its parameter's memory layout.
        aligned = [
            gradient if gradient.stride() == p.stride() else torch.empty_like(p).copy_(gradient)
            for gradient, p in zip(gradients, self.parameters, strict=True)
        ]
        norm = self.gradient_norm.copy_(torch.nn.utils.get_total_norm(aligned))
        if max_norm:
            torch._foreach_mul_(aligned, (max_norm / norm).clamp(max=1))
        self._apply_gradients(aligned, learning_rate)

    @abstractmethod
    def _apply_gradients(self, gradients: list[Tensor], learning_rate: Tensor) -> None: ...

    def _add_slot(self, slot: str, initial: float, *, scalar: bool = False) -> list[Tensor]:
        tensors = {
            f"{name}/{slot}": p.new_full((), initial) if scalar else torch.full_like(p, initial)
            for name, p in self.named_parameters.items()
        }
        self.state |= tensors
        self._initial_values |= {} if scalar else {slot: initial}
        return list(tensors.values())


class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015), through PyTorch's fused kernel."""

    def __init__(
        self,
        parameters: Mapping[str, Tensor],
        betas: tuple[float, float] = (0.9, 0.99),
        epsilon: float = 1e-7,
    ) -> None:
        super().__init__(parameters)
        self.betas, self.epsilon = betas, epsilon
        self._means, self._squares = self._add_slot("mean", 0), self._add_slot("square", 0)
        self._counts = self._add_slot("count", 0, scalar=True)

    def _apply_gradients(self, gradients: list[Tensor], learning_rate: Tensor) -> None:
        torch._foreach_add_(self._counts, 1)
        torch._fused_adam_(
            self.parameters,
            gradients,
            self._means,
            self._squares,
            [],
            self._counts,
            lr=learning_rate,
            beta1=self.betas[0],
            beta2=self.betas[1],
            weight_decay=0.0,
            eps=self.epsilon,
            amsgrad=False,
            maximize=False,
        )


class RMSProp(Optimizer):
    """TensorFlow 1's RMSProp: m ← 0.99·m + 0.01·g², θ ← θ − α·g / √(m + 0.1), from m = 1."""

    DECAY = 0.99
    EPSILON = 0.1

    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        super().__init__(parameters)
        self._squares = self._add_slot("square", 1)

    def _apply_gradients(self, gradients: list[Tensor], learning_rate: Tensor) -> None:
        for p, gradient, square in zip(self.parameters, gradients, self._squares, strict=True):
            square.mul_(self.DECAY).addcmul_(gradient, gradient, value=1 - self.DECAY)
            p.sub_((square + self.EPSILON).rsqrt_().mul_(gradient).mul_(learning_rate))


OPTIMIZERS: dict[str, type[Optimizer]] = {"adam": Adam, "rmsprop": RMSProp}
