"""Algorithm 1 of He et al. (2020): What & How, with Reptile as the meta-learner.

The meta-parameters φ are an initialisation of the model, with posterior N(μ, σ²). For each context,
`WhatHow.learn` computes:

    c  = Uᵏ(μ)                                What: k steps of SGD (inner_loop.py)
    ŷ  = f(x; c)                              How: `WhatHow.how`
    Δμ = η_μ·(μ − Uᵏ(μ))
    Δσ = η_σ·(1/J)·Σⱼ εʲ·(φʲ − Uᵏ(φʲ))        φʲ = μ + σ·εʲ, εʲ ~ N(0, I)
    μ  ← μ − σ²·Δμ                            equation 6 (posterior.py)
    σ  ← σ·√(1 + (½·σ·Δσ)²) − ½·σ²·Δσ         equation 7 (posterior.py)
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ugp.whathow.inner_loop import BoundModel, InnerLoop, Loss, Task
from ugp.whathow.posterior import Posterior

# A larger model saturates a core by itself, so batching its copies would only cost memory.
_MAX_VECTORISED_PARAMETERS = 50_000


class WhatHow(Posterior):
    """Learns, from a stream of batches, an initialisation from which `model` adapts quickly.

    `loss(f, *context)` must call `f` as it would call the model, and return a scalar.
    """

    def __init__(
        self,
        model: nn.Module,
        loss: Loss,
        *,
        inner_rate: float,
        sigma: float,
        mean_rate: float,
        sigma_rate: float,
        inner_steps: int = 5,
        samples: int = 10,
        capped: bool = False,
        vectorised: bool | None = None,
        max_gradient_norm: float = 0,
    ) -> None:
        """Wrap `model`, whose trainable parameters become μ.

        inner_rate    λ_in, the learning rate of the inner loop
        sigma         the initial σ of every parameter
        mean_rate     η_μ, the learning rate of μ
        sigma_rate    η_σ, the learning rate of σ
        inner_steps   k, the number of SGD steps in the inner loop
        samples       J, the number of Monte Carlo samples that estimate Δσ
        capped        whether σ is clamped to its initial value; the paper has no such cap
        vectorised    whether the J + 1 inner loops run as one batch; by default they do for
                      models of at most 50,000 parameters that `torch.vmap` supports
        max_gradient_norm
                      the inner loop's clipping threshold; 0 for none, as in the paper
        """
        scales = {"inner_rate": inner_rate, "sigma": sigma, "mean_rate": mean_rate}
        counts = {"inner_steps": inner_steps, "samples": samples}
        for name, value in (scales | counts).items():
            if not 0 < value < math.inf:
                raise ValueError(f"{name} must be positive and finite, got {value}")
        for name, value in {
            "sigma_rate": sigma_rate,
            "max_gradient_norm": max_gradient_norm,
        }.items():
            if not 0 <= value < math.inf:
                raise ValueError(f"{name} must be non-negative and finite, got {value}")
        super().__init__(model, sigma, capped=capped)
        self._inner_loop = InnerLoop(model, loss, inner_rate, inner_steps, max_gradient_norm)
        self._mean_rate, self._sigma_rate, self._sample_count = mean_rate, sigma_rate, samples
        is_small = len(self.sigma) <= _MAX_VECTORISED_PARAMETERS
        self._vectorised = vectorised if vectorised is not None or is_small else False

    def what(self, *context: Any) -> Task:
        """Return the task c = Uᵏ(μ) inferred from `context`. μ and σ are not modified."""
        return self._inner_loop.adapt_weights(*context)

    def how(self, task: Task) -> BoundModel:
        """Return the model f(·; `task`), with its methods. Gradients flow to its inputs only."""
        return BoundModel(self.model, task)

    @torch.no_grad()
    def learn(self, *context: Any) -> Task:
        """Update μ and σ from `context`, and return c = Uᵏ(μ) for the μ before the update."""
        mean = self._flatten_mean()
        task, adapted_mean, delta_sigma_sum = self._run_inner_loops(mean, context)
        delta_mean = (mean - adapted_mean).mul_(self._mean_rate)
        delta_sigma = delta_sigma_sum.mul_(self._sigma_rate / self._sample_count)
        self._apply_update(mean, delta_mean, delta_sigma)
        for name, buffer in self.model.named_buffers():  # batch normalisation's running statistics
            buffer.copy_(task[name])
        return task

    def _run_inner_loops(self, mean: Tensor, context: tuple) -> tuple[Task, Tensor, Tensor]:
        """Return Uᵏ(μ) as a `Task`, Uᵏ(μ) with shape [P], and Σⱼ εʲ·(φʲ − Uᵏ(φʲ))."""
        if self._vectorised is None:
            try:
                outputs = self._run_vectorised(mean, context)
                self._vectorised = True
                return outputs
            except RuntimeError:  # torch.vmap rejects some models; other errors recur below
                self._vectorised = False
        if self._vectorised:
            return self._run_vectorised(mean, context)
        adapted_mean, delta_sigma_sum = mean.clone(), torch.zeros_like(mean)
        task = self._inner_loop.run_sgd(self._unflatten_weights(adapted_mean), context)
        for noise in self._sample_noise(self._sample_count) if self._sigma_rate else ():
            phi = torch.addcmul(mean, noise, self.sigma)
            self._inner_loop.run_sgd(self._unflatten_weights(adapted_phi := phi.clone()), context)
            delta_sigma_sum.addcmul_(noise, phi.sub_(adapted_phi))
        return task, adapted_mean, delta_sigma_sum

    def _run_vectorised(self, mean: Tensor, context: tuple) -> tuple[Task, Tensor, Tensor]:
        """Compute `_run_inner_loops` as one batch of shape [J + 1, P], whose row 0 is μ."""
        noise = torch.stack([torch.zeros_like(mean), *self._sample_noise(self._sample_count)])
        phi = torch.addcmul(mean, noise, self.sigma)
        adapted_phi = phi.clone()
        tasks = self._inner_loop.run_sgd(self._unflatten_weights(adapted_phi), context, len(noise))
        task = {name: tensor[0] for name, tensor in tasks.items()}
        return task, adapted_phi[0], phi.sub_(adapted_phi).mul_(noise).sum(0)
