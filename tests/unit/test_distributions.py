"""The action distributions, the GRU and SAC's loss, against PyTorch's own and plain loops."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import distributions as reference

from tests.learners import make_settings
from tests.space_envs import BoxEnv, NarrowBoxEnv, get_task_name
from ugp.config.resolution import probe_specs
from ugp.data.replay_buffer import Batch
from ugp.models.cores import GruCore
from ugp.models.distributions import Gaussian, SquashedGaussian
from ugp.objectives.registry import build_agent
from ugp.objectives.sac import SAC
from ugp_envs.spec import TaskSpec

SEEDS = st.integers(0, 1000)


def draw_gaussians(kind):
    """Return a distribution over two values, padded to three, and the same two as a `Normal`."""
    preferences = torch.randn(1, 5, 6).clamp(-1, 0.3)
    normal = reference.Normal(preferences[..., 0:4:2], preferences[..., 1:4:2].exp())
    return kind(preferences, torch.arange(6) < 4), reference.Independent(normal, 1)


@given(seed=SEEDS)
def test_a_padded_gaussian_equals_pytorchs(seed):
    torch.manual_seed(seed)
    (ours, theirs), (other, their_other) = draw_gaussians(Gaussian), draw_gaussians(Gaussian)
    actions, divergences = ours.sample(), reference.kl_divergence(theirs, their_other)
    torch.testing.assert_close(ours.log_prob(actions), theirs.log_prob(actions[..., :2]))
    torch.testing.assert_close(ours.entropy(), theirs.entropy())
    torch.testing.assert_close(other.compute_cloning_loss(ours.get_target()), divergences.mean())


@given(seed=SEEDS)
def test_a_squashed_gaussian_equals_pytorchs_tanh_transform(seed):
    torch.manual_seed(seed)
    ours, normal = draw_gaussians(SquashedGaussian)
    actions, log_probs = ours.sample_with_log_prob()
    theirs = reference.TransformedDistribution(normal, reference.TanhTransform())
    for actual in (log_probs, ours.log_prob(actions)):
        torch.testing.assert_close(actual, theirs.log_prob(actions[..., :2]), atol=0.02, rtol=0)


@given(sizes=st.lists(st.lists(st.integers(1, 4), min_size=1, max_size=3), min_size=1, max_size=3))
def test_composite_actions_of_any_sizes_share_a_batch(sizes):
    specs = {
        str(k): TaskSpec(sum(one), 2, "MultiDiscrete", tuple(one)) for k, one in enumerate(sizes)
    }
    agent = build_agent(make_settings(tasks="CartPole-v1", loss="ppo"), specs)
    heads = agent.stack_heads(list(specs))
    preferences = torch.randn(len(sizes), 4, heads.action_mask.shape[-1])
    policy = agent.build_distribution(preferences, heads.action_mask, heads)
    actions = policy.sample()
    for k, one in enumerate(sizes):
        parts = [
            reference.Categorical(logits=x) for x in preferences[k, :, : sum(one)].split(one, -1)
        ]
        log_probs = sum(part.log_prob(actions[k, :, d]) for d, part in enumerate(parts))
        torch.testing.assert_close(policy.log_prob(actions)[k], log_probs)
        torch.testing.assert_close(policy.entropy()[k], sum(part.entropy() for part in parts))


@given(seed=SEEDS, length=st.integers(1, 6))
def test_the_unrolled_gru_has_the_states_and_gradients_of_pytorchs_cell(seed, length):
    torch.manual_seed(seed)
    core, is_first = GruCore(3, 4).double(), torch.rand(2, length) < 0.3
    inputs = torch.randn(2, length, 3, dtype=torch.float64, requires_grad=True)
    initial, weights = torch.randn(2, 4).double(), torch.randn(2, length, 4).double()
    states = [initial]
    for t in range(length):
        states.append(core(inputs[:, t], states[-1] * ~is_first[:, t, None]))
    results = [
        (one, torch.autograd.grad((one * weights).sum(), [inputs, *core.parameters()]))
        for one in (core.unroll(inputs, is_first, initial), torch.stack(states[1:], 1))
    ]
    torch.testing.assert_close(*results)


def compute_q(critic, key, observation, action):
    """Evaluate both critics on one step, one layer at a time."""
    own, values = critic.tasks[key], []
    for twin in range(2):
        hidden = own.observation[twin] @ observation + own.action[twin] @ action
        hidden = hidden + own.input_bias[twin, 0]
        hidden = torch.layer_norm(hidden, hidden.shape).relu() @ critic.hidden[twin]
        hidden = torch.layer_norm(hidden + critic.hidden_bias[twin, 0], hidden.shape).relu()
        values.append(critic.OUTPUT_SCALE * (hidden @ own.output[twin] + own.output_bias[twin, 0]))
    return torch.cat(values)


@pytest.mark.parametrize("trace_decay", [0, 0.6])
def test_the_sac_loss_and_its_gradients_equal_a_loop_over_the_papers_equations(trace_decay):
    tasks = [get_task_name(BoxEnv), get_task_name(NarrowBoxEnv)]
    settings = make_settings(tasks=tasks, trace_decay=trace_decay)
    torch.manual_seed(0)
    agent = build_agent(settings, specs := probe_specs(settings))
    sac = SAC(agent, settings)
    for parameter in sac.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    flags = torch.ones(2, 1, 3, dtype=torch.bool)
    batch = Batch(
        observations=torch.randn(2, 1, 4, 1, 3),
        actions=torch.rand(2, 1, 3, 2),
        log_probs=torch.zeros(2, 1, 3),
        rewards=torch.randn(2, 1, 3),
        discounts=0.9 * flags,
        is_reset=~flags,
        final_values=torch.zeros(2, 1, 3),
        is_valid=flags,
    )
    preferences = (0.3 * torch.randn(2, 1, 4, 4)).requires_grad_()
    policy = SquashedGaussian(preferences, torch.arange(4) < torch.tensor([4, 2]).view(2, 1, 1, 1))
    torch.manual_seed(1)
    terms = sac.compute_loss(policy[:], torch.zeros(2, 1, 4), batch)
    torch.manual_seed(1)
    noise, critic_loss, policy_loss, alpha_loss = torch.randn(2, 1, 4, 2), 0, 0, 0
    for k, (key, spec) in enumerate(zip(sac.alphas, specs.values(), strict=True)):
        size, alpha = spec.action_count, sac.INITIAL_ALPHA * (3 * sac.alphas[key]).exp()
        observations = batch.observations[k, 0, :, 0, : spec.vector_size].asinh()
        mean, log_std = preferences[k, 0].view(4, 2, 2)[:, :size].unbind(-1)
        unsquashed = mean + log_std.exp() * noise[k, 0, :, :size]
        actions = unsquashed.tanh()
        log_probs = reference.Normal(mean, log_std.exp()).log_prob(unsquashed)
        log_probs = (log_probs - (1 - actions**2).log()).sum(-1)
        target = None
        for t in (2, 1, 0):
            next_q = compute_q(sac.target, key, observations[t + 1], actions[t + 1]).min()
            next_q = next_q if target is None else (1 - trace_decay) * next_q + trace_decay * target
            target = (batch.rewards[k, 0, t] + 0.9 * (next_q - alpha * log_probs[t + 1])).detach()
            taken_q = compute_q(sac.critic, key, observations[t], batch.actions[k, 0, t, :size])
            critic_loss += (taken_q - target).square().mean() / 3
            sampled_q = compute_q(sac.critic, key, observations[t], actions[t]).min()
            policy_loss += (alpha.detach() * log_probs[t] - sampled_q) / 3
            alpha_loss += -alpha.log() * (log_probs[t].detach() - size / 2) / 3
    assert terms.value_loss.sum().item() == pytest.approx(critic_loss.item(), rel=1e-4)
    assert terms.policy_loss.sum().item() == pytest.approx(policy_loss.item(), abs=1e-4)
    for loss, inputs in (
        (critic_loss, list(sac.critic.parameters())),
        (policy_loss, [preferences]),
        (alpha_loss, list(sac.alphas.parameters())),
    ):
        actual, expected = (
            torch.autograd.grad(one, inputs, retain_graph=True) for one in (terms.total.sum(), loss)
        )
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-3)
    before, weight = sac.target.hidden.clone(), sac.critic.hidden.detach()
    with torch.no_grad():
        sac.after_update()
    expected = before + settings.target_rate * (weight - before)
    np.testing.assert_allclose(sac.target.hidden, expected, atol=1e-6)
    assert math.isfinite(terms.entropy.sum())
