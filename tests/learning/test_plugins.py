"""The plug-in interface, and every built-in method under every objective, with no cluster."""

import functools
from typing import get_args

import numpy as np
import pytest
import torch

import ugp
from tests.learners import (
    compute_probabilities,
    make_continued_pair,
    make_pair,
    make_plan,
    run_agent,
    train,
)
from tests.learning_envs import BatchNormTrunk, InvertedVectorCue, VectorCue, get_task_name
from tests.runs import STORED
from ugp.config.schema import FIRST_PHASE_METHODS, MethodName, PlasticityName
from ugp.learning.learner import Learner
from ugp.storage.checkpoint import Checkpoint
from ugp.storage.run_directory import load_agent_checkpoint
from ugp_envs.registry import make_env_batch

SMALL = {"envs": 2, "batch_size": 64, "reuse": 2, "replay_steps": 64, "steps": 256}
RECALL = {"recall_steps": 40, "fisher_states": 8}
# Two tasks in sequence, and the settings that they are trained with.
FAMILIES = {
    "images": (["Catch", "CatchMirrored"], {}),
    "vtrace": (["CartPole-v1", "Acrobot-v1"], {"loss": "vtrace"}),
    "gru": (["CartPole-v1", "Acrobot-v1"], {"loss": "ppo", "core": "gru"}),
    "sac": (["Pendulum-v1", "MountainCarContinuous-v0"], {}),
    "new encoder": (["CartPole-v1", "MiniGrid-Empty-5x5-v0"], {}),
}
FREQUENT = {
    "redo": {"interval": 4, "threshold": 0.5},
    "continual-backprop": {"interval": 2, "maturity": 0, "replacement_rate": 0.01},
    "shrink-perturb": {"interval": 2},
    "l2-init": {},
}
RETENTION_METHODS = ["clear-original", "l2", "mas", "packnet", "progress-compress", "si", "ewc"]


class ContradictoryCue(VectorCue):
    is_inverted = True


class RecordingPlugin(ugp.Retention):
    label = "unnamed"

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.calls = []

    def after_update(self):
        context = self.context
        count = context.optimizer.state["trunk.0.weight/count"].item()
        self.calls.append((self.label, context.tasks, context.batch.rewards.shape, count))

    def on_phase_end(self):
        self.agent.trunk[0].bias.fill_(self.context.progress)


@functools.cache
def train_first_phase(family, retention):
    tasks, options = FAMILIES[family]
    return train(*make_pair(tasks=tasks[:1], retention=retention, **SMALL, **options)).checkpoint


def start_second_phase(family, retention, **changes):
    source = train_first_phase(family, retention if retention in FIRST_PHASE_METHODS else "none")
    tasks, options = FAMILIES[family]
    options = SMALL | RECALL | options | {"loss": source.settings.loss} | changes
    options |= {"trunk": source.settings.trunk}
    return source, *make_continued_pair(source, tasks=tasks[1:], retention=retention, **options)


def measure_trunk_distance(first, second):
    keys = [key for key in first.agent if key.startswith("trunk")]
    return sum(np.square(first.agent[key] - second.agent[key]).sum() for key in keys)


def test_every_method_is_covered():
    older = {"none", "clear", "online-ewc", "lwf"}
    assert {*get_args(MethodName)} - older == {*RETENTION_METHODS}
    assert {*get_args(PlasticityName)} == {"none", *FREQUENT}


def test_a_users_plugins_run_in_the_first_phase_and_combine():
    name = f"{__name__}:RecordingPlugin"
    options = {"retention_options": "label=first", "plasticity_options": {"label": "second"}}
    collector, learner = make_pair(
        tasks=["CartPole-v1"], retention=name, plasticity=name, **SMALL, **options
    )
    checkpoint = train(collector, learner).checkpoint
    for plugin, label in ((learner.retention, "first"), (learner.plasticity, "second")):
        assert plugin.calls == [(label, ("CartPole-v1",), (1, 4, 16), n) for n in range(1, 9)]
    assert (checkpoint.agent["trunk.0.bias"] == 1).all()


@pytest.mark.parametrize("retention", RETENTION_METHODS)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_retention_method_alters_training_and_resumes(family, retention, tmp_path):
    _, collector, first = start_second_phase(family, retention)
    checkpoint = train(collector, first).checkpoint
    assert measure_trunk_distance(checkpoint, train_fine_tuning(family)) > 0
    checkpoint.save(tmp_path / "saved")
    saved = Checkpoint.load(tmp_path / "saved")
    second = Learner(saved.settings, make_plan(saved.settings), collector.get_specs(), saved)
    restored = second.create_checkpoint()
    assert checkpoint.retention
    np.testing.assert_equal(restored.retention, checkpoint.retention)
    np.testing.assert_equal(restored.agent, checkpoint.agent)


@functools.cache
def train_fine_tuning(family):
    return train(*start_second_phase(family, "none")[1:]).checkpoint


@pytest.mark.parametrize("plasticity", FREQUENT)
@pytest.mark.parametrize("family", ["images", "gru", "sac"])
def test_a_plasticity_method_combines_with_packnet_which_forgets_nothing(family, plasticity):
    options = {"plasticity": plasticity, "plasticity_options": FREQUENT[plasticity]}
    source, *pair = start_second_phase(family, "packnet", **options)
    report, task = train(*pair), FAMILIES[family][0][0]
    assert report.scalars.get("plasticity/reset_units", 1) > 0
    assert measure_trunk_distance(source, report.checkpoint) > 0
    assert run_agent(report.checkpoint, task, 2) == run_agent(source, task, 2)


def test_packnet_preserves_every_earlier_output_even_with_batch_normalisation():
    tasks = [get_task_name(VectorCue), get_task_name(InvertedVectorCue), "CartPole-v1"]
    options = SMALL | {"retention": "packnet", "trunk": get_task_name(BatchNormTrunk)}
    collector, learner = make_pair(tasks=tasks[:1], **options)
    expected, frozen_fractions = {}, []
    for task, next_task in zip(tasks, [*tasks[1:], None], strict=True):
        report, agent = train(collector, learner), learner.agent.eval()
        frozen_fractions.append(report.scalars["retention/frozen_fraction"])
        inputs = torch.randn(1, 16, *agent.specs[task].observation_shape)
        expected[task] = inputs, agent(inputs, [task])
        for one, (inputs, outputs) in expected.items():
            assert all(map(torch.equal, agent(inputs, [one]), outputs))
        if next_task:
            collector, learner = make_continued_pair(
                report.checkpoint, tasks=[next_task], **options
            )
    assert frozen_fractions == pytest.approx([0, 0.3, 0.3 + 0.7 * 0.3], abs=0.04)


@pytest.mark.parametrize("export_format", ["onnx", "rlmodule"])
def test_an_export_applies_the_trunk_masks(export_format, tmp_path):
    source, *pair = start_second_phase("vtrace", "packnet")
    train(*pair).checkpoint.save(tmp_path / "agent")
    observations = np.random.default_rng(0).normal(size=(8, 1, 4)).astype(np.float32)
    path = ugp.export(tmp_path / "agent", tmp_path / "out", "CartPole-v1", format=export_format)
    if export_format == "onnx":
        import onnxruntime

        (actual,) = onnxruntime.InferenceSession(path).run(None, {"states": observations[:, 0]})
    else:
        from ray.rllib.core.rl_module import RLModule

        outputs = RLModule.from_checkpoint(path).forward_inference(
            {"obs": torch.tensor(observations[:, 0])}
        )
        actual = outputs["action_dist_inputs"].detach().softmax(-1)
    expected = compute_probabilities(source, "CartPole-v1", observations)
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_a_stored_packnet_agent_has_the_first_phases_policy():
    checkpoint = load_agent_checkpoint(STORED / "format-7")
    observations = np.array([[[0.1, -0.2, 0.03, 0.4]]], np.float32)
    probabilities = compute_probabilities(checkpoint, "CartPole-v1", observations)
    np.testing.assert_allclose(probabilities, [[0.93675, 0.06325]], atol=1e-4)
    assert checkpoint.plasticity["trunk.0/age"].shape == (128,)


def test_packnet_refuses_a_source_that_it_has_not_pruned():
    source = make_pair(tasks=["CartPole-v1"], retention="packnet")[1].create_checkpoint()
    with pytest.raises(ugp.BadInputError, match="finish that run first"):
        make_continued_pair(source, tasks=["Acrobot-v1"], retention="packnet")


def test_a_report_has_the_plasticity_measures():
    collector, learner = make_pair(tasks=["CartPole-v1"], **SMALL)
    learner.agent.trunk[0].bias.data[:32] = -100
    report = train(collector, learner)
    squares = [np.square(p.detach().numpy()).sum() for p in learner.agent.parameters()]
    assert report.scalars["network/weight_norm"] == pytest.approx(sum(squares) ** 0.5)
    assert 32 / 256 <= report.scalars["network/dormant_fraction"] < 0.5
    assert 1 < report.scalars["network/effective_rank"] <= 68
    assert report.scalars["network/gradient_norm"] > 0


@pytest.mark.parametrize("retention", ["clear", "lwf", "l2", "ewc", "progress-compress"])
def test_a_method_protects_a_shared_head(retention):
    def train_second_phase(method):
        changes = {"retention": method, "plasticity": "redo", "fisher_states": 40}
        changes |= {"lwf_weight": 100, "policy_cloning": 100}  # the tasks contradict each other
        if method in ("l2", "ewc", "progress-compress"):
            changes["retention_options"] = {"strength": 1e5}
        pair = make_continued_pair(source, tasks=[new], **options | RECALL | changes)
        checkpoint = train(*pair).checkpoint
        policies = [compute_probabilities(checkpoint, task, observations) for task in (old, new)]
        np.testing.assert_equal(*policies)
        return abs(policies[0] - compute_probabilities(source, old, observations)).mean()

    old, new = get_task_name(VectorCue), f"{__name__}:ContradictoryCue"
    options = SMALL | {"heads": "shared", "loss": "vtrace", "steps": 1500}
    source = train(*make_pair(tasks=[old], **options)).checkpoint
    observations = make_env_batch(old, protocol="sticky", count=64, seed=[7]).observations
    unseen = compute_probabilities(source.extend_shared_head([new]), new, observations)
    np.testing.assert_equal(unseen, compute_probabilities(source, old, observations))
    assert train_second_phase(retention) < 0.5 * train_second_phase("none")
