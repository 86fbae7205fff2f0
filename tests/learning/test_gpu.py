"""The GPU path matches the CPU path. These tests are skipped without a GPU."""

from itertools import cycle

import numpy as np
import pytest
import torch

from tests.experiments import ALL_TRIALS, make_tiny_data, make_tiny_spec
from tests.learners import (
    make_continued_pair,
    make_pair,
    make_settings,
    make_stream,
    train,
    train_stream,
)
from tests.learning_envs import Detour, ImageCounter, get_task_name
from ugp.config.schema import FIRST_PHASE_METHODS
from ugp.data.messages import Weights
from ugp.learning.cuda_graph import CudaGraphRunner
from ugp.models.encoders import TRUNKS
from ugp.objectives.registry import build_agent
from ugp.sampling.inference_channel import BlockingClient
from ugp.sampling.predictor import build_predictor
from ugp.whathow.experiments.chunks import run_chunk
from ugp.whathow.experiments.progress import TrialProgress
from ugp_envs.spec import TaskSpec

pytestmark = pytest.mark.gpu
SPECS = {"Catch": TaskSpec(3), "CatchMirrored": TaskSpec(4)}
DEVICES = ("cpu", "cuda")
RECIPES = [
    {},
    {"loss": "vtrace"},
    {"preset": "paper"},
    {"tasks": ["CartPole-v1", "Acrobot-v1"]},
    {"tasks": [get_task_name(ImageCounter)]},  # these two are truncated in every segment
    {"tasks": [get_task_name(Detour)]},
    {
        "tasks": [
            "tests.space_envs:" + name for name in ("GridEnv", "InfoMaskEnv", "MultiBinaryEnv")
        ]
    },
    {"tasks": ["Catch", "tests.space_envs:PictureAndVectorEnv"]},
    {"tasks": ["tests.space_envs:MemoryEnv"], "core": "gru"},
    {"tasks": ["tests.space_envs:BoxEnv"], "loss": "ppo"},
    {"plasticity": "redo", "plasticity_options": {"interval": 5, "threshold": 0}},
    {"plasticity": "shrink-perturb", "plasticity_options": {"interval": 5}},
    {"plasticity": "continual-backprop", "plasticity_options": {"interval": 5}},
    {"plasticity": "l2-init"},
]
STRONG_RETENTION = {"ewc_lambda": 100, "lwf_weight": 10, "policy_cloning": 10, "value_cloning": 10}


def test_a_graph_runs_its_function_once_for_each_call():
    total, term = torch.zeros((), device="cuda"), torch.zeros((), device="cuda")
    add = CudaGraphRunner(lambda: total.add_(term), total.device)
    for value in range(1, 7):
        term.fill_(value)
        add()
    assert total.item() == 21


@pytest.mark.parametrize("trunk", [name for name in TRUNKS if name != "mlp"])
def test_a_graphed_predictor_follows_new_observations_and_weights(trunk):
    settings, rng = (
        make_settings(trunk=trunk, precision="float32", temperature=2),
        np.random.default_rng(0),
    )
    predictor = build_predictor(settings, SPECS, seed=[0], device="cuda")
    states = np.zeros((2, 6, 0), np.float32)
    for version in range(5):
        agent = build_agent(settings, SPECS)
        predictor.load(Weights(agent.get_arrays(), version))
        observations = rng.integers(0, 60, (2, 6, 4, 84, 84), np.uint8)
        prediction = predictor.predict_batch([observations[:, :3], observations[:, 3:]], states)
        actions = torch.from_numpy(prediction.get_actions(TaskSpec(4)))
        log_policy = agent(torch.from_numpy(observations), settings.tasks).logits.log_softmax(-1)
        expected = log_policy.gather(-1, actions[..., None])[..., 0]
        np.testing.assert_allclose(prediction.log_probs, expected.detach(), atol=0.15)
    assert len({predictor.predict(observations, states).table.tobytes() for _ in range(20)}) > 1


@pytest.mark.parametrize("recipe", RECIPES, ids=str)
def test_graphed_updates_match_the_cpus(recipe):
    options = recipe | {"precision": "float32", "steps": "1M"}
    (collector, on_cpu), (_, on_gpu) = (make_pair(**options, device=one) for one in DEVICES)
    expected, actual = compute_displacements(collector, [on_cpu, on_gpu])
    assert np.linalg.norm(actual - expected) < 0.3 * np.linalg.norm(expected)


@pytest.mark.parametrize("method", ["ewc", "lwf", "clear"])
@pytest.mark.parametrize(
    ("tasks", "changes"),
    [
        (list(SPECS), {}),
        (["FrozenLake-v1", "CartPole-v1"], {}),
        (["FrozenLake-v1", "Acrobot-v1", "CartPole-v1"], {"clear_states": 1}),  # samples a task
    ],
)
def test_graphed_retention_matches_the_cpus(method, tasks, changes):
    source = train(*make_pair(tasks=tasks[:-1], steps="2k")).checkpoint
    options = {"tasks": tasks[-1:], "precision": "float32", "steps": "1M"}
    options |= STRONG_RETENTION | changes
    pairs = [make_continued_pair(source, **options, retention=method, device=d) for d in DEVICES]
    pairs.append(make_continued_pair(source, **options, retention="none"))
    learners = [learner for _, learner in pairs]
    for learner in learners:  # at the consolidated weights, the retention gradient would be 0
        for parameter in learner.agent.trunk.parameters():
            parameter.data += 0.01
    expected, actual, control = compute_displacements(pairs[0][0], learners)
    assert np.linalg.norm(actual - expected) < 0.3 * np.linalg.norm(control - expected)


@pytest.mark.parametrize(
    ("method", "options"),
    [
        *((method, {"strength": 1e4}) for method in ("l2", "si", "mas")),
        ("progress-compress", {"compress_fraction": 1}),
        ("packnet", {}),
        ("clear-original", {}),
    ],
)
def test_a_plugins_state_on_a_gpu_matches_the_cpus(method, options):
    first_method = method if method in FIRST_PHASE_METHODS else "none"
    source = train(*make_pair(tasks=["CartPole-v1"], steps="2k", retention=first_method)).checkpoint
    changes = {"tasks": ["Acrobot-v1"], "retention": method, "retention_options": options}
    pairs = [make_continued_pair(source, **changes, fisher_states=50, device=d) for d in DEVICES]
    learners = [learner for _, learner in pairs]
    expected, actual = compute_displacements(pairs[0][0], learners)
    assert np.linalg.norm(actual - expected) < 0.3 * np.linalg.norm(expected)
    expected, actual = (learner.create_checkpoint().retention for learner in learners)
    for key in (key for key in expected if key.startswith(("path/", "base/"))):
        assert np.linalg.norm(actual[key] - expected[key]) <= 0.3 * np.linalg.norm(expected[key])


def compute_displacements(collector, learners):
    """Train `learners` on the same rollouts, past graph capture. Return each one's Δ parameters."""
    weights, initial = learners[0].get_weights(), flatten_parameters(learners[0])
    while learners[0].counters.updates < 6:
        rollout = collector.collect(weights)
        for learner in learners:
            learner.add_rollout(rollout)
            while learner.prepare_batch():
                learner.update()
    return [flatten_parameters(learner) - initial for learner in learners]


def flatten_parameters(learner):
    return torch.cat([p.detach().flatten() for p in learner.agent.parameters()]).cpu().numpy()


@pytest.mark.parametrize(("name", "core"), [("BoxEnv", "none"), ("MemoryEnv", "gru")])
def test_a_graphed_predictor_and_learner_learn_together(name, core):
    """SAC's noise differs between devices, so its updates cannot be compared with the CPU's."""
    options = {"tasks": f"tests.space_envs:{name}", "core": core, "steps": "20k", "device": "cuda"}
    collector, learner = make_pair(**options)
    settings, specs = make_settings(**options), collector.get_specs()
    collector._client = BlockingClient(build_predictor(settings, specs, seed=[0], device="cuda"))
    assert np.mean([episode.score for episode in train(collector, learner).episodes[-200:]]) > 2.8


def test_a_stream_captures_a_new_graph_for_each_head():
    options = {"task_steps": "8k", "steps": "20k", "device": "cuda"}
    report = train_stream(*make_stream(**options))
    assert [record.head for record in report.stream_records] == [0, 0, 1, 1, 0]
    assert np.mean([episode.score for episode in report.episodes[-300:]]) > 0.6


def test_an_agent_learns_in_bfloat16_and_resumes_on_a_cpu():
    report = train(*make_pair(device="cuda", steps="20k"))
    assert np.mean([episode.score for episode in report.episodes[-300:]]) > 0.6
    later = train(*make_pair(report.checkpoint, steps="21k", cooldown=1))
    assert np.mean([episode.score for episode in later.episodes]) > 0.6


@pytest.mark.parametrize(("experiment", "method"), ALL_TRIALS)
def test_a_what_and_how_trial_moves_from_a_gpu_to_a_cpu_and_back(experiment, method):
    spec = make_tiny_spec(experiment, method, iterations=101 if experiment == "cifar10" else 6)
    data, progress = make_tiny_data(experiment), TrialProgress()
    devices = cycle(["cuda:0", "cpu", "cuda:0"])
    while not progress.has_ended:
        progress = run_chunk(spec, data, progress, 0, next(devices))
    assert progress.scores and "CPU" not in progress.hardware
