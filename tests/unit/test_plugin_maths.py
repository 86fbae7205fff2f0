"""The parts of the plug-ins, against independent values."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import ugp
from tests.learners import make_continued_pair, make_pair, make_settings, train
from ugp.config.resolution import resolve_continuation
from ugp.continual.consolidation import normalize_importances
from ugp.continual.path_integral import PathIntegral
from ugp.continual.penalty import QuadraticPenalty
from ugp.continual.registry import load_plugin_class
from ugp.data.reservoir import OVERHEAD_BYTES, CompressedReservoir, Quota, StreamingReservoir
from ugp.learning.diagnostics import compute_effective_rank
from ugp.models.hidden_layers import find_hidden_layers

ONE_UPDATE = {"envs": 1, "steps": 16, "batch_size": 16, "reuse": 1, "precision": "float32"}


class Configurable(ugp.Retention):
    count, rate, name, is_enabled, layers, table = 1, 0.5, "a", False, (1,), None


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("count=1e3", 1000),
        ("count=2.5", 2.5),
        ("rate = .25", 0.25),
        ("rate=2", 2.0),
        ("name=a=b", "a=b"),
        ("name=10", "10"),
        ("is_enabled=True", True),
        ("layers=[2, 3]", (2, 3)),
        ("table={a = 'b'}", {"a": "b"}),
    ],
)
def test_an_option_gets_the_type_of_its_attribute(text, expected):
    settings = make_settings(plasticity=f"{__name__}:Configurable", plasticity_options=text)
    value = getattr(load_plugin_class(settings, "plasticity"), text.split("=")[0].strip())
    assert (value, type(value)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("interval=0", "interval = 0 should be greater"),
        ("threshold=0,1", "threshold = 0,1 should be a valid number"),
        ("threshold=nan", "finite number"),
        ("loss=1", "no option loss; it has interval, threshold"),
    ],
)
def test_an_invalid_option_is_refused(text, message):
    with pytest.raises(ValueError, match=message):
        load_plugin_class(make_settings(plasticity="redo", plasticity_options=text), "plasticity")


def test_a_method_that_records_training_refuses_a_source_without_it():
    with pytest.raises(ugp.BadInputError, match="--retention si from the first phase on"):
        resolve_continuation({"source": "earlier", "retention": "si"}, make_settings(), {})


@given(st.floats(0, 1e6), st.floats(1e-5, 1))
def test_a_proximal_step_solves_its_implicit_equation(strength, step_size):
    weights = {"w": torch.tensor([1.0, -2.0, 3.0], dtype=torch.float64)}
    penalty = QuadraticPenalty(weights, strength)
    penalty.set_anchor({"w": torch.tensor([0.0, 1.0, 50.0])}, decay=0)
    before = weights["w"].add_(0.5).clone()
    penalty.apply_proximal_step(step_size)
    penalty.add_gradient(gradients := {"w": torch.zeros_like(before)})
    torch.testing.assert_close(weights["w"], before - step_size * gradients["w"])


def test_normalised_importances_have_mean_one_at_any_scale():
    for scale in (1e-38, 1, 1e30):
        importances = {"a": torch.tensor([1.0, 3.0]) * scale, "unused": torch.zeros(5)}
        torch.testing.assert_close(
            normalize_importances(importances)["a"], torch.tensor([0.5, 1.5])
        )


def test_the_path_integral_of_a_quadratic_is_its_decrease():
    weights, curvatures = torch.ones(2), torch.tensor([1.0, 4.0])
    path = PathIntegral({"w": weights})
    for _ in range(1000):
        path.begin_step()
        weights -= 1e-3 * (gradient := curvatures * weights)
        path.end_step([gradient])
    decrease = curvatures * (1 - weights**2) / 2
    expected = 2 * decrease / ((weights - 1) ** 2 + 0.1)
    actual = path.take_importances({"w": torch.ones(2)})["w"]
    torch.testing.assert_close(actual, expected, rtol=0.01, atol=0)


def test_mas_importances_are_mean_absolute_gradients():
    source = train(*make_pair(tasks=["CartPole-v1"], loss="vtrace", **ONE_UPDATE)).checkpoint
    options = {"tasks": ["Acrobot-v1"], "retention": "mas", "loss": "vtrace", "recall_steps": 4}
    _, learner = make_continued_pair(source, **options)
    rng, agent = np.random.default_rng(0), learner.agent
    observations = rng.normal(size=(6, 1, 4)).astype(np.float32)
    reservoir = CompressedReservoir.sample(observations, Quota(6, 10**6), rng)
    heads = agent.stack_heads(["CartPole-v1"])
    features = agent.encode(agent.normalize(torch.tensor(observations)[None], heads))
    policy = agent.get_heads("CartPole-v1").policy
    expected = (2 * policy(features) @ policy.weight * (features > 0)).abs().mean(0)
    importances = learner.retention.compute_importances("CartPole-v1", reservoir, rng)
    torch.testing.assert_close(importances["trunk.3.bias"], expected, rtol=1e-3, atol=1e-9)


@pytest.mark.parametrize(
    ("options", "resettable_count", "layer_count"),
    [
        ({"tasks": ["Catch"]}, 6, 6),
        ({"tasks": ["Catch"], "trunk": "paper", "layers": "ga3c"}, 3, 3),
        ({"tasks": ["Catch"], "trunk": "impala"}, 7, 16),  # not the residual streams
        ({"tasks": ["CartPole-v1"], "core": "gru"}, 1, 2),
    ],
)
def test_resetting_units_equals_silencing_them(options, resettable_count, layer_count):
    collector, learner = make_pair(**ONE_UPDATE, **options)
    train(collector, learner)
    context, agent = learner._context, learner.agent.eval()
    layers = [layer for layer in context.hidden_layers if layer.outgoing]
    assert (len(layers), len(context.hidden_layers)) == (resettable_count, layer_count)
    for layer in (layer for layer in layers if not isinstance(layer.module, nn.LayerNorm)):
        is_reset = torch.arange(layer.unit_count) % 3 == 0
        layer.module.bias.data[is_reset] = -1e6
        expected = agent(context.batch.inputs, context.tasks).values
        context.reset_units(layer, is_reset)
        assert layer.module.bias.min() > -1
        assert not context.optimizer.state[f"{layer.name}.weight/square"][is_reset].any()
        torch.testing.assert_close(agent(context.batch.inputs, context.tasks).values, expected)


def test_units_behind_another_nonlinearity_are_not_reset():
    network = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2), nn.ReLU())
    modules = dict(network.named_modules())
    first, second = find_hidden_layers(modules, lambda: network(torch.ones(1, 3)), ["head"])
    assert not first.outgoing and [one.name for one in second.outgoing] == ["head"]


def test_continual_backprop_replaces_the_least_useful_unit_at_its_rate():
    options = {"interval": 1, "maturity": 0, "replacement_rate": 1.5 / 128}
    collector, learner = make_pair(
        tasks=["CartPole-v1"],
        plasticity="continual-backprop",
        plasticity_options=options,
        **ONE_UPDATE,
    )
    biases = learner.agent.trunk[0].bias.data.fill_(9)
    biases[5] = -1e3
    assert train(collector, learner).scalars["plasticity/reset_units"] == 2
    assert (biases == 0).nonzero().tolist() == [[5]]


@pytest.mark.parametrize(
    ("method", "options"),
    [("l2-init", {"strength": 1000}), ("shrink-perturb", {"interval": 1, "fraction": 0.5})],
)
def test_a_weight_moves_halfway_to_its_initial_value(method, options):
    changes = {"plasticity": method, "plasticity_options": options, "learning_rate": 1e-3}
    collector, learner = make_pair(tasks=["CartPole-v1"], **changes, **ONE_UPDATE)
    gains = learner.agent.trunk[3].weight.data.fill_(3)
    train(collector, learner)
    torch.testing.assert_close(gains, torch.full_like(gains, 2), atol=1e-3, rtol=0)


def test_the_effective_rank():
    assert compute_effective_rank(torch.diag(torch.tensor([60, 39.5, 0.5]))) == 2
    assert compute_effective_rank(torch.zeros(3, 3)) == 0


def test_a_reservoir_that_is_saved_midway_samples_uniformly():
    rng, max_bytes = np.random.default_rng(0), 200 * (OVERHEAD_BYTES + 9)
    reservoir = StreamingReservoir(max_bytes)
    for index in range(4000):
        if index == 2000:
            arrays, reservoir = reservoir.get_arrays(), StreamingReservoir(max_bytes)
            reservoir.load_arrays(arrays)
        if (priority := rng.random()) >= reservoir.threshold:
            reservoir.add(priority, index.to_bytes(4))
    indices = {int.from_bytes(reservoir.draw(rng)) for _ in range(4000)}
    assert len(indices) == 200 and np.histogram([*indices], 4, (0, 4000))[0].min() > 30


class UnusualTrunk(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.attention = nn.TransformerEncoderLayer(16, 2, 8, batch_first=True)
        self.normalized = nn.utils.parametrizations.spectral_norm(nn.Linear(*shape, 8))
        self.offset, self.norm = nn.Linear(2, 8), nn.LayerNorm([8, 16])

    def forward(self, inputs):
        tokens = self.norm(self.attention(inputs.view(-1, 8, 16)))
        features = self.normalized(tokens.flatten(1)) + self.offset(input=torch.ones(2))
        return features / features.norm(dim=1, keepdim=True)


def test_an_unusual_trunk_is_measured_and_left_alone():
    options = {"plasticity": "redo", "plasticity_options": {"interval": 1, "threshold": 0}}
    pair = make_pair(
        tasks=["CartPole-v1"], trunk=f"{__name__}:UnusualTrunk", **options, **ONE_UPDATE
    )
    scalars = train(*pair).scalars
    assert scalars["network/effective_rank"] > 0 and scalars["plasticity/reset_units"] == 0
