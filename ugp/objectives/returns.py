"""Return estimators. Time is the last axis: `values` is [..., T + 1], and the rest [..., T].

The trace is cut at every reset. A truncated step's target is r + γ·V(final observation). A step
where the env failed has no TD error, so the steps before it bootstrap from its value.
"""

import torch
from torch import Tensor
from torch.nn import functional

from ugp.data.replay_buffer import Batch


def compute_discounted_sums(terms: Tensor, factors: Tensor) -> Tensor:
    """Return x[t] = terms[t] + factors[t] · x[t + 1], with x[T] = 0, by a log T parallel scan."""
    offset = 1
    while offset < terms.shape[-1]:
        terms = torch.addcmul(terms, factors, _shift_left(terms, offset))
        factors = factors * _shift_left(factors, offset)
        offset *= 2
    return terms


def compute_vtrace(
    values: Tensor, batch: Batch, importance_ratios: Tensor, trace_decay: float
) -> tuple[Tensor, Tensor]:
    """Return V-trace's value targets v and advantages (Espeholt et al., 2018, eq. 1; ρ̄ = c̄ = 1).

        δ[t] = r[t] + γ·V[t + 1] − V[t],   ρ[t] = min(1, π/μ)
        advantage[t] = δ[t] + γ·λ·(v[t + 1] − V[t + 1]),   v[t] = V[t] + ρ[t]·advantage[t]

    With `importance_ratios` and `trace_decay` of 1, the targets are n-step returns.
    """
    td_errors, decays = _compute_td_errors(values, values[..., :-1], batch, trace_decay)
    weights = importance_ratios.clamp(max=1)
    corrections = compute_discounted_sums(weights * td_errors, weights * decays)
    return values[..., :-1] + corrections, td_errors + decays * _shift_left(corrections, 1)


def compute_q_lambda(
    values: Tensor, advantages: Tensor, batch: Batch, trace_decay: float
) -> Tensor:
    """Return the off-policy Q(λ) targets G for Q = V + A (Harutyunyan et al., 2016).

        G[t] = r[t] + γ·(V[t + 1] + λ·(G[t + 1] − Q[t + 1]))

    `advantages` are those of the actions taken, and have mean 0 under the current policy, so V is
    the expected Q. Subtracting each later action's Q is the off-policy correction.
    """
    action_values = values[..., :-1] + advantages
    td_errors, decays = _compute_td_errors(values, action_values, batch, trace_decay)
    return action_values + compute_discounted_sums(td_errors, decays)


def _compute_td_errors(
    values: Tensor, estimates: Tensor, batch: Batch, trace_decay: float
) -> tuple[Tensor, Tensor]:
    """Return r[t] + γ·V[t + 1] − estimates[t], and the trace's decay γ·λ at each step."""
    next_values = torch.where(batch.is_reset, batch.final_values, values[..., 1:])
    td_errors = batch.rewards + batch.discounts * next_values - estimates
    return td_errors * batch.is_valid, batch.discounts * trace_decay * ~batch.is_reset


def _shift_left(series: Tensor, steps: int) -> Tensor:
    return functional.pad(series[..., steps:], (0, steps))
