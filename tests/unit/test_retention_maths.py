"""The Fisher, the penalty, distillation and the reservoir, against independent values."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.learners import make_settings
from ugp.continual.distillation import compute_distillation_loss
from ugp.continual.ewc import EWC
from ugp.continual.fisher import compute_diagonal_fisher
from ugp.continual.penalty import QuadraticPenalty
from ugp.data.reservoir import OVERHEAD_BYTES, CompressedReservoir, Quota
from ugp.data.sequences import InputFormat
from ugp.objectives.registry import build_agent
from ugp_envs.spec import TaskSpec

UNLIMITED = Quota(10**6, 10**9)


def test_the_fisher_of_a_softmax_regression_has_its_closed_form():
    torch.manual_seed(0)
    weight, inputs = torch.randn(3, 4, requires_grad=True), torch.randn(50, 4)
    labels = torch.randint(3, (50,))
    samples = ((weight @ x).log_softmax(0)[y] for x, y in zip(inputs, labels, strict=True))
    errors = torch.eye(3)[labels] - (inputs @ weight.T).softmax(1)
    expected = errors.square().T @ inputs.square() / 50
    torch.testing.assert_close(compute_diagonal_fisher(samples, {"w": weight})["w"], expected)


def draw_images(count, seed=0):
    return np.random.default_rng(seed).integers(0, 60, (count, 4, 84, 84), np.uint8)


@pytest.mark.parametrize("recipe", [{"preset": "paper"}, {"epsilon": 0}], ids=["paper", "default"])
def test_ewcs_fisher_is_the_policys_expectation_of_squared_per_sample_gradients(recipe):
    torch.manual_seed(0)
    settings, counts = (
        make_settings(
            **recipe, precision="float32", source="earlier", retention="ewc", ewc_lambda=1
        ),
        {"Catch": 3, "CatchMirrored": 4},
    )
    agent = build_agent(settings, {task: TaskSpec(count) for task, count in counts.items()})
    for heads in agent.heads.values():
        heads.policy.bias.data += torch.arange(heads.policy.out_features) * ("preset" in recipe)
    images = {task: draw_images(2, seed) for seed, task in enumerate(counts)}

    expected = 0
    for task in counts:
        logits, _, preferences = agent(torch.from_numpy(images[task])[None], [task])
        if settings.loss == "advantage":
            ranked = preferences[0].detach().sort(descending=True).values
            gaps = ranked[:, :1] - ranked[:, counts[task] // 2, None]
            surrogate = preferences[0] / (settings.temperature * (gaps + gaps.mean()))
        else:
            surrogate = logits[0]
        probabilities, log_policy = logits[0].detach().softmax(-1), surrogate.log_softmax(-1)
        for probability, log_prob in zip(
            probabilities.flatten(), log_policy.flatten(), strict=True
        ):
            parts = torch.autograd.grad(log_prob, agent.trunk.parameters(), retain_graph=True)
            expected += probability * torch.cat([part.flatten() for part in parts]).square() / 4

    rng, method = np.random.default_rng(0), EWC(agent, settings, list(counts))
    reservoirs = {
        t: CompressedReservoir.sample(images[t].repeat(250, 0), UNLIMITED, rng) for t in counts
    }
    method.consolidate(reservoirs, rng)
    actual = [array.ravel() for name, array in method.state().items() if name.startswith("fisher")]
    assert (torch.tensor(np.concatenate(actual)) - expected).norm() < 0.15 * expected.norm()


def test_the_penalty_and_its_gradient():
    weight = torch.tensor([1.0, 2.0], requires_grad=True)
    penalty = QuadraticPenalty({"w": weight}, strength=100)
    penalty.set_anchor({"w": torch.tensor([0.5, 4.0])}, decay=0)
    weight.data += torch.tensor([2.0, -0.5])
    assert penalty.compute_loss().item() == 100 / 2 * (0.5 * 2**2 + 4 * 0.5**2)
    gradients = {"w": torch.ones(2)}
    penalty.add_gradient(gradients)
    assert gradients["w"].tolist() == [101, -199]
    assert torch.autograd.grad(penalty.compute_loss(), weight)[0].tolist() == [100, -200]


def test_anchoring_again_moves_the_anchor_and_decays_the_fisher():
    weight = torch.zeros(1)
    penalty = QuadraticPenalty({"w": weight}, strength=2)
    penalty.set_anchor({"w": torch.tensor([8.0])}, decay=0.5)
    weight += 3
    penalty.set_anchor({"w": torch.tensor([1.0])}, decay=0.5)
    weight += 2
    assert penalty.compute_loss().item() == (1 + 0.5 * 8) * 2**2


def test_distillation_is_the_divergence_from_the_teacher():
    teacher, student = torch.tensor([[0.75, 0.25]] * 2), torch.tensor([[0.5, 0.5], [0.75, 0.25]])
    expected = (0.75 * math.log(1.5) + 0.25 * math.log(0.5)) / 2
    assert compute_distillation_loss(student.log() + 7, teacher.log()).item() == pytest.approx(
        expected, 1e-5
    )


def make_indexed_images(count):
    images = np.zeros((count, 4, 84, 84), np.uint8)
    images[:, 0, 0, 0] = np.arange(count)
    for state in images:
        state[1, : state[0, 0, 0] % 5] = draw_images(1)[0, 0, : state[0, 0, 0] % 5]
    return images


def decompress_all(reservoir):
    layout = InputFormat(TaskSpec(1))
    return reservoir.decompress(np.arange(len(reservoir)), layout, layout.allocate(len(reservoir)))


@given(count=st.integers(1, 60), max_count=st.integers(1, 60), limit=st.integers(1000, 20_000))
def test_a_reservoir_keeps_distinct_intact_images_within_its_quota(count, max_count, limit):
    images = make_indexed_images(count)
    full = CompressedReservoir.sample(images, Quota(max_count, limit), np.random.default_rng(count))
    for reservoir, size in ((full, limit), (full.take_prefix(1000, OVERHEAD_BYTES), 1000)):
        actual = decompress_all(reservoir)
        np.testing.assert_array_equal(actual, images[actual[:, 0, 0, 0]])
        assert 1 <= len(set(actual[:, 0, 0, 0])) == len(reservoir) <= max_count
        assert reservoir.data.nbytes + OVERHEAD_BYTES * len(reservoir) <= size
    assert len(full) >= min(count, max_count, limit // 700 - 1)


def test_a_full_reservoir_is_a_uniform_sample():
    rng, images = np.random.default_rng(0), make_indexed_images(100)
    reservoirs = (
        CompressedReservoir.sample(images, Quota(20, 10**9), rng).take_prefix(4000, OVERHEAD_BYTES)
        for _ in range(60)
    )
    indices = np.concatenate([decompress_all(reservoir)[:, 0, 0, 0] for reservoir in reservoirs])
    assert np.histogram(indices, 4, (0, 100))[0] / len(indices) == pytest.approx(
        [0.25] * 4, abs=0.07
    )
