"""Action distributions. A policy head's outputs are the last axis, after the batch axes."""

import copy
import math
from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

# The logit of an action that a task lacks. It is finite so that 0 · log 0 stays 0.
MASKED_LOGIT = -1e9
_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)
_MIN_LOG_STD, _MAX_LOG_STD = -5.0, 2.0


class Distribution(ABC):
    """A policy, from its head's `preferences`. `mask`, if given, is false for those to ignore.

    This is all that the retention methods know of a policy. They store its `get_target()`, and
    differentiate its `get_surrogate(target)`.
    """

    def __init__(self, preferences: Tensor, mask: Tensor | None = None) -> None:
        self.preferences, self.mask = preferences, mask

    def __getitem__(self, index: Any) -> Self:
        """Index the batch axes."""
        result = self._replace_preferences(self.preferences[index])
        if self.mask is not None:
            result.mask = self.mask.expand_as(self.preferences)[index]
        return result

    def detach(self) -> Self:
        return self._replace_preferences(self.preferences.detach())

    @cached_property
    def logits(self) -> Tensor:
        """The unnormalised log-probabilities of discrete actions."""
        return self._apply_mask(self.preferences)

    @abstractmethod
    def sample(self) -> Tensor:
        """Draw from π with PyTorch's global generator."""

    @abstractmethod
    def sample_on_host(self, rng: np.random.Generator) -> Tensor:
        """Draw an action for the surrogate, with noise that does not depend on the device."""

    @abstractmethod
    def log_prob(self, actions: Tensor) -> Tensor: ...

    @abstractmethod
    def entropy(self) -> Tensor: ...

    @abstractmethod
    def kl_divergence(self, other: Any) -> Tensor:
        """Return KL(self ‖ other)."""

    def get_target(self) -> Tensor:
        """Return [..., 1 + outputs]: the surrogate's inverse temperature β, then its outputs."""
        beta = self._compute_inverse_temperature()
        return torch.cat([beta, self._apply_mask(self.preferences * beta)], -1)

    def get_surrogate(self, target: Tensor) -> "Distribution":
        """Return a differentiable distribution of β · preferences, with the β of `target`."""
        return self._build_surrogate(self.preferences * target[..., :1])

    def compute_cloning_loss(self, target: Tensor) -> Tensor:
        """Return the mean KL divergence from the stored `target` to this policy's surrogate."""
        stored = self._build_surrogate(target[..., 1:])
        return stored.kl_divergence(self.get_surrogate(target)).mean()

    @abstractmethod
    def _build_surrogate(self, preferences: Tensor) -> "Distribution": ...

    def _replace_preferences(self, preferences: Tensor) -> Self:
        result = copy.copy(self)
        for name in ("logits", "log_probs", "_components"):
            vars(result).pop(name, None)
        result.preferences = preferences
        return result

    def _compute_inverse_temperature(self) -> Tensor:
        return torch.ones_like(self.preferences[..., :1])

    def _apply_mask(self, logits: Tensor) -> Tensor:
        return logits if self.mask is None else logits.where(self.mask, MASKED_LOGIT)


class Categorical(Distribution):
    """π = softmax(preferences)."""

    @cached_property
    def log_probs(self) -> Tensor:
        return self.logits.log_softmax(-1)

    def get_probabilities(self) -> Tensor:
        return self.logits.softmax(-1)

    def sample(self) -> Tensor:
        weights = self.log_probs.exp()
        # The argmax of weights / Exp(1) is a sample in proportion to the weights.
        noise = torch.empty_like(self.log_probs).exponential_()
        return (weights / noise.clamp_(min=1e-20)).argmax(-1)

    def sample_on_host(self, rng: np.random.Generator) -> Tensor:
        noisy_logits = self.logits.cpu().numpy() + rng.gumbel(size=self.logits.shape)
        return torch.from_numpy(noisy_logits.argmax(-1)).to(self.logits.device)

    def log_prob(self, actions: Tensor) -> Tensor:
        return self.log_probs.gather(-1, actions[..., None]).squeeze(-1)

    def entropy(self) -> Tensor:
        return -(self.log_probs.exp() * self.log_probs).sum(-1)

    def kl_divergence(self, other: "Categorical") -> Tensor:
        return (self.log_probs.exp() * (self.log_probs - other.log_probs)).sum(-1)

    def _build_surrogate(self, preferences: Tensor) -> "Categorical":
        return Categorical(preferences, self.mask)


class AdvantageSoftmax(Categorical):
    """π = (1 − ε) · softmax(A / (temperature · action_gap)) + ε / |A|, for advantages [K, N, A].

    The action gap is the best advantage less the median one. It varies a hundredfold between
    observations and tasks. Unlike a standard deviation, it is not inflated by one very bad
    action, which would make the choice among the others uniform. No gradient flows through π.
    """

    mask: Tensor

    def __init__(
        self, advantages: Tensor, mask: Tensor, temperature: float, epsilon: float
    ) -> None:
        super().__init__(advantages, mask)
        self._temperature, self._epsilon = temperature, epsilon

    @cached_property
    def logits(self) -> Tensor:
        regrets, action_gap = self._compute_regrets_and_gap()
        policy = (regrets / (action_gap * self._temperature)).softmax(-1)
        mixture = policy * (1 - self._epsilon) + self._epsilon / self.mask.sum(-1, keepdim=True)
        return self._apply_mask(mixture.log().clamp(min=MASKED_LOGIT))

    def _compute_inverse_temperature(self) -> Tensor:
        """Return 1 / (temperature · (action_gap + its mean over N)).

        The policy's own inverse temperature is unbounded where actions tie, so the observations
        where the choice matters least would dominate a retention loss. The mean gap bounds it.
        """
        _, action_gap = self._compute_regrets_and_gap()
        return 1 / ((action_gap + action_gap.mean(1, keepdim=True)) * self._temperature)

    def _compute_regrets_and_gap(self) -> tuple[Tensor, Tensor]:
        """Return A − max A as [K, N, A], and the action gap as [K, N, 1]."""
        advantages = self._apply_mask(self.preferences.detach())
        ranked = advantages.sort(descending=True).values
        best, median_rank = ranked[..., :1], self.mask.sum(-1, keepdim=True) // 2
        median = ranked.gather(-1, median_rank.expand_as(best))
        return advantages - best, best - median + 1e-6


class MultiCategorical(Distribution):
    """D independent softmaxes, whose logits are concatenated in `preferences`.

    `columns` [K, D, A] has the column of each choice of each component, and −1 for padding.
    """

    def __init__(self, preferences: Tensor, mask: Tensor, columns: Tensor) -> None:
        super().__init__(preferences, mask)
        self._columns = columns

    @cached_property
    def _components(self) -> Categorical:
        logits, (task_count, *shape) = self.logits, self._columns.shape
        columns = self._columns.view(task_count, *[1] * (logits.ndim - 2), -1)
        chosen = logits.gather(-1, columns.clamp(min=0).expand(*logits.shape[:-1], -1))
        return Categorical(chosen.where(columns >= 0, MASKED_LOGIT).unflatten(-1, shape))

    @property
    def _is_component(self) -> Tensor:
        """Return [K, ..., D], false for the components that a task lacks."""
        return (self._columns[..., 0] >= 0).unflatten(0, (-1, *[1] * (self.preferences.ndim - 2)))

    def get_probabilities(self) -> Tensor:
        """Return the components' probabilities, concatenated. K must be 1."""
        columns = torch.arange(self.preferences.shape[-1], device=self._columns.device)
        positions = (self._columns.flatten() == columns[:, None]).long().argmax(1)
        return self._components.get_probabilities().flatten(-2).index_select(-1, positions)

    def sample(self) -> Tensor:
        return self._components.sample()

    def sample_on_host(self, rng: np.random.Generator) -> Tensor:
        return self._components.sample_on_host(rng)

    def log_prob(self, actions: Tensor) -> Tensor:
        return (self._components.log_prob(actions) * self._is_component).sum(-1)

    def entropy(self) -> Tensor:
        return (self._components.entropy() * self._is_component).sum(-1)

    def kl_divergence(self, other: "MultiCategorical") -> Tensor:
        return self._components.kl_divergence(other._components).sum(-1)

    def _build_surrogate(self, preferences: Tensor) -> "MultiCategorical":
        assert self.mask is not None
        return MultiCategorical(preferences, self.mask, self._columns)


class Gaussian(Distribution):
    """A diagonal Gaussian. `preferences` alternates each value's mean and log std."""

    mask: Tensor

    @property
    def mean(self) -> Tensor:
        return self.preferences[..., 0::2] * self.mask[..., 0::2]

    @property
    def log_std(self) -> Tensor:
        return self.preferences[..., 1::2].clamp(_MIN_LOG_STD, _MAX_LOG_STD)

    def transform_noise(self, noise: Tensor) -> Tensor:
        """Return the actions for standard normal `noise`, differentiably."""
        return self._shift_noise(noise)

    def sample(self) -> Tensor:
        return self.transform_noise(torch.randn_like(self.log_std))

    def sample_on_host(self, rng: np.random.Generator) -> Tensor:
        noise = torch.from_numpy(rng.standard_normal(self.log_std.shape, np.float32))
        return self._shift_noise(noise.to(self.preferences.device))

    def log_prob(self, actions: Tensor) -> Tensor:
        noise = (actions - self.mean) * (-self.log_std).exp()
        return self._sum_values(-noise.square() / 2 - self.log_std - _HALF_LOG_TWO_PI)

    def entropy(self) -> Tensor:
        return self._sum_values(self.log_std + _HALF_LOG_TWO_PI + 0.5)

    def kl_divergence(self, other: "Gaussian") -> Tensor:
        log_ratios = self.log_std - other.log_std
        distances = (self.mean - other.mean) * (-other.log_std).exp()
        return self._sum_values(((2 * log_ratios).exp() + distances.square() - 1) / 2 - log_ratios)

    def _shift_noise(self, noise: Tensor) -> Tensor:
        return torch.addcmul(self.mean, self.log_std.exp(), noise)

    def _sum_values(self, terms: Tensor) -> Tensor:
        return (terms * self.mask[..., 0::2]).sum(-1)

    def _build_surrogate(self, preferences: Tensor) -> "Gaussian":
        return Gaussian(preferences, self.mask)


class SquashedGaussian(Gaussian):
    """tanh of a Gaussian. KL divergences are invariant to the tanh, and `entropy` ignores it."""

    def transform_noise(self, noise: Tensor) -> Tensor:
        return self._shift_noise(noise).tanh()

    def sample_with_log_prob(self) -> tuple[Tensor, Tensor]:
        """Return differentiable actions and their log-densities (Haarnoja et al., 2018, eq. 21)."""
        log_std = self.log_std
        noise = torch.randn_like(log_std)
        unsquashed = torch.addcmul(self.mean, log_std.exp(), noise)
        log_densities = -noise.square() / 2 - log_std - _HALF_LOG_TWO_PI
        return unsquashed.tanh(), self._sum_values(log_densities - _compute_log_slope(unsquashed))

    def log_prob(self, actions: Tensor) -> Tensor:
        unsquashed = actions.clamp(-1 + 1e-6, 1 - 1e-6).atanh()
        return super().log_prob(unsquashed) - self._sum_values(_compute_log_slope(unsquashed))


def _compute_log_slope(unsquashed: Tensor) -> Tensor:
    """Return log(1 − tanh²), in a form that does not overflow."""
    return 2 * (math.log(2) - unsquashed - functional.softplus(-2 * unsquashed))
