"""Dueling off-policy Q(λ) with a Boltzmann policy."""

from torch import Tensor

from ugp.data.replay_buffer import Batch
from ugp.models.distributions import Distribution
from ugp.models.heads import AdvantageHead
from ugp.objectives.objective import LossTerms, Objective
from ugp.objectives.returns import compute_q_lambda


class DuelingQLambda(Objective):
    """Regresses Q = V + A(a) on the Q(λ) return G, where A has mean 0 under the policy.

    The loss is advantage_weight·(G − sg(V) − A)² + value_weight·(G − V − sg(A))², where sg stops
    the gradient. The separate weights let the small advantages shape the trunk. The policy is
    not differentiable, so the entropy term is a constant.
    """

    head_type = AdvantageHead

    def compute_loss(self, policy: Distribution, values: Tensor, batch: Batch) -> LossTerms:
        policy, settings = policy[:, :, :-1], self.settings
        chosen = policy.preferences.gather(-1, batch.actions[..., None]).squeeze(-1)
        advantages = chosen - (policy.logits.softmax(-1) * policy.preferences).sum(-1)
        targets = compute_q_lambda(
            values.detach(), advantages.detach(), batch, settings.trace_decay
        )
        errors = targets - values[..., :-1]
        loss = settings.advantage_weight * (errors.detach() - advantages).square()
        return self.combine_terms(loss, errors - advantages.detach(), policy.entropy(), batch)
