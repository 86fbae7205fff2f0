"""IMPALA's policy gradient with V-trace (Espeholt et al., 2018)."""

from torch import Tensor

from ugp.data.replay_buffer import Batch
from ugp.models.distributions import Distribution
from ugp.objectives.objective import LossTerms, Objective, standardize_advantages
from ugp.objectives.returns import compute_vtrace


class VTrace(Objective):
    """The policy loss is −min(1, π/μ)·log π(a)·Â, with each task's advantages Â standardised."""

    def compute_loss(self, policy: Distribution, values: Tensor, batch: Batch) -> LossTerms:
        policy = policy[:, :, :-1]
        log_probs = policy.log_prob(batch.actions)
        ratios = (log_probs.detach() - batch.log_probs).exp()
        trace_decay = self.settings.trace_decay
        targets, advantages = compute_vtrace(values.detach(), batch, ratios, trace_decay)
        advantages = standardize_advantages(advantages, batch.is_valid)
        policy_loss = -log_probs * ratios.clamp(max=1) * advantages
        return self.combine_terms(policy_loss, targets - values[..., :-1], policy.entropy(), batch)
