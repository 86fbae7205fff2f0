"""Task-agnostic methods, each of which trains any model on a stream of batches."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ugp.learning.optimizers import Adam
from ugp.whathow.algorithm import WhatHow
from ugp.whathow.experiments.settings import TrialSettings
from ugp.whathow.experiments.trial import Scores, Tensors, prefix_keys
from ugp.whathow.inner_loop import BoundModel, InnerLoop, Loss, Model
from ugp.whathow.posterior import Posterior

_RECALL_STEPS = 5
_RECALL_RATES = [10 ** (exponent / 4) for exponent in range(-16, 5)]


class OnlineLearner(ABC):
    """A method that trains `model` on `loss`, one batch at a time."""

    def __init__(self, model: nn.Module, loss: Loss, settings: TrialSettings) -> None:
        self.model, self.loss, self.settings = model, loss, settings

    @abstractmethod
    def learn(self, *batch: Any) -> Model:
        """Update the model from `batch`, and return the model to predict that batch with."""

    def end_task(self, inputs: Tensor) -> None:  # noqa: B027
        """Signal a task boundary, with `inputs` of that task. Task-agnostic methods ignore it."""

    def adapt_model(self, loss: Loss, learning_rate: float, context: tuple[Tensor, ...]) -> Model:
        """Return a copy of the model after five steps of SGD on `context` (few-shot recall)."""
        inner_loop = InnerLoop(self.model, loss, learning_rate, _RECALL_STEPS)
        return BoundModel(self.model, inner_loop.adapt_weights(*context))

    def select_recall_rate(self, compute_error: Callable[[float], float]) -> float:
        """Return the learning rate for `adapt_model` that minimises `compute_error`."""
        errors = {lr: compute_error(lr) for lr in _RECALL_RATES}
        return min(errors, key=lambda lr: math.inf if math.isnan(errors[lr]) else errors[lr])

    def state_dict(self) -> Tensors:
        return prefix_keys({"model": self.model.state_dict()})

    def compute_metrics(self) -> Scores:
        return {}


class AdamLearner(OnlineLearner):
    """Adam (Kingma and Ba, 2014), with no continual-learning method."""

    def __init__(
        self, model: nn.Module, loss: Loss, settings: TrialSettings, beta1: float = 0.9
    ) -> None:
        super().__init__(model, loss, settings)
        self.parameters: Tensors = dict(model.named_parameters())
        self._adam = Adam(self.parameters, (beta1, 0.999), 1e-8)
        self._learning_rate = self._adam.parameters[0].new_tensor(settings.rate)

    def learn(self, *batch: Any) -> Model:
        gradients = torch.autograd.grad(self.loss(self.model, *batch), self._adam.parameters)
        self._apply_gradients(dict(zip(self.parameters, gradients, strict=True)))
        return self.model

    def _apply_gradients(self, gradients: Tensors) -> None:
        self._adam.step(list(gradients.values()), self._learning_rate)

    def state_dict(self) -> Tensors:
        return super().state_dict() | prefix_keys({"adam": self._adam.state})


class ReptileLearner(OnlineLearner):
    """Reptile (Nichol et al., 2018) on each batch: θ ← θ + `outer_rate`·(Uᵏ(θ) − θ)."""

    def learn(self, *batch: Any) -> Model:
        settings = self.settings
        inner_loop = InnerLoop(self.model, self.loss, settings.inner_rate, settings.inner_steps)
        task = inner_loop.adapt_weights(*batch)
        for name, parameter in self.model.named_parameters():
            parameter.detach().lerp_(task[name], settings.outer_rate)
        return BoundModel(self.model, task)


class SgdLearner(OnlineLearner):
    """Plain SGD: θ ← θ − `rate`·∇loss(θ)."""

    def learn(self, *batch: Any) -> Model:
        inner_loop = InnerLoop(self.model, self.loss, self.settings.rate, 1)
        inner_loop.run_sgd(dict(self.model.named_parameters()), batch)
        return self.model


class _BayesianLearner(OnlineLearner):
    posterior: Posterior

    def state_dict(self) -> Tensors:
        return super().state_dict() | {"model/sigma": self.posterior.sigma}

    def compute_metrics(self) -> Scores:
        return {"sigma": self.posterior.sigma.mean().item()}


class _BgdPosterior(Posterior):
    @torch.no_grad()
    def learn(self, loss: Loss, batch: tuple[Any, ...], settings: TrialSettings) -> None:
        mean = self._flatten_mean()
        delta_mean, delta_sigma = torch.zeros_like(mean), torch.zeros_like(mean)
        mean_views, sigma_views = map(self._split_weights, (delta_mean, delta_sigma))
        for noise in self._sample_noise(settings.samples):
            sample = self._unflatten_weights(torch.addcmul(mean, noise, self.sigma))
            weights = [weight.requires_grad_() for weight in sample.values()]
            with torch.enable_grad():
                sample_loss = loss(BoundModel(self.model, sample), *batch)
            gradients = torch.autograd.grad(sample_loss, weights)
            torch._foreach_add_(mean_views, gradients)
            torch._foreach_addcmul_(sigma_views, gradients, self._split_weights(noise))
        delta_mean.mul_(settings.mean_rate / settings.samples)
        delta_sigma.mul_(settings.sigma_rate / settings.samples)
        self._apply_update(mean, delta_mean, delta_sigma)


class BgdLearner(_BayesianLearner):
    """Bayesian gradient descent (Zeno et al., 2018): equations 6 and 7 on the loss itself.

    Over J samples θ = μ + σ·ε, Δμ = η_μ·mean(∇loss(θ)) and Δσ = η_σ·mean(ε·∇loss(θ)).
    """

    posterior: _BgdPosterior

    def __init__(self, model: nn.Module, loss: Loss, settings: TrialSettings) -> None:
        super().__init__(model, loss, settings)
        self.posterior = _BgdPosterior(model, settings.sigma, capped=settings.capped)

    def learn(self, *batch: Any) -> Model:
        self.posterior.learn(self.loss, batch, self.settings)
        return self.model


class WhatHowLearner(_BayesianLearner):
    """An adapter from `WhatHow` to `OnlineLearner`."""

    posterior: WhatHow

    def __init__(self, model: nn.Module, loss: Loss, settings: TrialSettings) -> None:
        super().__init__(model, loss, settings)
        names = {"inner_rate", "inner_steps", "sigma", "mean_rate", "sigma_rate", "samples"}
        self.posterior = WhatHow(model, loss, **settings.model_dump(include={*names, "capped"}))

    def learn(self, *batch: Any) -> Model:
        return self.posterior.how(self.posterior.learn(*batch))

    def select_recall_rate(self, compute_error: Callable[[float], float]) -> float:
        """Return λ_in: What & How is evaluated with the learning rate that it was trained with."""
        return self.settings.inner_rate
