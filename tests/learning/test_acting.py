"""A loaded agent: acting in the user's loop, inferring its task, and exported."""

import json
from itertools import groupby

import ale_py
import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ugp
from tests.learners import make_continued_pair, make_pair, run_agent, train
from tests.runs import STORED
from ugp.cli.main import main
from ugp.data.task_inference import TaskBeliefFilter, TaskModel
from ugp.data.transitions import Transitions
from ugp.reporting.scores import summarize_episodes
from ugp.storage.run_directory import load_agent_checkpoint
from ugp_envs.registry import make_env_batch
from ugp_envs.spec import TaskSpec

gymnasium.register_envs(ale_py)
GAMES = ("SpaceInvaders", "DemonAttack", "Phoenix")


def save_checkpoint(checkpoint, directory):
    checkpoint.save(directory / "agent.safetensors")
    return directory / "agent.safetensors"


@pytest.fixture(scope="module")
def atari():
    """An agent trained briefly on two games and then on a third."""
    options = {"envs": 2, "reuse": 1, "batch_size": 64}
    first = train(*make_pair(tasks=GAMES[:2], steps=2000, **options)).checkpoint
    options |= {"tasks": GAMES[2], "steps": 1000, "retention": "none"}
    return train(*make_continued_pair(first, **options)).checkpoint


@pytest.fixture(scope="module")
def agents(atari, tmp_path_factory):
    vectors = train(*make_pair(tasks=["CartPole-v1", "Acrobot-v1", "Blackjack-v1"], steps="6k"))
    paper = train(*make_pair(tasks="Catch", preset="paper", steps=100))
    for name in ("trunk.0.weight", "heads.Catch.policy.weight"):  # so that states matter
        paper.checkpoint.agent[name] *= 12
    kinds = {"images": atari, "vectors": vectors.checkpoint, "paper": paper.checkpoint}
    return {
        kind: save_checkpoint(one, tmp_path_factory.mktemp(kind)) for kind, one in kinds.items()
    }


def collect_observations(task, count=40):
    envs, rng = (
        make_env_batch(task, protocol="sticky", count=1, seed=[9]),
        np.random.default_rng(0),
    )
    states = []
    for action in rng.integers(envs.spec.action_count, size=count * 5).tolist():
        envs.step([action])
        states.append(
            envs.observations[0, 0].copy() if envs.spec.vector_size else envs.observations[0].copy()
        )
    return np.array(states[::5])


def get_inferred_fraction(checkpoint, task, episodes, **fields):
    return summarize_episodes(
        run_agent(checkpoint, task, episodes, infer_task=True, **fields)
    ).inferred


@pytest.mark.parametrize("task", GAMES)
def test_tasks_of_different_phases_are_inferred(atari, task):
    assert get_inferred_fraction(atari, task, 1, stall_steps=300) > 0.95


def test_correct_inference_changes_no_action(atari):
    (given,), (inferred,) = (run_agent(atari, GAMES[0], 1, infer_task=on) for on in (False, True))
    assert inferred == given._replace(inferred_steps=given.length)


def test_a_checkpoint_without_histograms_infers_better_than_any_constant_guess():
    """A constant guess is right on one of the two tasks and never on the other."""
    checkpoint = load_agent_checkpoint(STORED / "format-1")
    fractions = [get_inferred_fraction(checkpoint, task, 200) for task in checkpoint.specs]
    assert min(fractions) > 0.2 and 0.55 < np.mean(fractions) < 0.9


def test_vectors_of_one_size_are_told_apart_by_their_physics():
    gymnasium.register("HeavyCart-v0", make_heavy_cart, max_episode_steps=500)
    checkpoint = train(*make_pair(tasks=["CartPole-v1", "HeavyCart-v0"], steps="8k")).checkpoint
    assert all(get_inferred_fraction(checkpoint, task, 20) > 0.9 for task in checkpoint.specs)


def make_heavy_cart():
    env = gymnasium.make("CartPole-v1").unwrapped
    env.total_mass *= 2
    return env


def test_the_agent_follows_a_switch_of_game_within_ten_steps(agents):
    agent, inferred_tasks = ugp.load(agents["images"], seed=0), []
    for game in GAMES:
        env = gymnasium.make(f"ALE/{game}-v5")  # whole colour frames
        screen, _ = env.reset(seed=0)
        for _ in range(60):
            screen = env.step(agent.act(screen) % env.action_space.n)[0]
            inferred_tasks.append(agent.task)
    assert [task for task, _ in groupby(inferred_tasks)] == list(GAMES)
    assert (inferred_tasks[69], inferred_tasks[129]) == GAMES[1:]


@given(outlier_count=st.integers(1, 3), seed=st.integers(0, 100))
def test_a_few_outlier_frames_do_not_change_the_inferred_task(outlier_count, seed):
    rng, models = np.random.default_rng(seed), {}
    for task, centre in {"low": -5, "high": 5}.items():
        models[task], x = TaskModel.create_empty(TaskSpec(1, 3)), rng.normal(centre, 1, (500, 3))
        models[task].observe(
            Transitions(x, x, np.zeros(500, int), np.zeros(500), x, np.ones(500, bool))
        )
    belief_filter = TaskBeliefFilter(models, env_count=2)
    frames = [-5] * 10 + [5] * outlier_count + [-5] * 10 + [5] * 10
    inferred_tasks = [
        belief_filter.update(np.array([[x] * 3, [-x] * 3], float), np.zeros(2), [0, 1])
        for x in frames
    ]
    assert inferred_tasks[:-10] == [["low", "high"]] * (20 + outlier_count) and inferred_tasks[
        -5
    ] == ["high", "low"]


def test_act_takes_each_tasks_own_observations(agents):
    before, agent = torch.get_rng_state(), ugp.load(agents["vectors"], seed=0)
    for task in agent.tasks:
        env = gymnasium.make(task)
        observation, _ = env.reset(seed=0)
        assert agent.act(observation) in env.action_space and agent.task == task
    with pytest.raises(ugp.BadInputError, match=r"float64 \[5\] is not an observation of CartPole"):
        agent.act(np.zeros(5), "cartpole-v1")
    with pytest.raises(ugp.BadInputError, match=r"are float32 \['N', 4\]"):
        agent.probabilities(np.zeros(4), "CartPole-v1")
    assert torch.equal(before, torch.get_rng_state())


def test_act_stacks_frames_as_training_did(stored_run):
    agent, scores = ugp.load(stored_run, seed=0), []
    envs = make_env_batch("CatchMirrored", protocol="sticky", count=1, seed=[0])
    while len(scores) < 100:
        action = agent.act(envs.observations[0, -1], "CatchMirrored")
        np.testing.assert_array_equal(agent._frame_stack, envs.observations[0])
        for episode in envs.step([action]).episodes:
            scores.append(episode.score)
            agent.reset()
    assert np.mean(scores) > 0.6


@pytest.mark.parametrize("kind", ["images", "vectors", "paper"])
def test_onnx_runtime_gives_the_agents_probabilities(agents, kind, tmp_path):
    out, agent = tmp_path / "new" / "agent.onnx", ugp.load(agents[kind])
    assert main(["export", str(agents[kind]), "--format", "ONNX", "--out", str(out)]) == 0
    if kind == "vectors":  # an earlier export may be replaced
        assert ugp.export(agents[kind], out) == out
    assert b"site-packages" not in out.read_bytes()
    session = onnxruntime.InferenceSession(out)
    assert json.loads(session.get_modelmeta().custom_metadata_map["tasks"]) == list(agent.tasks)
    ranges = []
    for index, task in enumerate(agent.tasks):
        states = collect_observations(task)
        expected = agent.probabilities(states, task)
        if states.ndim == 2:
            states = np.pad(
                states, [(0, 0), (0, session.get_inputs()[0].shape[1] - states.shape[1])]
            )
        task_input = {"task": np.array(index)} if len(agent.tasks) > 1 else {}
        for count in (1, len(states)):
            (actual,) = session.run(None, {"states": states[:count]} | task_input)
            np.testing.assert_allclose(actual[:, : expected.shape[1]], expected[:count], atol=1e-3)
            assert not actual[:, expected.shape[1] :].any()
        ranges.append(np.ptp(expected, axis=0).max())
    assert max(ranges) > 0.1, "or a policy that ignored its states would pass"


@pytest.mark.parametrize("kind", ["images", "vectors"])
def test_rllib_gives_the_agents_probabilities(agents, kind, tmp_path):
    from ray.rllib.core.rl_module import RLModule

    agent = ugp.load(agents[kind])
    modules = RLModule.from_checkpoint(ugp.export(agents[kind], tmp_path / "m", format="rlmodule"))
    for task in agent.tasks:
        states, module = collect_observations(task), modules[task]
        assert states[0] in module.observation_space
        logits = module.forward_inference({"obs": torch.from_numpy(states)})["action_dist_inputs"]
        actual = module.get_inference_action_dist_cls().from_logits(logits)._dist.probs
        np.testing.assert_allclose(actual, agent.probabilities(states, task), atol=1e-5)


def test_rllibs_runner_runs_an_exported_agent(tmp_path):
    from ray.rllib.algorithms.ppo import PPOConfig
    from ray.rllib.core.rl_module import RLModule, RLModuleSpec
    from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

    run = save_checkpoint(train(*make_pair(tasks="CartPole-v1", steps="40k")).checkpoint, tmp_path)
    module = RLModule.from_checkpoint(ugp.export(run, tmp_path / "m", format="rlmodule"))
    config = PPOConfig().environment("CartPole-v1")
    runner = SingleAgentEnvRunner(
        config=config.rl_module(rl_module_spec=RLModuleSpec.from_module(module))
    )
    runner.module.set_state(module.get_state())
    assert np.mean([episode.get_return() for episode in runner.sample(num_episodes=5)]) > 100


def test_a_vector_task_is_recorded_as_it_renders(agents, tmp_path):
    import av

    (score,) = ugp.watch(agents["vectors"], tmp_path / "pole.mp4", "CartPole-v1").values()
    with av.open(tmp_path / "pole.mp4") as video:
        frames = [frame.to_ndarray(format="gray") for frame in video.decode(video=0)]
    assert len(frames) == score.steps and frames[0].mean() > 200 and frames[0].min() < 50
