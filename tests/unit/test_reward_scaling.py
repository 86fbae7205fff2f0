"""The reward scale, on synthetic rewards and across checkpoints."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.learners import make_pair
from tests.learning_envs import SignEnv, get_task_name
from ugp.data.replay_buffer import _compress_outliers
from ugp.learning.reward_scaling import RewardScaler
from ugp.storage.checkpoint import Checkpoint

STEP_COUNT = 20_000
DENSE_SCALE = 100 / 3  # of a reward of 1 at every step, at γ = 0.99


def compute_scale(rewards, episode_length=200):
    scaler, is_last = RewardScaler(0.99, 0), np.arange(1, STEP_COUNT + 1) % episode_length == 0
    for rollout in np.split(np.arange(STEP_COUNT), 100):
        scaler.add_rewards(np.float32(rewards)[rollout], is_last[rollout])
    return scaler.scale


def make_rewards(usual, rare, index):
    rewards = np.full(STEP_COUNT, usual, np.float32)
    rewards[index] = rare
    return rewards


@pytest.mark.parametrize("unit", [1e-4, 1, 1e4])
@pytest.mark.parametrize(
    ("rewards", "expected"),
    [
        (make_rewards(0, 0, 0), 0),
        (make_rewards(1, 1, 0), DENSE_SCALE),
        (make_rewards(1, -1e4, 0), DENSE_SCALE),
        (make_rewards(1, 1e30, 999), DENSE_SCALE),
        (make_rewards(1, -1e4, np.s_[7::2000]), DENSE_SCALE),
        (make_rewards(0, 5, 3000), 5),
        (make_rewards(0, [1e4, 1, 1, 1], [0, 3000, 6000, 9000]), 1),
        (make_rewards(1, -100, 3000), 100),
        (make_rewards(1e-3, 100, np.s_[199::200]), 100),
    ],
    ids=[
        "zero",
        "dense",
        "first-step-outlier",
        "last-step-outlier",
        "repeated-outliers",
        "sparse",
        "sparse-after-outlier",
        "rare-crash",
        "large-final-reward",
    ],
)
def test_the_scale_follows_all_rewards_but_outliers(rewards, expected, unit):
    assert compute_scale(unit * rewards) == pytest.approx(unit * expected, rel=1e-4)


@pytest.mark.parametrize(
    ("outlier_count", "expected"),
    [(1, 1 + np.log(30) / 10), (49, 10 * (1 + np.log(3) / 10)), (289, 30)],
)
def test_a_recurring_outlier_converges_to_its_full_size(outlier_count, expected):
    rewards, scaler = np.ones(100_000, np.float32), RewardScaler(0.99, 0)
    rewards[:outlier_count] = 1000  # 30 after scaling
    scaler.add_rewards(np.ones(100, np.float32), np.zeros(100, bool))
    scaler.add_rewards(rewards, np.zeros(len(rewards), bool))
    scaled = torch.tensor([1000, -1000, 1]) / scaler.scale
    trained = _compress_outliers(scaled, torch.tensor(scaler.bound))
    assert trained.tolist() == pytest.approx([expected, -expected, 0.03], rel=1e-4)


@pytest.mark.parametrize("has_statistics", [True, False], ids=["current", "version-0.1.0"])
def test_a_resumed_run_keeps_its_scale(has_statistics, tmp_path):
    task = get_task_name(SignEnv)
    collector, learner = make_pair(tasks=[task])
    rollout = collector.collect(learner.get_weights())
    learner.add_rollout(replace(rollout, rewards=np.full_like(rollout.rewards, 3e4)))
    checkpoint = learner.create_checkpoint()
    (checkpoint if has_statistics else replace(checkpoint, statistics={})).save(tmp_path / "saved")
    _, resumed = make_pair(Checkpoint.load(tmp_path / "saved"), tasks=[task])
    resumed.add_rollout(rollout)
    after = resumed.create_checkpoint()
    assert after.reward_scales == checkpoint.reward_scales == {task: pytest.approx(1e6)}
    counts = after.statistics[f"{task}/reward_counts"]
    assert counts.sum() == rollout.rewards.size * (1 + has_statistics)
