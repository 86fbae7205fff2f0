"""The evaluation procedure and the baseline policies, in one process."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.learners import run_agent
from tests.sample_envs import get_task_name
from ugp.models.distributions import Categorical
from ugp.reporting.scores import summarize_episodes
from ugp.sampling.baselines import UniformPolicy, measure_baselines
from ugp.sampling.episodes import (
    BATCH_SIZE,
    EpisodeResult,
    EvaluationSetup,
    collect_episodes,
    run_episodes,
    split_episodes,
)
from ugp.sampling.policy import ActionSampler
from ugp.storage.run_directory import load_agent_checkpoint

RANDOM_POLICY = UniformPolicy()


def make_setup(name, **fields):
    task = name if name in ("CartPole-v1", "Pong") else get_task_name(name)
    return EvaluationSetup.create(task, None, **{"protocol": "sticky", "seed": 0} | fields)


@given(count=st.integers(1, 5000), max_parts=st.integers(1, 64))
def test_a_split_covers_each_episode_once_in_whole_batches(count, max_parts):
    parts = split_episodes(count, max_parts)
    assert [index for part in parts for index in part] == list(range(count))
    assert len(parts) <= max_parts and all(part.start % BATCH_SIZE == 0 for part in parts)


@pytest.mark.parametrize("name", ["CartPole-v1", "NoiseEnv", "GlobalGeneratorEnv", "SingletonEnv"])
def test_an_episode_depends_only_on_the_seed_the_task_and_its_index(name):
    setup = make_setup(name)
    expected = collect_episodes(setup, RANDOM_POLICY, 40)
    assert [one.episode for one in expected] == list(range(40))
    assert len({one.score for one in expected}) > 3 and not any(one.error for one in expected)
    assert collect_episodes(setup, RANDOM_POLICY, 5) == expected[:5]
    assert sorted(filter(None, run_episodes(setup, RANDOM_POLICY, range(32, 40)))) == expected[32:]
    reusing = replace(setup, is_serial=True, reuses_env=True)
    assert collect_episodes(reusing, RANDOM_POLICY, 40) == expected
    assert collect_episodes(replace(setup, seed=1), RANDOM_POLICY, 40) != expected


def test_episodes_are_whole_unless_a_stall_limit_is_set():
    whole = summarize_episodes(collect_episodes(make_setup("FinalRewardEnv"), RANDOM_POLICY, 2))
    assert (whole.mean, whole.steps, whole.truncated) == (pytest.approx(50, abs=4), 4200, 0)
    cut = collect_episodes(make_setup("FinalRewardEnv", stall_steps=30), RANDOM_POLICY, 2)
    assert summarize_episodes(cut)._asdict().items() >= {"steps": 60, "truncated": 2}.items()
    rewarded = collect_episodes(make_setup("NoiseEnv", stall_steps=2), RANDOM_POLICY, 2)
    assert [(one.length, one.is_cut) for one in rewarded] == [(4, False)] * 2


def test_an_episode_at_the_default_length_limit_is_counted_and_a_tasks_own_limit_replaces_it():
    (cut,) = collect_episodes(make_setup("VeryLongEnv"), RANDOM_POLICY, 1)
    (whole,) = collect_episodes(make_setup("VeryLongWithLimit-v0"), RANDOM_POLICY, 1)
    assert (cut.length, cut.is_cut) == (27_000, True)
    assert (whole.score, whole.is_cut) == (pytest.approx(50, abs=2), False)


def test_an_env_error_fails_only_its_own_episode():
    results = collect_episodes(make_setup("FlakyEnv"), RANDOM_POLICY, 100)
    score = summarize_episodes(results)
    assert 0 < score.failed < 30 and score.episodes == 100 - score.failed
    assert score.steps == 4 * score.episodes


def test_the_interval_is_students():
    # The mean is 3 and its standard error √(2.5/5); t is 2.776 at four degrees of freedom.
    score = summarize_episodes([EpisodeResult(0, value, 1) for value in (1, 2, 3, 4, 5)])
    assert score.ci95 == pytest.approx([3 - 1.963, 3 + 1.963], abs=1e-3)
    assert summarize_episodes([EpisodeResult(0, 7, 1)]).ci95 == (None, None)


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("sample", [0.45, 0.4, 0.15, 0]),
        ("near-best", [0.5, 0.5, 0, 0]),
        ("sharpened", [0.5725, 0.4031, 0.0244, 0]),
        ("epsilon-greedy", [0.9933, 0.0033, 0.0033, 0]),
    ],
)
def test_actions_are_selected_as_documented(stored_run, monkeypatch, mode, expected):
    sampler = ActionSampler(load_agent_checkpoint(stored_run), mode)
    policy = Categorical(torch.tensor([0.45, 0.4, 0.15, 0]).log().expand(1, 1000, 4))
    monkeypatch.setattr(
        sampler.predictors["CatchMirrored"], "compute_policy", lambda *_: (policy, None)
    )
    actions, _ = sampler.sample(None, None, "CatchMirrored", np.arange(1000) / 1000)
    assert np.bincount(actions, minlength=4) / 1000 == pytest.approx(expected, abs=0.002)


def test_an_unchanged_agent_repeats_its_episodes(stored_run):
    checkpoint = load_agent_checkpoint(stored_run)
    assert run_agent(checkpoint, "Catch", 20) == run_agent(checkpoint, "Catch", 40)[:20]


def test_the_baseline_policies_catch_one_ball_in_six():
    baseline = measure_baselines("Catch", "sticky", episodes=600)
    assert baseline.random <= baseline.best
    assert baseline[:2] == pytest.approx([1 / 6] * 2, abs=0.05)


def test_the_baseline_policies_are_scored_on_whole_episodes():
    baseline = measure_baselines(get_task_name("FinalRewardEnv"), "sticky", episodes=2)
    assert baseline[:2] == pytest.approx([50, 50], abs=4) and not baseline.truncated
