"""The experiments' tasks, baselines and scores, without Ray."""

import copy
import math

import numpy as np
import pooch
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from scipy import linalg, spatial, stats
from torch import nn
from torch.nn.functional import cross_entropy

from tests.experiments import ALL_TRIALS, make_tiny_data, make_tiny_spec
from ugp.whathow.experiments import image_scores
from ugp.whathow.experiments.chunks import run_chunk
from ugp.whathow.experiments.gaussians import compute_mode_coverage, get_mode_centres
from ugp.whathow.experiments.inception import Inception
from ugp.whathow.experiments.mnist import MnistTrial
from ugp.whathow.experiments.networks import Vae
from ugp.whathow.experiments.progress import TrialProgress


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def make_mnist_trial(experiment, method, **overrides):
    spec = make_tiny_spec(experiment, method, precision="float32", **overrides)
    return MnistTrial(spec, make_tiny_data(experiment), "cpu")


@pytest.mark.parametrize(
    ("experiment", "method"),
    [pair for pair in ALL_TRIALS if "permuted" not in pair[0]],
)
def test_result_is_independent_of_chunk_boundaries(experiment, method):
    spec = make_tiny_spec(experiment, method, iterations=52 if experiment == "cifar10" else 6)
    data, chunked, chunk_count = make_tiny_data(experiment), TrialProgress(), 0
    uninterrupted = run_chunk(spec, data, TrialProgress(), math.inf, "cpu")
    while not chunked.has_ended:
        chunked, chunk_count = run_chunk(spec, data, chunked, 0, "cpu"), chunk_count + 1
    assert chunk_count > 1 and uninterrupted.scores
    assert (chunked.scores, chunked.curve) == (uninterrupted.scores, uninterrupted.curve)
    np.testing.assert_equal(chunked.arrays, uninterrupted.arrays)


@pytest.mark.parametrize(
    ("experiment", "method", "overrides"),
    [
        ("sine", "sgd", {"rate": 1e6}),
        ("split", "none", {"rate": 1e9}),
        ("sine", "whathow", {"inner_rate": 1e6}),
        ("split", "bgd", {"mean_rate": 1e30}),
        ("gaussians", "gan", {"generator_rate": 1e30}),
    ],
)
def test_diverged_trial_has_no_scores(experiment, method, overrides):
    spec = make_tiny_spec(experiment, method, **overrides)
    ended = run_chunk(spec, make_tiny_data(experiment), TrialProgress(), math.inf, "cpu")
    assert ended.scores is None and "at step" in ended.diverged


def test_task_transforms_change_only_labels_pixels_or_subset():
    data = make_tiny_data("split")
    images, digits = torch.tensor(data["t10k-images"]).flatten(1) / 255, data["t10k-labels"]
    relabelled = [task.get_first() for task in make_mnist_trial("label-permuted", "none").test_sets]
    for inputs, labels in relabelled:
        assert inputs.equal(images)
        assert len({*zip(digits, labels.tolist(), strict=True)}) == len({*labels.tolist()}) > 8
    assert not relabelled[0][1].equal(relabelled[1][1])

    permuted = [task.get_first() for task in make_mnist_trial("permuted", "none").test_sets]
    for inputs, labels in permuted:
        assert inputs.shape[1] == 1024 and labels.tolist() == digits.tolist()
        assert inputs.sum(1).equal(images.sum(1))
    assert not permuted[0][0].equal(permuted[1][0])

    for index, task in enumerate(make_mnist_trial("split", "none", seed=0).test_sets):
        inputs, labels = task.get_first()
        assert inputs.equal(images[digits // 2 == index])
        assert labels.tolist() == (digits[digits // 2 == index] % 2).tolist()


def test_validation_split_partitions_training_images():
    trial = make_mnist_trial("label-permuted", "none", validation=True)
    images = make_tiny_data("split")
    parts = [trial.train_sets[0].images, trial.test_sets[0].images]
    assert torch.cat(parts).tolist() == images["train-images"].reshape(-1, 784).tolist()


def flatten_tensors(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors]).double()


def get_penalty_gradient(learner):
    gradients = {
        name: torch.zeros_like(parameter) for name, parameter in learner.parameters.items()
    }
    learner.penalty.add_gradient(gradients)
    return flatten_tensors(gradients.values())


@pytest.mark.parametrize("method", ["ewc", "online-ewc"])
def test_ewc_penalty_gradient_matches_definition(method):
    learner = make_mnist_trial("permuted", method, strength=3, decay=0.5).learner
    model, anchors = learner.model, []
    for _ in range(3):
        for _ in range(3):
            learner.learn(inputs := torch.randn(4, 1024), torch.randint(10, (4,)))
        losses = cross_entropy(logits := model(inputs), logits.argmax(1), reduction="none")
        gradients = [
            torch.autograd.grad(loss, model.parameters(), retain_graph=True) for loss in losses
        ]
        anchors.append(
            (
                sum(flatten_tensors(gradient) ** 2 for gradient in gradients) / 4,
                flatten_tensors(model.parameters()),
            )
        )
        learner.end_task(inputs)
    nn.utils.vector_to_parameters((current := anchors[0][1] + 0.01).float(), model.parameters())
    expected = sum(3 * fisher * (current - anchor) for fisher, anchor in anchors)
    if method == "online-ewc":
        expected = (
            3 * (anchors[0][0] / 4 + anchors[1][0] / 2 + anchors[2][0]) * (current - anchors[2][1])
        )
    torch.testing.assert_close(get_penalty_gradient(learner), expected, rtol=1e-3, atol=1e-8)


def test_si_importance_matches_path_integral():
    learner = make_mnist_trial("split", "si", strength=3).learner
    model, path = learner.model, 0
    start = flatten_tensors(model.parameters())
    for _ in range(4):
        inputs, labels = torch.rand(4, 784), torch.randint(2, (4,))
        before = flatten_tensors(model.parameters())
        gradient = flatten_tensors(
            torch.autograd.grad(cross_entropy(model(inputs), labels), model.parameters())
        )
        learner.learn(inputs, labels)
        path -= gradient * (flatten_tensors(model.parameters()) - before)
    learner.end_task(inputs)
    end = flatten_tensors(model.parameters())
    nn.utils.vector_to_parameters((end + 1).float(), model.parameters())
    expected = 2 * 3 * path / ((end - start) ** 2 + 0.1)
    torch.testing.assert_close(get_penalty_gradient(learner), expected, rtol=1e-3, atol=1e-8)


@pytest.mark.parametrize("method", ["lwf", "dgr", "dgr-distill"])
def test_replay_weight_is_two_thirds_on_third_task(method):
    learner = make_mnist_trial("label-permuted", method, rate=0.05).learner
    model, inputs, labels = learner.model, torch.rand(8, 784), torch.randint(10, (8,))
    for _ in range(2):
        learner.end_task(inputs)
        teacher = copy.deepcopy(model)
        learner.learn(inputs, labels)
    replayed = inputs if method == "lwf" else torch.rand(8, 784)
    logits, teacher_logits = model(replayed), teacher(replayed)
    kl = stats.entropy(
        *((x.detach().double() / 2).softmax(1) for x in (teacher_logits, logits)), axis=1
    )
    replay = (
        cross_entropy(logits, teacher_logits.argmax(1)).item() if method == "dgr" else 4 * kl.mean()
    )
    expected = cross_entropy(model(inputs), labels).item() / 3 + 2 / 3 * replay
    batch_inputs = inputs if method == "lwf" else torch.cat([inputs, replayed])
    assert learner.loss(model, batch_inputs, labels).item() == pytest.approx(expected, rel=1e-4)


def test_vae_loss_is_negative_elbo_per_pixel():
    vae, images = Vae(6, 5, use_bfloat16=False), torch.rand(3, 6).round()
    mean, log_variance = vae.encoder(images).chunk(2, 1)
    posterior = torch.distributions.Normal(mean, (log_variance / 2).exp())
    torch.manual_seed(1)
    pixels = torch.distributions.Bernoulli(logits=vae.decoder(posterior.rsample()))
    divergence = torch.distributions.kl_divergence(posterior, torch.distributions.Normal(0, 1))
    torch.manual_seed(1)
    torch.testing.assert_close(
        vae(images), (divergence.sum(1) - pixels.log_prob(images).sum(1)) / 6
    )


def test_mode_coverage_applies_distance_and_fraction_thresholds():
    ring = get_mode_centres()
    assert len(ring.round(decimals=3).unique(dim=0)) == 8
    points = torch.cat([ring[:3].repeat(100, 1) + 0.04, ring[3:4], ring[4:5].repeat(99, 1) + 0.05])
    assert compute_mode_coverage(points) == {"modes": 3, "good_share": pytest.approx(75.25)}


histograms = st.lists(st.integers(1, 300), min_size=4, max_size=4).map(torch.tensor)


@given(histograms, histograms)
def test_ndb_and_jsd_agree_with_scipy(counts, reference):
    tables = [
        [[a, counts.sum() - a], [b, reference.sum() - b]]
        for a, b in zip(counts, reference, strict=True)
    ]
    expected = sum(stats.chi2_contingency(t, correction=False).pvalue < 0.05 for t in tables)
    assert image_scores.count_different_bins(counts, reference) == expected
    distance = spatial.distance.jensenshannon(counts, reference)
    assert image_scores.compute_jsd(counts, reference) == pytest.approx(distance**2, abs=1e-12)


def test_ndb_is_low_for_held_out_data_and_high_for_collapsed_data():
    real, held_out = torch.randn(2, 10_000, 24)
    bins = image_scores.KMeansBins(real, 200)
    expected = bins.count_images(real)
    assert 3 <= image_scores.count_different_bins(bins.count_images(held_out), expected) <= 18
    assert image_scores.count_different_bins(bins.count_images(held_out.abs()), expected) > 150


def test_fid_matches_sqrtm_and_inception_score_reaches_bounds():
    features, reference = (torch.randn(50, 6) @ torch.randn(6, 6) + shift for shift in (0, 1))
    covariance, reference_covariance = np.cov(features.T), np.cov(reference.T)
    expected = (features - reference).mean(0).square().sum().item()
    expected += np.trace(
        covariance + reference_covariance - 2 * linalg.sqrtm(covariance @ reference_covariance)
    ).real
    assert image_scores.compute_fid(features, reference) == pytest.approx(expected)
    assert image_scores.compute_fid(features[:3], features[:3] + 2) == pytest.approx(24, rel=1e-5)
    assert image_scores.compute_inception_score(50 * torch.eye(7).repeat(10, 1)) == pytest.approx(7)
    assert image_scores.compute_inception_score(torch.randn(7).repeat(70, 1)) == pytest.approx(1)


def test_inception_logits_match_timm():
    if not (path := pooch.os_cache("ugp") / "inception_v3.tv_in1k.safetensors").exists():
        pytest.skip("needs the weights that `ugp whathow cifar10` downloads")
    images = (torch.arange(2 * 3 * 32 * 32).reshape(2, 3, 32, 32) ** 1.5 / 40).sin()
    features, logits = Inception(load_file(path), torch.float32)(images)
    expected = torch.tensor([[1.0537, 1.8659, -1.7173], [0.1842, 0.7467, -1.5895]])  # timm 1.1.0
    torch.testing.assert_close(logits[:, :3], expected, atol=5e-3, rtol=0)
    assert features.shape == (2, 2048)
