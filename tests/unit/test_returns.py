"""The return estimators, against worked values and RLlib's V-trace."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ugp.objectives.returns import compute_discounted_sums, compute_q_lambda, compute_vtrace

TERMINATED = {"discounts": [0.5, 0.0, 0.5], "is_reset": [False, True, False]}
TRUNCATED = {"rewards": [1.0, 3.0, 2.0], "is_reset": [False, True, False]}
FAILED = {"is_valid": [True, False, True], "is_reset": [False, True, False]}
VALUES = torch.tensor([1.0, 2.0, 4.0, 8.0])


def make_batch(**changes):
    steps = {"rewards": [1.0, 0.0, 2.0], "discounts": [0.5] * 3, "is_valid": [True] * 3}
    steps |= {"is_reset": [False] * 3, "final_values": [10.0] * 3} | changes
    return SimpleNamespace(**{name: torch.tensor(series) for name, series in steps.items()})


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        # 2 + ½·8 = 6, then 0 + ½·6 = 3, then 1 + ½·3 = 2.5.
        ({}, [2.5, 3, 6]),
        # The episode terminates at the second step: 0, then 1 + ½·0.
        (TERMINATED, [1, 0, 6]),
        # It is truncated there, and its final observation has value 10: 3 + ½·10, then 1 + ½·8.
        (TRUNCATED, [5, 8, 6]),
        # The env fails at the second step, so the first bootstraps from its value: 1 + ½·2.
        (FAILED, [2, 2, 6]),
    ],
)
def test_on_policy_targets_are_n_step_returns(changes, expected):
    targets, _ = compute_vtrace(VALUES, make_batch(**changes), torch.ones(3), trace_decay=1)
    assert targets.tolist() == expected


def test_vtrace_weights_td_errors_by_clipped_importance_ratios():
    # The TD errors are 1, 0, 2. Backwards: ½·2 = 1; 0 + ½·1·1 = ½; ¼·(1 + ½·½) = 5/16.
    ratios = torch.tensor([0.25, 3.0, 0.5])
    targets, advantages = compute_vtrace(VALUES, make_batch(), ratios, trace_decay=1)
    assert targets.tolist() == [1 + 5 / 16, 2.5, 5]
    assert advantages.tolist() == [1.25, 0.5, 2]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        # G = r + γ·(V' + λ·(G' − Q')), with Q = 1.5, 1, 5.
        # 2 + ½·8 = 6; ½·(4 + ½·(6 − 5)) = 2.25; 1 + ½·(2 + ½·(2.25 − 1)) = 2.3125.
        ({}, [2.3125, 2.25, 6]),
        (TERMINATED, [1.75, 0, 6]),
        (TRUNCATED, [1 + 0.5 * (2 + 0.5 * (8 - 1)), 8, 6]),
        (FAILED, [2, 1, 6]),
    ],
)
def test_q_lambda_subtracts_the_advantages_of_later_actions(changes, expected):
    advantages = torch.tensor([0.5, -1.0, 1.0])
    targets = compute_q_lambda(VALUES, advantages, make_batch(**changes), trace_decay=0.5)
    assert targets.tolist() == expected


@given(st.integers(1, 40), st.integers(0, 2**32 - 1))
def test_discounted_sums_follow_their_recurrence(length, seed):
    terms, factors = np.random.default_rng(seed).uniform(-1, 1, (2, length))
    expected = [0.0]
    for term, factor in zip(terms[::-1], factors[::-1], strict=True):
        expected.insert(0, term + factor * expected[0])
    sums = compute_discounted_sums(torch.tensor(terms), torch.tensor(factors))
    np.testing.assert_allclose(sums, expected[:-1], atol=1e-12)


@given(st.integers(1, 25), st.integers(0, 2**32 - 1))
def test_vtrace_matches_rllib(length, seed):
    from ray.rllib.algorithms.impala.torch.vtrace_torch_v2 import vtrace_torch

    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(3, length + 1, generator=generator)
    rewards, log_ratios, noise = torch.randn(3, 3, length, generator=generator)
    discounts = 0.9 * (noise < 1)
    expected_targets, expected_advantages = vtrace_torch(
        target_action_log_probs=log_ratios.T,
        behaviour_action_log_probs=torch.zeros(length, 3),
        discounts=discounts.T,
        rewards=rewards.T,
        values=values[:, :-1].T,
        bootstrap_values=values[:, -1],
    )
    batch = SimpleNamespace(
        rewards=rewards,
        discounts=discounts,
        is_valid=torch.tensor(True),
        is_reset=discounts == 0,
        final_values=rewards,
    )
    targets, advantages = compute_vtrace(values, batch, log_ratios.exp(), trace_decay=1)
    torch.testing.assert_close(targets, expected_targets.T)
    torch.testing.assert_close(advantages * log_ratios.exp().clamp(max=1), expected_advantages.T)
