"""The interface of a training objective."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ugp.config.schema import Settings
from ugp.data.replay_buffer import Batch
from ugp.models.agent import Agent, Observations
from ugp.models.distributions import Distribution
from ugp.models.heads import PolicyHead

STEP_AXES = (1, 2)  # segments and time


class LossTerms(NamedTuple):
    """Each is a mean over steps, [K]. `total` is minimised, and the others are logged."""

    total: Tensor
    policy_loss: Tensor
    value_loss: Tensor
    entropy: Tensor


class Objective(nn.Module, ABC):
    """A loss, its reduction, and the type of policy head, which fixes the action distribution.

    Its own parameters are trained with the agent's, and its `state_dict` is checkpointed.
    """

    head_type: type[PolicyHead] = PolicyHead
    # The action spaces that a user's objective accepts, with MultiBinary as MultiDiscrete.
    action_spaces: Collection[str] = ("Discrete", "MultiDiscrete", "Box", "unbounded Box")
    is_summed = False  # whether the loss is a sum over the batch, rather than a mean per task
    # Whether it has parameters for each trained task, and so cannot compute an old task's loss.
    has_task_state = False
    agent: Agent

    def __init__(self, agent: Agent, settings: Settings) -> None:
        super().__init__()
        self.settings = settings
        vars(self)["agent"] = agent  # not as a submodule, which would be stored twice

    @abstractmethod
    def compute_loss(self, policy: Distribution, values: Tensor, batch: Batch) -> LossTerms:
        """Return the loss of `batch`, given the agent's outputs [K, S, T + 1] for it."""

    def compute_final_values(self, observations: Observations, task: str) -> Tensor:
        """Return the values [N] that truncated episodes bootstrap from, for [1, N, ...]."""
        return self.agent.evaluate(observations, self.agent.stack_heads([task]))[1][0]

    def after_update(self) -> None:
        """Modify buffers in place, after the optimizer's step and without gradients."""

    def reduce_loss(self, terms: LossTerms, retention_loss: Tensor | None, batch: Batch) -> Tensor:
        """Return the scalar to minimise. `retention_loss` is a mean, and is scaled to match."""
        total = (terms.total * (batch.rewards[0].numel() if self.is_summed else 1)).sum()
        if retention_loss is None:
            return total
        return total + retention_loss * (batch.rewards.numel() if self.is_summed else 1)

    def combine_terms(
        self, policy_loss: Tensor, value_errors: Tensor, entropy: Tensor, batch: Batch
    ) -> LossTerms:
        """Average policy_loss + value_weight · value_errors² − entropy_weight · entropy."""
        per_step = policy_loss, value_errors.square(), entropy
        policy_loss, value_loss, entropy = (average_steps(term, batch) for term in per_step)
        total = policy_loss + self.settings.value_weight * value_loss
        total = total - self.settings.entropy_weight * entropy
        return LossTerms(total, policy_loss, value_loss, entropy)


def average_steps(term: Tensor, batch: Batch) -> Tensor:
    """Map [K, S, T] to its means [K]. A step that is not valid contributes 0."""
    return (term * batch.is_valid).mean(STEP_AXES)


def standardize_advantages(advantages: Tensor, is_valid: Tensor) -> Tensor:
    """Standardise each task's `advantages` over its valid steps. The others' advantage is 0."""
    valid_fraction = is_valid.float().mean(STEP_AXES, keepdim=True).clamp(min=1e-6)
    # Set to the valid steps' mean, the other steps leave the mean as it is and add no deviation.
    filled = advantages.where(is_valid, advantages.mean(STEP_AXES, keepdim=True) / valid_fraction)
    std, mean = torch.std_mean(filled, STEP_AXES, correction=0, keepdim=True)
    return (advantages - mean) / (std / valid_fraction.sqrt() + 1e-6)
