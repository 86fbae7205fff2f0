"""Agents learn in every kind of space, and then act, resume, export and retain."""

import functools
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

import ugp
from tests import space_envs
from tests.learners import make_continued_pair, make_pair, run_agent, train
from tests.runs import STORED
from ugp.objectives.registry import restore_agent
from ugp.objectives.returns import compute_vtrace
from ugp.reporting.scores import summarize_episodes
from ugp.storage.run_directory import load_agent_checkpoint
from ugp_envs.registry import make_env_batch
from ugp_envs.spec import get_padded_spec


class AdvantageActorCritic(ugp.Objective):
    def compute_loss(self, policy, values, batch):
        returns, _ = compute_vtrace(values.detach(), batch, torch.ones_like(batch.rewards), 1)
        errors, policy = returns - values[..., :-1], policy[:, :, :-1]
        policy_loss = -policy.log_prob(batch.actions) * errors.detach()
        return self.combine_terms(policy_loss, errors, policy.entropy(), batch)


SHORT_ITERATIONS = {"replay_steps": 256, "batch_size": 128, "discount": 0.5}
RECIPES = {
    "pictures": (["ColourEnv", "StackedFramesEnv"], {"steps": "3k"}),
    "picture and vector": (["PictureAndVectorEnv"], {"steps": "6k"}),
    "grids": (["GridEnv", "MissionEnv"], {"steps": "12k", **SHORT_ITERATIONS}),
    "masks": (["ObservationMaskEnv", "InfoMaskEnv"], {"steps": "6k", **SHORT_ITERATIONS}),
    "composite": (["MultiDiscreteEnv", "MultiBinaryEnv"], {"steps": "8k", **SHORT_ITERATIONS}),
    "sac": (["BoxEnv", "NarrowBoxEnv"], {"steps": "8k", "discount": 0.5, "trace_decay": 0.3}),
    "ppo": (["BoxEnv"], {"steps": "10k", "loss": "ppo", **SHORT_ITERATIONS}),
    "gru": (["MemoryEnv"], {"steps": "8k", "core": "gru", **SHORT_ITERATIONS}),
    "own loss": (
        ["CueEnv"],
        {"steps": "4k", "loss": AdvantageActorCritic, "reuse": 1, "batch_size": 64},
    ),
}


def get_task(name):
    return f"tests.space_envs:{name}"


def get_options(recipe):
    names, options = RECIPES[recipe]
    loss = {"loss": f"{__name__}:AdvantageActorCritic"} if recipe == "own loss" else {}
    return {"tasks": list(map(get_task, names)), "evaluation_actions": "near-best"} | options | loss


@functools.cache
def get_checkpoint(recipe):
    return train(*make_pair(**get_options(recipe))).checkpoint


def measure_score(checkpoint, task):
    episodes = run_agent(checkpoint, task, 48)
    assert not any(episode.error for episode in episodes)
    return np.mean([episode.score for episode in episodes])


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_agent_learns_and_acts_in_the_users_loop(recipe, tmp_path):
    (checkpoint := get_checkpoint(recipe)).save(tmp_path / "agent")
    agent = ugp.load(tmp_path / "agent", seed=0)
    for name in RECIPES[recipe][0]:
        assert measure_score(checkpoint, get_task(name)) > 3.2, "a baseline policy scores 2"
        env, total = getattr(space_envs, name)(), 0
        for seed in range(20):
            observation, info = env.reset(seed=seed)
            agent.reset()
            for _ in range(env.length):
                action = agent.act(
                    observation, get_task(name) if recipe == "composite" else None, info=info
                )
                observation, reward, *_, info = env.step(action)
                total += reward
        assert total / 20 > 3, "with the task inferred, unless the observations are identical"


def test_act_names_a_missing_mask(tmp_path):
    get_checkpoint("masks").save(tmp_path / "agent")
    with pytest.raises(ugp.BadInputError, match="pass info=info"):
        ugp.load(tmp_path / "agent").act(0)


def test_without_a_core_the_memory_task_stays_at_chance():
    checkpoint = train(*make_pair(**get_options("gru") | {"core": "none"})).checkpoint
    assert measure_score(checkpoint, get_task("MemoryEnv")) < 3


def test_images_and_vectors_are_learned_by_one_agent_and_told_apart():
    tasks = ["Catch", get_task("CueEnv")]
    checkpoint = train(*make_pair(tasks=tasks, steps="12k", temperature=0.2)).checkpoint
    assert measure_score(checkpoint, "Catch") > 0.5 and measure_score(checkpoint, tasks[1]) > 3.2
    for task in tasks:
        assert summarize_episodes(run_agent(checkpoint, task, 4, infer_task=True)).inferred == 1


def test_a_picture_beside_images_keeps_its_colour_and_trains_their_trunk():
    task, source = get_task("ColourEnv"), load_agent_checkpoint(STORED / "format-1")
    options = {"trunk": "columns", "observations": "both", "steps": "2k", "retention": "none"}
    checkpoint = train(
        *make_continued_pair(source, tasks=[task], discount=0.5, **options)
    ).checkpoint
    assert measure_score(checkpoint, task) > 3.2, "both colours have the same luminance"
    assert not np.array_equal(checkpoint.agent["trunk.0.bias"], source.agent["trunk.0.bias"])


@pytest.mark.parametrize("recipe", ["sac", "grids", "gru"])
def test_resuming_restores_all_training_state(recipe):
    checkpoint = get_checkpoint(recipe)
    restored = make_pair(checkpoint, **get_options(recipe))[1].create_checkpoint()
    assert checkpoint.objective or any("visit_counts" in key for key in checkpoint.statistics)
    for part in ("agent", "objective", "optimiser", "statistics"):
        np.testing.assert_equal(getattr(restored, part), getattr(checkpoint, part))


def test_a_stored_sac_run_keeps_its_skill_and_its_critics():
    checkpoint = load_agent_checkpoint(STORED / "format-5")
    restored = make_pair(checkpoint, tasks="Pendulum-v1")[1].create_checkpoint()
    np.testing.assert_equal(restored.objective, checkpoint.objective)
    assert measure_score(checkpoint, "Pendulum-v1") > -500, "random scores −1,200"


@pytest.mark.parametrize("method", ["ewc", "lwf", "clear"])
@pytest.mark.parametrize(
    ("recipe", "new_task"),
    [
        ("gru", "InvertedMemoryEnv"),
        ("sac", "InvertedBoxEnv"),
        ("composite", "InfoMaskEnv"),
        ("masks", "GridEnv"),
    ],
)
def test_retention_holds_the_old_policy_closer_than_fine_tuning(recipe, new_task, method):
    drift, loss = measure_drift(recipe, new_task, method)
    assert loss > 0
    if method != "lwf":  # which sees the new task's inputs only
        assert drift < 0.5 * measure_drift(recipe, new_task, "none")[0]


@functools.cache
def measure_drift(recipe, new_task, method):
    """Return the KL divergence of an old policy across a phase, and the phase's retention loss."""
    # A trained policy is almost deterministic here, so neither its Fisher nor its KL would show.
    source = train(*make_pair(**get_options(recipe) | {"steps": 256})).checkpoint
    for name in [name for name in source.agent if name.endswith("policy.weight")]:
        source.agent[name] = np.random.default_rng(0).normal(0, 0.05, source.agent[name].shape)
    options = get_options(recipe) | {"tasks": get_task(new_task), "retention": method}
    options |= {"steps": 1024, "recall_steps": 200, "fisher_states": 60, "clear_states": 16}
    report = train(*make_continued_pair(source, **options, ewc_lambda=1e4, policy_cloning=100))
    later = report.checkpoint
    task, policies = source.settings.tasks[0], []
    for agent in map(restore_agent, (source, later)):
        envs = make_env_batch(task, protocol="sticky", count=32, seed=[3])
        observations, states = (
            torch.from_numpy(envs.observations),
            torch.zeros(1, 32, agent.state_size),
        )
        policies.append(agent.run_step(observations[None], states, agent.stack_heads([task]))[0])
    return policies[0].kl_divergence(policies[1]).mean().item(), report.scalars.get(
        "retention/loss"
    )


@pytest.mark.parametrize(
    "recipe", ["picture and vector", "grids", "masks", "composite", "sac", "gru"]
)
def test_an_onnx_export_solves_the_last_task(recipe, tmp_path):
    (checkpoint := get_checkpoint(recipe)).save(tmp_path / "agent")
    *others, task = checkpoint.settings.tasks
    session = onnxruntime.InferenceSession(ugp.export(tmp_path / "agent", tmp_path / "a.onnx"))
    envs = make_env_batch(task, protocol="sticky", count=24, seed=[5])
    spec, padded = envs.spec, get_padded_spec(list(checkpoint.specs.values()))
    index = {"task": np.array(len(others))} if others else {}
    memory = {"recurrent_state": np.zeros((24, 128), np.float32)} if recipe == "gru" else {}
    while True:
        states = padded.allocate_observations(24).astype(np.float32)
        spec.unpad_observations(states, padded)[:] = envs.observations
        inputs = {"states": states.reshape(24, *padded.state_shape), **index, **memory}
        actions, *rest = session.run(None, inputs)
        actions = actions[:, : spec.action_count]
        memory = dict(zip(memory, rest, strict=True))
        if not spec.is_continuous:
            parts = np.split(actions, np.cumsum(spec.component_sizes)[:-1], 1)
            actions = np.stack([part.argmax(1) for part in parts], 1).reshape(
                24, *spec.action_shape
            )
        if episodes := envs.step(actions.tolist()).episodes:
            break
    assert np.mean([episode.score for episode in episodes]) > 3.2


@pytest.mark.parametrize("recipe", ["composite", "ppo", "grids"])
def test_rllibs_distribution_acts_with_an_exported_module(recipe, tmp_path):
    from ray.rllib.core.rl_module import RLModule

    (checkpoint := get_checkpoint(recipe)).save(tmp_path / "agent")
    task, scores = checkpoint.settings.tasks[0], []
    path = ugp.export(tmp_path / "agent", tmp_path / "module", task, format="rlmodule")
    module, envs = (
        RLModule.from_checkpoint(path),
        make_env_batch(task, protocol="", count=24, seed=[5]),
    )
    for _ in range(4):
        outputs = module.forward_inference({"obs": torch.from_numpy(envs.observations[:, 0])})
        policy = module.get_inference_action_dist_cls().from_logits(outputs["action_dist_inputs"])
        scores += [
            one.score for one in envs.step(policy.to_deterministic().sample().tolist()).episodes
        ]
    assert np.mean(scores) > 3.2


@pytest.mark.parametrize("recipe", ["gru", "sac"])
def test_an_rlmodule_that_cannot_hold_the_agent_is_refused(recipe, tmp_path):
    get_checkpoint(recipe).save(tmp_path / "agent")
    with pytest.raises(ugp.BadInputError, match=f"{recipe}.*--format onnx"):
        ugp.export(tmp_path / "agent", tmp_path / "out", format="rlmodule")
    assert [path.name for path in tmp_path.iterdir()] == ["agent"]


@pytest.mark.parametrize(
    ("task", "extra", "description"),
    [
        (
            "minigrid-doorkey-6x6",
            "minigrid",
            "7 actions and a 7×7×3 grid of ids and a vector of 132",
        ),
        ("MinAtar/Breakout-v1", "minatar", "3 actions and a 10×10×4 grid of binary values"),
        ("popgym-BattleshipEasy-v0", "popgym", "MultiDiscrete actions of size [8, 8]"),
        ("HalfCheetah-v5", "mujoco", "Box actions of size 6 and a vector of 17 values"),
        ("Meta-World/reach-v3", "metaworld", "Box actions of size 4 and a vector of 39 values"),
        ("VizdoomBasic-v1", "vizdoom", "4 actions and a 84×84×3 picture and a vector of 1 values"),
    ],
)
def test_a_benchmarks_id_trains_as_it_is(task, extra, description, tmp_path, monkeypatch):
    pytest.importorskip(extra)
    monkeypatch.chdir(tmp_path)  # MuJoCo and ViZDoom write files
    collector, learner = make_pair(tasks=task, envs=2, steps=128, replay_steps=128)
    checkpoint = train(collector, learner).checkpoint
    collector.close()
    assert checkpoint.counters.updates and description in str(*checkpoint.specs.values())
    if extra in ("minatar", "vizdoom"):  # which render floats, and their observations
        checkpoint.save(tmp_path / "agent")
        assert (
            ugp.watch(tmp_path / "agent", "video.mp4") and Path("video.mp4").stat().st_size > 1000
        )
