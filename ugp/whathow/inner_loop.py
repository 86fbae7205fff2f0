"""The inner loop Uᵏ(φ; context, λ_in), which is the What encoder of MAML and Reptile."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

Task = dict[str, Tensor]  # the paper's c: the model's parameters and buffers, adapted to a context
Model = Callable[..., Any]
Loss = Callable[..., Tensor]  # loss(model, *context) returns a scalar


class BoundModel:
    """`model` with the parameters and buffers in `task`: callable, and with its attributes.

    Its methods and submodules use those weights too. The model itself is not modified.
    """

    def __init__(self, model: nn.Module, task: Task) -> None:
        self._model, self._task = model, task

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return torch.func.functional_call(self._model, self._task, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in ("_model", "_task"):
            raise AttributeError(name)
        if name in self._task:
            return self._task[name]
        attribute = self._run(getattr, self._model, name)
        if isinstance(attribute, nn.Module):
            # A weight that two submodules share is in `task` under only one of its names.
            tensors = self._run(lambda: attribute.state_dict(keep_vars=True))
            return BoundModel(attribute, tensors)
        return partial(self._run, attribute) if callable(attribute) else attribute

    def _run(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        weights = {f"model.{name}": tensor for name, tensor in self._task.items()}
        return torch.func.functional_call(_Caller(self._model), weights, (function, args, kwargs))


class _Caller(nn.Module):
    """Lets `functional_call` run any function, and not only the `forward` of `model`."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        return function(*args, **kwargs)


@dataclass(frozen=True)
class InnerLoop:
    """Uᵏ takes k = `step_count` steps of θ ← θ − λ_in·∇loss(θ), with λ_in = `learning_rate`.

    The global norm of each gradient is clipped to `max_gradient_norm`, unless that is 0.
    """

    model: nn.Module
    loss: Loss
    learning_rate: float
    step_count: int
    max_gradient_norm: float = 0

    def adapt_weights(self, *context: Any) -> Task:
        """Return Uᵏ of the model's own parameters on `context`. The model is not modified."""
        weights = {name: p.clone() for name, p in self.model.named_parameters() if p.requires_grad}
        return self.run_sgd(weights, context)

    def run_sgd(self, weights: Task, context: Sequence[Any], copy_count: int | None = None) -> Task:
        """Apply Uᵏ to `weights` in place, and return them with copies of the model's buffers.

        With `copy_count`, every tensor has shape [copy_count, ...], and the copies are adapted
        independently under `torch.vmap`.
        """
        shape = () if copy_count is None else (copy_count,)
        task = {name: weight.detach().requires_grad_() for name, weight in weights.items()}
        parameters = list(task.values())
        for name, buffer in self.model.named_buffers():
            task[name] = buffer.expand(shape + buffer.shape).clone()

        def compute_loss(task: Task) -> Tensor:
            return self.loss(BoundModel(self.model, task), *context)

        compute_losses = torch.vmap(compute_loss, randomness="different") if shape else compute_loss
        for _ in range(self.step_count):
            with torch.enable_grad():
                total_loss = compute_losses(task).sum()
            gradients = torch.autograd.grad(total_loss, parameters, materialize_grads=True)
            if self.max_gradient_norm:
                clip = torch.vmap(self._clip_gradients) if shape else self._clip_gradients
                gradients = clip(gradients)
            with torch.no_grad():
                torch._foreach_add_(parameters, gradients, alpha=-self.learning_rate)
        return {name: tensor.detach() for name, tensor in task.items()}

    def _clip_gradients(self, gradients: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        norm = nn.utils.get_total_norm(gradients, foreach=False)  # for `torch.vmap`
        scale = (self.max_gradient_norm / norm).clamp(max=1)
        return tuple(gradient * scale for gradient in gradients)
