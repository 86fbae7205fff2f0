"""The learner finds the optimal policy under truncation, unusual rewards and very wide vectors."""

import numpy as np
import pytest

from tests import learning_envs as envs
from tests.learners import compute_probabilities, make_continued_pair, make_pair, train
from tests.learning_envs import get_task_name, measure_accuracy
from ugp_envs.registry import make_env_batch

RECIPES = {
    "advantage": {},
    "vtrace": {"loss": "vtrace", "reuse": 2},
    "ga3c": {"loss": "ga3c", "reuse": 1, "batch_size": 128},
}


def train_agent(definition, **changes):
    return train(*make_pair(tasks=[get_task_name(definition)], **changes)).checkpoint


@pytest.mark.parametrize("loss", RECIPES)
def test_the_reward_of_a_truncated_step_is_learned(loss):
    agent = train_agent(envs.RewardAtTruncationEnv, steps="20k", **RECIPES[loss])
    assert measure_accuracy(agent, times=[envs.SignEnv.length - 1]) == 1


@pytest.mark.parametrize("loss", RECIPES)
def test_a_truncated_step_bootstraps_from_its_final_observation(loss):
    agent = train_agent(envs.Detour, steps="12k", **RECIPES[loss])
    assert compute_probabilities(agent, *agent.specs, np.float32([[[1, 0, 0]]]))[0, 1] > 0.7


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("env", "steps"),
    [
        (envs.SignEnv, "10k"),
        (envs.OutlierEnv, "10k"),
        (envs.TinyRewardEnv, "10k"),
        (envs.HugeRewardEnv, "10k"),
        (envs.SparseEnv, "30k"),
        (envs.JackpotEnv, "30k"),
    ],
)
def test_the_policy_is_learned_at_any_reward_distribution(env, steps, seed):
    agent = train_agent(env, steps=steps, seed=seed, replay_steps="30k")
    assert measure_accuracy(agent) >= 0.9


@pytest.mark.slow
def test_a_recurring_outlier_outweighs_a_smaller_certain_reward():
    agent = train_agent(envs.RareJackpotEnv, steps="150k", replay_steps="300k")
    assert measure_accuracy(agent) >= 0.8, "clipping the outliers gives 0"


def test_the_widest_board_is_learned_and_retained():
    task, options = get_task_name(envs.Board), {"batch_size": 32, "reuse": 1, "rollout_length": 4}
    source = train_agent(envs.Board, steps=640, **options)
    options |= {"tasks": [get_task_name(envs.VectorCue)], "steps": 128, "recall_steps": 200}
    pair = make_continued_pair(source, **options, retention="clear", clear_megabytes=0.1)
    agent = train(*pair).checkpoint
    assert 0 < sum(array.nbytes for array in agent.retention.values()) <= 100_000
    boards = make_env_batch(task, protocol="sticky", count=50, seed=[7]).observations
    actions = compute_probabilities(agent, task, boards).argmax(-1)
    assert np.mean(actions == boards[:, 0, 0]) > 0.9


@pytest.mark.parametrize(
    "recipe",
    [{"loss": "vtrace", "reuse": 2}, {"preset": "paper", "learning_rate": 0.003}],
    ids=["vtrace", "ga3c"],
)
def test_the_other_objectives_learn_from_pixels(recipe):
    report = train(*make_pair(tasks=["Catch"], steps="25k", **recipe))
    assert np.mean([episode.score for episode in report.episodes[-300:]]) > 0.5
