"""The agent's network, against plain PyTorch layers."""

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from tests.learners import make_settings
from ugp.models.encoders import TRUNKS
from ugp.objectives.registry import build_agent
from ugp.sampling.predictor import Predictor
from ugp_envs.spec import TaskSpec

ACTION_COUNTS = {"Catch": 3, "Pong": 6, "Seaquest": 18}
SPECS = {task: TaskSpec(count) for task, count in ACTION_COUNTS.items()}
TASKS = list(ACTION_COUNTS)


def draw_images(task_count, count, seed=0):
    shape, generator = (task_count, count, 4, 84, 84), torch.Generator().manual_seed(seed)
    return torch.randint(256, shape, dtype=torch.uint8, generator=generator)


def make_agent(**changes):
    torch.manual_seed(0)
    return build_agent(make_settings(**changes, precision="float32"), SPECS)


@pytest.mark.parametrize("trunk", [name for name in TRUNKS if name != "mlp"])
@pytest.mark.parametrize("task", range(3))
def test_a_task_trains_the_trunk_and_its_own_heads_only(trunk, task):
    agent = make_agent(trunk=trunk)
    outputs = agent(draw_images(3, 2), TASKS)
    (outputs.preferences[task].square().sum(-1) + outputs.values[task]).sum().backward()
    for name, parameter in agent.named_parameters():
        assert parameter.grad.any() == name.startswith(("trunk", f"heads.{TASKS[task]}")), name


@given(order=st.permutations(TASKS), loss=st.sampled_from(["advantage", "vtrace"]))
def test_a_task_has_the_same_outputs_in_any_batch(order, loss):
    agent, images = make_agent(loss=loss), draw_images(3, 2)
    batched = agent(images, order)
    for k, task in enumerate(order):
        alone, policy = agent(images[k : k + 1], [task]), batched.logits[k].softmax(-1)
        assert not policy[:, ACTION_COUNTS[task] :].any()
        torch.testing.assert_close(
            policy[:, : ACTION_COUNTS[task]], alone.logits[0].softmax(-1), atol=1e-4, rtol=0
        )
        torch.testing.assert_close(batched.values[k], alone.values[0])


def test_the_paper_preset_is_ga3cs_network():
    agent, images = make_agent(preset="paper"), draw_images(1, 3)
    stem, second, dense = (
        layer for layer in agent.trunk if isinstance(layer, nn.Conv2d | nn.Linear)
    )
    # The stem's inputs are (frame, row, column) within each of 2×2 blocks.
    kernel = stem.weight.view(16, 4, 4, 4, 2, 2).permute(0, 1, 4, 2, 5, 3).reshape(16, 4, 8, 8)
    maps = functional.conv2d(images[0] / 128 - 1, kernel, stem.bias, stride=4, padding=2).relu()
    maps = functional.conv2d(functional.pad(maps, (1, 2, 1, 2)), second.weight, second.bias, 2)
    assert maps.shape[1:] == (32, 11, 11) and dense.out_features == 256
    features = dense(maps.relu().permute(0, 2, 3, 1).flatten(1)).relu()
    outputs, heads = agent(images, ["Pong"]), agent.get_heads("Pong")
    torch.testing.assert_close(outputs.logits[0], heads.policy(features))
    torch.testing.assert_close(outputs.values[0], heads.value(features)[:, 0])


def test_the_nature_trunk_has_dqns_parameters():
    layers = (
        layer for layer in make_agent(trunk="nature").trunk if not isinstance(layer, nn.LayerNorm)
    )
    count = sum(parameter.numel() for layer in layers for parameter in layer.parameters())
    assert count == (256 + 1) * 32 + (512 + 1) * 64 + (576 + 1) * 64 + (3136 + 1) * 512


@given(background=st.integers(0, 255), pixel=st.integers(0, 255))
@example(background=0, pixel=255)
@example(background=255, pixel=0)
def test_the_trunk_input_is_the_pixel_minus_its_background(background, pixel):
    agent, captured = make_agent(), []
    agent.get_heads("Pong").background.fill_(background)
    agent.trunk.register_forward_pre_hook(lambda _, inputs: captured.append(inputs[0]))
    agent(torch.full((1, 1, 4, 84, 84), pixel, dtype=torch.uint8), ["Pong"])
    expected = min(max(pixel - background, -64), 64) + pixel // 4 - background // 4
    assert captured[0].unique().tolist() == [expected]


def test_the_predictor_samples_from_the_policy():
    agent, policy = make_agent(preset="paper"), torch.tensor([0.45, 0.4, 0.15])
    agent.get_heads("Catch").policy.weight.data.zero_()
    agent.get_heads("Catch").policy.bias.data = policy.log()
    predictor = Predictor(agent, ["Catch", "Pong"])
    prediction = predictor.predict(
        np.zeros((2, 1500, 4, 84, 84), np.uint8), np.zeros((2, 1500, 0), np.float32)
    )
    actions = prediction.get_actions(TaskSpec(6))[0]
    assert np.bincount(actions, minlength=3) / 1500 == pytest.approx([0.45, 0.4, 0.15], abs=0.04)
    np.testing.assert_allclose(prediction.log_probs[0], policy.log().numpy()[actions], atol=1e-5)


@pytest.mark.parametrize("worst", [-3.0, -1000.0])
def test_one_very_bad_action_does_not_flatten_the_policy_over_the_others(worst):
    agent = make_agent(temperature=0.25, epsilon=0.06)
    agent.get_heads("Pong").policy.weight.data.zero_()
    advantages = torch.tensor([0, -1, -2, worst, -0.5, -2.5])  # the median gap is 2
    agent.get_heads("Pong").policy.bias.data = advantages
    policy = agent(draw_images(2, 1), ["Pong", "Seaquest"]).logits[0, 0].softmax(-1)
    torch.testing.assert_close(policy[:6], 0.94 * (2 * advantages).softmax(-1) + 0.01)
