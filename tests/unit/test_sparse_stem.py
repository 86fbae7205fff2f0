"""The sparse stem, against PyTorch's 8×8 convolution of stride 4."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from tests.learners import make_pair
from ugp.models import encoders
from ugp.models.sparse_stem import convolve_patches, extract_patches


def draw_sequence(rng, count, size):
    """Return sparse int8 images, most of which differ from their predecessor in a few pixels."""
    images = np.zeros((count, 4, size, size), np.int8)
    for index, image in enumerate(images):
        is_new = index == 0 or rng.random() < 0.3
        image[:] = 0 if is_new else images[index - 1]
        is_changed = rng.random(image.shape) < (0.04 if is_new else 0.01)
        image[is_changed] = rng.integers(-128, 128, is_changed.sum())
    return images


@given(seed=st.integers(0, 2**32), count=st.integers(1, 9), size=st.sampled_from([24, 84, 88]))
def test_outputs_and_gradients_match_the_dense_convolution(seed, count, size):
    images = draw_sequence(np.random.default_rng(seed), count, size)
    generator = torch.Generator().manual_seed(seed)
    weight = (torch.randn(5, 64, 2, 2, generator=generator) / 100).requires_grad_()
    bias = torch.randn(5, generator=generator, requires_grad=True)
    kernel = weight.view(5, 4, 4, 4, 2, 2).permute(0, 1, 4, 2, 5, 3).reshape(5, 4, 8, 8)
    expected = functional.conv2d(torch.from_numpy(images).float(), kernel, bias, stride=4)
    actual = convolve_patches(extract_patches(images), weight, bias)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    upstream = torch.randn(expected.shape, generator=generator)
    gradients = (torch.autograd.grad(one, [weight, bias], upstream) for one in (actual, expected))
    torch.testing.assert_close(*gradients, atol=1e-2, rtol=1e-4)


def test_blank_images_give_the_bias():
    patches = extract_patches(np.zeros((2, 4, 84, 84), np.int8))
    outputs = convolve_patches(patches, torch.ones(3, 64, 2, 2), torch.arange(3.0))
    assert (outputs == torch.arange(3.0)[:, None, None]).all()


def test_a_repeated_dense_image_is_sparse_and_noise_is_not():
    noise = np.random.default_rng(0).integers(1, 128, (20, 4, 84, 84), np.int8)
    assert extract_patches(noise) is None
    assert extract_patches(noise[[0] * 20]).delta_indices == list(range(1, 20))


@pytest.mark.parametrize("game", ["Breakout", "Seaquest"])
def test_an_atari_update_uses_the_sparse_stem(game, monkeypatch):
    calls = []
    monkeypatch.setattr(
        encoders, "convolve_patches", lambda *args: calls.append(1) or convolve_patches(*args)
    )
    collector, learner = make_pair(tasks=[game], envs=2, precision="float32")
    while not learner.prepare_batch():
        learner.add_rollout(collector.collect(learner.get_weights()))
    assert not calls, "inference is dense"
    learner.update()
    assert calls == [1]
