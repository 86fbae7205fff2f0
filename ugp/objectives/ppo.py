"""Proximal policy optimisation (Schulman et al., 2017)."""

import torch
from torch import Tensor

from ugp.data.replay_buffer import Batch
from ugp.models.distributions import Distribution
from ugp.objectives.objective import LossTerms, Objective, standardize_advantages
from ugp.objectives.returns import compute_vtrace

_MAX_LOG_RATIO = 20  # keeps the ratio finite


class PPO(Objective):
    """The policy loss is −min(ρ·Â, clip(ρ, 1 ± clip_range)·Â), with ρ = π(a) / μ(a).

    Â is GAE(λ) within the segment, standardised over each task's part of the minibatch. It is
    recomputed from the current values in every epoch (Andrychowicz et al., 2021).
    """

    def compute_loss(self, policy: Distribution, values: Tensor, batch: Batch) -> LossTerms:
        policy, settings = policy[:, :, :-1], self.settings
        on_policy = torch.ones_like(batch.rewards)
        returns, advantages = compute_vtrace(
            values.detach(), batch, on_policy, settings.trace_decay
        )
        advantages = standardize_advantages(advantages, batch.is_valid)
        ratios = (policy.log_prob(batch.actions) - batch.log_probs).clamp(max=_MAX_LOG_RATIO).exp()
        clipped = ratios.clamp(1 - settings.clip_range, 1 + settings.clip_range)
        policy_loss = -torch.minimum(ratios * advantages, clipped * advantages)
        return self.combine_terms(policy_loss, returns - values[..., :-1], policy.entropy(), batch)
