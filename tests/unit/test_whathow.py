"""`WhatHow` against a float64 reference of Algorithm 1, and on arbitrary modules."""

import copy
import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch import nn

from benchmarks.processes import CHECKOUT
from ugp.errors import DivergedError
from ugp.whathow.algorithm import WhatHow
from ugp.whathow.experiments.learners import BgdLearner
from ugp.whathow.experiments.settings import TrialSettings
from ugp.whathow.posterior import Posterior, compute_next_sigma

HYPERPARAMETERS = {"inner_rate": 0.1, "sigma": 0.3, "mean_rate": 4.0, "sigma_rate": 7.0}
parametrize_vectorised = pytest.mark.parametrize("vectorised", [True, False])


def compute_mse(f, x, y):
    return (f(x) - y).square().mean()


def make_learner(model, **overrides):
    return WhatHow(
        model, compute_mse, **HYPERPARAMETERS | {"inner_steps": 3, "samples": 4} | overrides
    )


def snapshot_state(learner):
    return {name: tensor.tolist() for name, tensor in learner.state_dict().items()}


def record_noise(monkeypatch):
    recorded, sample_noise = [], Posterior._sample_noise

    def sample_and_record(posterior, count):
        recorded.extend(noise := sample_noise(posterior, count))
        return noise

    monkeypatch.setattr(Posterior, "_sample_noise", sample_and_record)
    return recorded


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@parametrize_vectorised
@pytest.mark.parametrize("max_norm", [0, 1.0])
def test_learn_matches_float64_algorithm_1(monkeypatch, vectorised, max_norm):
    model = nn.Linear(2, 1)
    learner = make_learner(model, vectorised=vectorised, max_gradient_norm=max_norm)
    recorded = record_noise(monkeypatch)
    mu, sigma = np.float64([*model.weight[0].tolist(), model.bias.item()]), np.full(3, 0.3)

    def run_inner_loop(theta, x, y):
        x = np.column_stack([x.double(), np.ones(len(x))])
        for _ in range(3):
            gradient = 2 * x.T @ (x @ theta - y.double().numpy()[:, 0]) / len(x)
            theta = theta - 0.1 * gradient * min(1, (max_norm or np.inf) / np.linalg.norm(gradient))
        return theta

    for _ in range(4):
        x, y = torch.randn(8, 2), torch.randn(8, 1)
        task, theta = learner.learn(x, y), run_inner_loop(mu, x, y)
        noises = [noise.double().numpy() for noise in recorded[-4:]]
        terms = [e * (e * sigma + mu - run_inner_loop(e * sigma + mu, x, y)) for e in noises]
        delta_mu, delta_sigma = 4 * (mu - theta), 7 * np.mean(terms, 0)
        mu = mu - sigma**2 * delta_mu
        sigma = sigma * np.sqrt(1 + (sigma * delta_sigma / 2) ** 2) - sigma**2 * delta_sigma / 2
        assert learner.how(task)(torch.ones(2)).item() == pytest.approx(theta.sum(), abs=1e-5)
        assert [*model.weight[0].tolist(), model.bias.item()] == pytest.approx(mu, abs=1e-5)
        assert learner.sigma.tolist() == pytest.approx(sigma, rel=1e-4)


def test_bgd_matches_float64_update(monkeypatch):
    model, recorded = nn.Linear(2, 1, bias=False), record_noise(monkeypatch)
    settings = TrialSettings(sigma=0.3, mean_rate=2, sigma_rate=5, samples=3, capped=False)
    learner, mu = (
        BgdLearner(model, compute_mse, settings),
        model.weight[0].detach().double().numpy(),
    )
    x, y = torch.randn(8, 2), torch.randn(8, 1)
    learner.learn(x, y)
    x, y, noise = x.double().numpy(), y.double().numpy(), torch.stack(recorded).double().numpy()
    gradients = 2 * (x @ (mu + 0.3 * noise).T - y).T @ x / len(x)
    delta = 5 * (gradients * noise).mean(0)
    sigma = 0.3 * np.sqrt(1 + (0.3 * delta / 2) ** 2) - 0.3**2 * delta / 2
    assert model.weight[0].tolist() == pytest.approx(mu - 0.3**2 * 2 * gradients.mean(0), abs=1e-6)
    assert learner.posterior.sigma.tolist() == pytest.approx(sigma, rel=1e-5)


@given(st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), max_size=20))
def test_sigma_stays_positive_and_finite(deltas):
    sigma = torch.tensor([1e-3, 0.05, 10])
    for delta in deltas:
        sigma = compute_next_sigma(sigma, torch.tensor(delta))
        assert (sigma.square() > 0).all() and sigma.square().isfinite().all()


def test_noise_is_standard_normal_and_uncorrelated():
    noise = torch.stack(make_learner(nn.Linear(19, 2))._sample_noise(20_000)).double()
    assert stats.kstest(noise[:, 7], "norm").pvalue > 0.01
    pairs = torch.cat([noise[1:], noise[:-1]], 1)
    torch.testing.assert_close(pairs.T.cov(), torch.eye(80).double(), atol=0.04, rtol=0)


def test_capped_sigma_is_clamped_to_initial_value():
    uncapped, capped = (make_learner(nn.Linear(8, 4), capped=flag) for flag in (False, True))
    x, y = torch.randn(8, 8), torch.randn(8, 4)
    capped.load_state_dict(uncapped.state_dict())
    for learner in (uncapped, capped):
        torch.manual_seed(1)
        learner.learn(x, y)
    assert uncapped.sigma.min() < 0.3 < uncapped.sigma.max()
    assert capped.sigma.equal(uncapped.sigma.clamp(max=0.3))


def test_large_sigma_update_avoids_cancellation():
    assert compute_next_sigma(torch.ones(1), torch.tensor([2e5])).item() == pytest.approx(1 / 2e5)


@parametrize_vectorised
def test_what_matches_sgd_and_only_learn_updates_buffers(vectorised):
    model = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
    reference, learner = copy.deepcopy(model), make_learner(model, vectorised=vectorised)
    x, y, before = 5 + torch.randn(16, 2), torch.randn(16, 1), snapshot_state(learner)
    for _ in range(3):
        gradients = torch.autograd.grad(compute_mse(reference, x, y), reference.parameters())
        for parameter, gradient in zip(reference.parameters(), gradients, strict=True):
            parameter.data -= 0.1 * gradient
    with torch.no_grad():
        torch.testing.assert_close(learner.what(x, y), dict(reference.state_dict()))
    assert snapshot_state(learner) == before
    torch.testing.assert_close(learner.learn(x, y), dict(reference.state_dict()))
    torch.testing.assert_close(model[1].running_mean, reference[1].running_mean)


class IrregularModel(nn.Module):
    """Has an LSTM, dropout, a data-dependent branch, and tied, frozen and unused parameters."""

    def __init__(self):
        super().__init__()
        self.frozen, self.unused = nn.Linear(2, 2).requires_grad_(False), nn.Linear(1, 1)
        self.lstm, self.first, self.second = nn.LSTM(2, 2), nn.Linear(2, 2), nn.Linear(2, 2)
        self.second.weight = self.first.weight

    def forward(self, x):
        hidden = nn.functional.dropout(self.first(self.lstm(self.frozen(x))[0]), 0.1)
        return self.second(hidden if hidden.sum() > 0 else -hidden)


def test_learn_updates_only_trainable_used_parameters():
    learner = make_learner(IrregularModel())
    before = snapshot_state(learner)
    learner.learn(torch.randn(8, 2), torch.randn(8, 2))
    unchanged = {name for name, values in snapshot_state(learner).items() if values == before[name]}
    assert {name.split(".")[1] for name in unchanged} == {"frozen", "unused"} and len(
        unchanged
    ) == 4


def test_loaded_state_dict_gives_identical_update(tmp_path):
    saved, loaded = make_learner(nn.Linear(2, 1)), make_learner(nn.Linear(2, 1))
    x, y = torch.randn(8, 2), torch.randn(8, 1)
    saved.learn(x, y)
    torch.save(saved.state_dict(), tmp_path / "state")
    loaded.load_state_dict(torch.load(tmp_path / "state"))
    for learner in (saved, loaded):
        torch.manual_seed(1)
        learner.learn(x, y)
    assert snapshot_state(saved) == snapshot_state(loaded)


@parametrize_vectorised
def test_divergence_raises_and_leaves_state_unchanged(vectorised):
    learner = make_learner(nn.Linear(2, 1), inner_rate=1e20, vectorised=vectorised)
    before = snapshot_state(learner)
    with pytest.raises(DivergedError):
        learner.learn(torch.randn(8, 2), torch.randn(8, 1))
    assert snapshot_state(learner) == before


def test_how_propagates_gradients_to_inputs_only():
    learner = make_learner(nn.Linear(2, 1))
    context, inputs = (torch.randn(8, 2, requires_grad=True) for _ in range(2))
    task = learner.learn(context, torch.randn(8, 1))
    learner.how(task)(inputs).sum().backward()
    torch.testing.assert_close(inputs.grad, task["weight"].expand(8, 2))
    assert context.grad is None and learner.model.weight.grad is None


@pytest.mark.parametrize("overrides", [{"sigma": 0}, {"samples": 0}, {"sigma_rate": float("nan")}])
def test_invalid_argument_error_names_the_argument(overrides):
    with pytest.raises(ValueError, match=next(iter(overrides))):
        make_learner(nn.Linear(2, 1), **overrides)


def test_documented_examples_learn():
    page, namespace = (CHECKOUT / "docs" / "what-and-how.md").read_text(), {}
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(example, namespace)
    learner, x = namespace["learner"], torch.randn(500, 1)
    untrained = copy.deepcopy(learner)
    for layer in untrained.model[::2]:
        layer.reset_parameters()

    def compute_error(candidate):
        tasks = [(candidate.what(x[:32], y[:32]), y) for y in (x.abs() + 2, x.abs() - 2)]
        return sum(compute_mse(candidate.how(task), x, y).item() for task, y in tasks) / 2

    assert compute_error(learner) < 0.5, "the best task-agnostic model has an MSE of 4"
    assert compute_error(learner) < 0.7 * compute_error(untrained)
    assert namespace["generator"](x).mean().item() == pytest.approx(3, abs=1), (
        "the initial mean is within ±1"
    )


def test_how_exposes_methods_and_submodules_with_the_adapted_weights():
    class Critic(nn.Module):
        def __init__(self):
            super().__init__()
            self.value = nn.Linear(1, 1, bias=False)
            nn.init.zeros_(self.value.weight)

        def get_value(self, inputs):
            return self.value(inputs)

    def compute_loss(model, inputs):
        return (model.get_value(inputs) - 2).square().sum()

    options = {"inner_rate": 0.25, "inner_steps": 1, "sigma": 0.1, "mean_rate": 1, "sigma_rate": 1}
    learner, inputs = WhatHow(model := Critic(), compute_loss, **options), torch.ones(1, 1)
    adapted = learner.how(learner.what(inputs))
    assert adapted.get_value(inputs) == adapted.value(inputs) == adapted.value.weight == 1
    assert model.get_value(inputs) == 0
    assert learner.how(learner.learn(inputs)).get_value(inputs) == 1
