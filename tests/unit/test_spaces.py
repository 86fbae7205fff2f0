"""Action spaces, the defaults and refusals that follow from them, and what is replayed."""

from collections import Counter

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from tests.learners import make_pair, make_settings
from ugp.config.resolution import resolve
from ugp.config.schema import Experiment
from ugp.data.novelty import VisitCounts
from ugp.data.samplers import build_sampler
from ugp.objectives.ppo import PPO
from ugp.sampling.baselines import measure_baselines
from ugp.study.planning import plan_study
from ugp_envs.actions import adapt_action_space

ENVS = "tests.space_envs:"


@pytest.mark.parametrize(
    ("space", "action", "expected"),
    [
        (spaces.Discrete(3, start=-1), 2, 1),
        (spaces.MultiDiscrete([[2, 3]], start=[[5, -1]]), [1, 0], [[6, -1]]),
        (spaces.MultiBinary(2), [1, 0], [1, 0]),
        (spaces.Box(np.float32([0, -4, 1]), np.float32([10, 0, 2])), [0.5, -1, 7], [7.5, -4, 2]),
        (spaces.Box(np.float32([0, -np.inf]), np.inf), [-3, -3], [0, -3]),
    ],
)
def test_an_action_is_converted_to_the_envs_space(space, action, expected):
    converted = adapt_action_space(space)[1](action)
    assert converted in space and np.array_equal(converted, expected)


@pytest.mark.parametrize(
    ("tasks", "changes", "expected"),
    [
        ("Pong", {}, ("advantage", "columns", "native")),
        ("CartPole-v1", {}, ("advantage", "mlp", "native")),
        ("Taxi-v3", {}, ("ppo", "mlp", "native")),
        ("MiniGrid-Empty-5x5-v0", {}, ("ppo", "mlp", "native")),
        ("Pendulum-v1", {}, ("sac", "mlp", "native")),
        ("Pendulum-v1", {"core": "gru"}, ("ppo", "mlp", "native")),
        (f"{ENVS}UnboundedBoxEnv", {}, ("ppo", "mlp", "native")),
        (f"{ENVS}ColourEnv", {}, ("advantage", "mlp", "native")),
        (f"{ENVS}ColourEnv", {"trunk": "nature"}, ("advantage", "nature", "detect")),
        (f"{ENVS}ColourEnv", {"preset": "paper"}, ("ga3c", "paper", "detect")),
        (f"Pong,{ENVS}ColourEnv", {}, ("advantage", "columns", "both")),
        (f"Pong,{ENVS}MultiBinaryEnv", {}, ("ppo", "columns", "native")),
    ],
)
def test_the_defaults_follow_from_the_spaces(tasks, changes, expected):
    settings = make_settings(tasks=tasks, **changes)
    assert (settings.loss, settings.trunk, settings.observations) == expected


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("Pendulum-v1 --loss advantage", ["advantage", "Pendulum-v1 are Box", "--loss ppo"]),
        ("CartPole-v1 --loss SAC", ["sac", "CartPole-v1 are Discrete", "--loss ppo"]),
        (f"{ENVS}UnboundedBoxEnv --loss sac", ["sac", "unbounded Box", "--loss ppo"]),
        (f"{ENVS}ColourBoxEnv --loss sac", ["sac", "32×32×3 picture", "--loss ppo"]),
        ("Pendulum-v1 --loss sac --core gru", ["sac", "gru", "--loss ppo"]),
        ("Pendulum-v1 CartPole-v1", ["Pendulum-v1 has Box", "CartPole-v1 discrete"]),
        (f"Pendulum-v1 --loss {__name__}:DiscreteLoss", ["DiscreteLoss", "are Box"]),
        (f"CartPole-v1 --loss {ENVS}CueEnv", ["subclass of ugp.Objective"]),
        ("CartPole-v1 --synchronous True --minutes 1", ["synchronous", "steps or episodes"]),
        ("CartPole-v1 --synchronous --predictor central", ["--predictor local"]),
    ],
)
def test_an_unsupported_combination_is_refused_with_what_would_work(refusal, flags, words):
    message = refusal(f"train --tasks {flags}")
    assert all(word in message for word in words), message


@pytest.mark.parametrize(
    ("first", "second"), [("CartPole-v1", "FrozenLake-v1"), ("Catch", f"{ENVS}ColourEnv")]
)
def test_a_task_has_the_same_recipe_from_scratch_as_after_another_in_a_study(first, second):
    phases = {"a": {"tasks": first}, "b": {"tasks": second, "from": "a"}, "c": {"tasks": second}}
    plan, settings, _ = plan_study({"phases": phases})
    _, continued, scratch = settings.values()
    names = set(Experiment.model_fields)
    assert resolve(plan.arms["c"][0].request) == scratch, "the run gets the planned settings"
    assert continued.source and continued.model_dump(include=names) == scratch.model_dump(
        include=names
    )


class DiscreteLoss(PPO):
    action_spaces = ("Discrete",)


def test_ppo_trains_on_each_segment_of_an_iteration_once_in_each_epoch():
    settings = make_settings(tasks="Taxi-v3", batch_size=48, reuse=3, replay_steps=96)
    sampler, rng, iterations = build_sampler(settings, 4), np.random.default_rng(0), []
    for _ in range(2):
        while not sampler.has_batch:
            sampler.allocate_slots(4, version=0)
        batches = [sampler.sample_slots(rng)[0] for _ in range(6)]
        assert {len(batch) for batch in batches} == {3}
        assert all(len({*batches[i], *batches[i + 1]}) == 6 for i in (0, 2, 4))
        iterations.append(Counter(slot for batch in batches for slot in batch))
    assert [sorted(counts.values()) for counts in iterations] == [[3] * 6] * 2


@hypothesis_settings(max_examples=10)
@given(burn_in=st.integers(0, 7), length=st.integers(1, 6))
def test_a_replayed_sequence_reproduces_the_actors_policy(burn_in, length):
    tasks = ["Catch", f"{ENVS}InfoMaskEnv", f"{ENVS}MissionEnv", f"{ENVS}MultiDiscreteEnv"]
    sizes = {"envs": 8, "rollout_length": length, "batch_size": 8 * length, "reuse": 1}
    collector, learner = make_pair(
        tasks=tasks, loss="vtrace", layers="ga3c", core="gru", burn_in=burn_in, **sizes
    )
    learner._update_rule.optimizer.step = lambda *_, **__: None
    errors, compute_loss = [], learner.objective.compute_loss

    def record_errors(policy, values, batch):
        errors.append((policy[:, :, :-1].log_prob(batch.actions) - batch.log_probs).abs().max())
        return compute_loss(policy, values, batch)

    learner.objective.compute_loss = record_errors
    for _ in range(4):
        learner.add_rollout(collector.collect(learner.get_weights()))
        learner.update()
    assert len(errors) == 4 and max(errors) < 1e-4


def test_the_novelty_bonus_is_the_centred_inverse_root_of_the_visit_count():
    visits, frames = VisitCounts(["a"], 3, "cpu"), np.eye(3, dtype=np.float32)[[0, 0, 0, 0, 1]]
    buckets = visits.add_frames(frames[None, None])
    bonuses = visits.compute_bonuses(torch.from_numpy(buckets))
    assert bonuses.flatten().tolist() == pytest.approx([-0.1] * 4 + [0.4])


@pytest.mark.parametrize(
    ("name", "random", "best"),
    [("InfoMaskEnv", 4 / 3, 2), ("MultiBinaryEnv", 0.5, 0.5), ("BoxEnv", 1.4, 2)],
)
def test_the_baseline_policies_act_in_every_space(name, random, best):
    scores = measure_baselines(ENVS + name, "sticky", 200)
    assert (scores.random, scores.best) == pytest.approx((random, best), abs=0.3)
