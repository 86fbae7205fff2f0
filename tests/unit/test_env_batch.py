"""`EnvBatch` on Gymnasium envs and handlers: episode limits, errors and invalid output."""

import gymnasium
import numpy as np
import pytest

from tests.sample_envs import FlakyHandler, get_task_name
from ugp_envs.env_batch import MAX_CONSECUTIVE_FAILURES, EnvBatch
from ugp_envs.errors import InvalidEnvOutputError
from ugp_envs.names import resolve_tasks
from ugp_envs.registry import make_env_batch


def make_envs(task, count=1):
    return make_env_batch(task, protocol="sticky", count=count, seed=[0])


@pytest.mark.parametrize(
    ("name", "task"),
    [
        (" cartpole-V1", "CartPole-v1"),
        ("CartPole", "CartPole-v1"),
        ("Blackjack", "Blackjack"),
        ("Blackjack-v1", "Blackjack-v1"),
        ("./tests/sample_envs.py:plaincartpole-v0", "tests.sample_envs:PlainCartPole-v0"),
    ],
)
def test_an_id_has_one_canonical_name(name, task):
    assert resolve_tasks([name], None)[0] == [task]


def test_episodes_match_gymnasiums_and_a_truncation_keeps_its_final_frame():
    envs, reference = make_envs("MountainCar-v0"), gymnasium.make("MountainCar-v0").unwrapped
    start_positions = []
    for _ in range(2):
        start_positions.append(envs.observations[0, 0, 0])
        reference.state = envs.observations[0, 0].copy()
        for _ in range(199):
            assert not envs.step([2]).episodes
            np.testing.assert_allclose(envs.observations[0, 0], reference.step(2)[0], atol=1e-5)
        last = envs.step([2])
        assert last.truncated[0] and not last.terminated[0]
        assert (last.episodes[0].score, last.episodes[0].is_cut) == (-200, False)
        np.testing.assert_allclose(last.final_frames[0], reference.step(2)[0], atol=1e-5)
    assert start_positions[0] != start_positions[1]


def test_a_reward_in_an_array_is_a_number():
    envs = make_envs(get_task_name("BoxedRewardEnv"))
    steps = [envs.step([int(envs.observations[0, 0, 0])]) for _ in range(4)]
    assert steps[-1].episodes[0].score == 4


def test_only_the_env_that_raises_is_rebuilt():
    envs, failure_count = make_envs(get_task_name("FlakyEnv"), 4), 0
    for _ in range(200):
        before = list(envs.handler.envs)
        step = envs.step(envs.observations[:, 0, 0].astype(int).tolist())
        failure_count += len(step.errors)
        for row, (old, new) in enumerate(zip(before, envs.handler.envs, strict=True)):
            assert (old is not new) == (row in step.errors) == (step.rewards[row] == 0)
        assert all("the simulator crashed" in message for message in step.errors.values())
        assert all((episode.score, episode.length) == (4, 4) for episode in step.episodes)
    assert failure_count > 10


def test_a_handler_that_raises_is_rebuilt_whole():
    envs = EnvBatch("flaky", FlakyHandler, [0, 1])
    steps = [envs.step([0, 0]) for _ in range(3)]
    assert [list(step.errors) for step in steps] == [[], [], [0, 1]]
    assert envs.observations.ravel().tolist() == [7, 7] and not steps[-1].rewards.any()


def test_a_persistent_failure_raises_the_envs_own_error():
    envs = make_envs(get_task_name("BrokenEnv"))
    for _ in range(3 * MAX_CONSECUTIVE_FAILURES - 1):
        envs.step([0])
    with pytest.raises(RuntimeError, match="the simulator crashed"):
        envs.step([0])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("LateNanRewardEnv", "the reward is nan"),
        ("LateInfiniteObservationEnv", "the observation is inf at index 0"),
    ],
)
def test_a_value_that_is_not_finite_names_the_task_and_the_field(name, message):
    envs = make_envs(get_task_name(name))
    for _ in range(39):
        envs.step([0])
    with pytest.raises(InvalidEnvOutputError, match=f"{name}: {message}"):
        envs.step([0])
