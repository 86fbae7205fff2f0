"""The objectives' gradients, against worked values."""

import math

import pytest
import torch

from tests.learners import make_settings
from ugp.data.replay_buffer import Batch
from ugp.models.agent import AgentOutputs
from ugp.models.distributions import Categorical
from ugp.objectives.registry import load_objective_class

OBJECTIVES = ["advantage", "vtrace", "ga3c", "ppo"]


def compute_terms(loss, outputs, batch, **changes):
    """Return the objective and its terms, for a policy whose logits are `outputs.logits`."""

    class Policy(Categorical):
        def __getitem__(self, index):
            policy = Categorical(outputs.preferences[index])
            policy.logits = outputs.logits[index]
            if loss == "advantage":
                policy.logits = policy.logits.detach()
            return policy

    objective = load_objective_class(loss)(None, make_settings(**changes))
    return objective, objective.compute_loss(Policy(outputs.logits), outputs.values, batch)


def compute_gradients(loss, *, preferences=(0.0, 0.0), behaviour=0.5, **changes):
    """Two steps under a uniform policy: actions 0 and 1, rewards 1 and 0, values 1, 2, 8, γ = ½."""
    outputs = AgentOutputs(
        logits=torch.zeros(1, 1, 3, 2, requires_grad=True),
        values=torch.tensor([[[1.0, 2.0, 8.0]]], requires_grad=True),
        preferences=torch.tensor(preferences).repeat(1, 1, 3, 1).requires_grad_(),
    )
    batch = Batch(
        observations=torch.empty(0),
        actions=torch.tensor([[[0, 1]]]),
        log_probs=torch.tensor(behaviour).log().expand(1, 1, 2),
        rewards=torch.tensor([[[1.0, 0.0]]]),
        discounts=torch.full((1, 1, 2), 0.5),
        is_reset=torch.zeros(1, 1, 2, dtype=torch.bool),
        final_values=torch.zeros(1, 1, 2),
        is_valid=torch.ones(1, 1, 2, dtype=torch.bool),
    )
    objective, terms = compute_terms(loss, outputs, batch, **changes)
    total = objective.reduce_loss(terms, None, batch)
    assert terms.entropy.item() == pytest.approx(math.log(2))
    gradients = torch.autograd.grad(total, outputs, materialize_grads=True)
    return total, AgentOutputs(*(gradient.flatten().tolist() for gradient in gradients))


def test_ga3cs_loss_is_summed_over_the_batch():
    # The returns are 3 and 4, so both errors are 2.
    total, gradients = compute_gradients("ga3c", preset="paper")
    assert total.item() == pytest.approx(2 * (2 * math.log(2) + 2 - 0.01 * math.log(2)))
    assert gradients.values == [-2, -2, 0]
    assert gradients.logits == pytest.approx([-1, 1, 1, -1, 0, 0])


def test_the_vtrace_loss_weights_off_policy_steps():
    # The ratios are ½ and the errors 1 and 2, so the targets exceed the values by ¾ and 1.
    # The advantages 1½ and 2 are scaled to −1 and 1.
    _, gradients = compute_gradients("vtrace", behaviour=1.0, trace_decay=1)
    assert gradients.values == [-3 / 8, -1 / 2, 0]
    assert gradients.logits == pytest.approx([1 / 8, -1 / 8, 1 / 8, -1 / 8, 0, 0], abs=1e-5)


@pytest.mark.parametrize(
    ("behaviour", "policy_loss", "logit_gradients"),
    [
        (0.5, 0, [1 / 4, -1 / 4, 1 / 4, -1 / 4]),
        (0.25, (2 - 1.2) / 2, [1 / 2, -1 / 2, 0, 0]),  # ρ = 2 is clipped where Â > 0
        (1.0, (0.8 - 0.5) / 2, [0, 0, 1 / 8, -1 / 8]),  # ρ = ½ is clipped where Â < 0
    ],
)
def test_the_ppo_loss_clips_the_ratio_on_one_side(behaviour, policy_loss, logit_gradients):
    # The errors are 1 and 2, so GAE(½) is 1½ and 2, which is scaled to −1 and 1.
    total, gradients = compute_gradients("ppo", behaviour=behaviour, trace_decay=0.5)
    expected = policy_loss + 0.5 * (1.5**2 + 2**2) / 2 - 0.01 * math.log(2)
    assert total.item() == pytest.approx(expected, abs=1e-5)
    assert gradients.values == [-3 / 4, -1, 0]
    assert gradients.logits == pytest.approx([*logit_gradients, 0, 0], abs=1e-5)


def test_the_advantage_loss_regresses_value_plus_advantage():
    # A is 1 and −1, so Q is 2 and 1. The targets are 1 + ½·(2 + ½·(4 − 1)) = 2¾, and 4.
    _, gradients = compute_gradients(
        "advantage", preferences=(3.0, 1.0), trace_decay=0.5, advantage_weight=4
    )
    assert gradients.values == [-3 / 8, -3 / 2, 0]
    assert gradients.preferences == [-1.5, 1.5, 6, -6, 0, 0]
    assert not any(gradients.logits)


def compute_random_gradients(loss, length, **changes):
    """Return the gradients for the first `length` of six fixed random steps."""
    generator = torch.Generator().manual_seed(0)
    logits, preferences = torch.randn(2, 1, 1, 7, 3, generator=generator)
    values, rewards, final_values = torch.randn(3, 1, 1, 7, generator=generator)
    parts = (logits, values, preferences)
    outputs = AgentOutputs(*(part[:, :, : length + 1].requires_grad_() for part in parts))
    steps = {
        "actions": torch.arange(6) % 3,
        "log_probs": torch.full((6,), -1.0),
        "rewards": rewards,
        "discounts": torch.full((6,), 0.9),
        "is_reset": torch.zeros(6, dtype=torch.bool),
        "final_values": final_values,
        "is_valid": torch.ones(6, dtype=torch.bool),
    } | changes
    steps = {name: series.view(1, 1, -1)[..., :length] for name, series in steps.items()}
    _, terms = compute_terms(loss, outputs, Batch(observations=torch.empty(0), **steps))
    return torch.autograd.grad(length * terms.total, outputs, materialize_grads=True)


@pytest.mark.parametrize("loss", OBJECTIVES)
@pytest.mark.parametrize("valid_count", [0, 4])
def test_failed_steps_have_the_effect_of_ending_the_segment_before_them(loss, valid_count):
    is_valid = torch.arange(6) < valid_count
    actual = compute_random_gradients(loss, 6, is_valid=is_valid, is_reset=~is_valid)
    assert not any(gradient[:, :, valid_count:].any() for gradient in actual)
    if valid_count:
        for gradient, expected in zip(actual, compute_random_gradients(loss, 4), strict=True):
            torch.testing.assert_close(gradient[:, :, :5], expected)


@pytest.mark.parametrize("loss", OBJECTIVES)
def test_truncation_equals_termination_with_the_final_value_added_to_the_reward(loss):
    is_reset, final_values = torch.tensor([0, 1, 1, 0, 0, 1]).bool(), torch.arange(6.0)
    common = {"is_reset": is_reset, "final_values": final_values}
    truncated = compute_random_gradients(loss, 6, rewards=torch.ones(6), **common)
    terminated = compute_random_gradients(
        loss, 6, rewards=1 + 0.9 * final_values * is_reset, discounts=0.9 * ~is_reset, **common
    )
    torch.testing.assert_close(truncated, terminated)
