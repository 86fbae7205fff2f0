"""GA3C (Babaeizadeh et al., 2017)."""

import torch
from torch import Tensor

from ugp.data.replay_buffer import Batch
from ugp.models.distributions import Distribution
from ugp.objectives.objective import LossTerms, Objective
from ugp.objectives.returns import compute_vtrace


class GA3C(Objective):
    """Minimises −log π(a)·(R − V) − β·H + ½(R − V)², summed over the batch.

    R is the n-step return to the end of the segment. Nothing corrects for policy lag.
    """

    is_summed = True

    def compute_loss(self, policy: Distribution, values: Tensor, batch: Batch) -> LossTerms:
        policy, ratios = policy[:, :, :-1], torch.ones_like(batch.rewards)
        returns, _ = compute_vtrace(values.detach(), batch, ratios, trace_decay=1)
        errors = returns - values[..., :-1]
        policy_loss = -policy.log_prob(batch.actions) * errors.detach()
        return self.combine_terms(policy_loss, errors, policy.entropy(), batch)
