"""The numbers in a Gymnasium env's `info`."""

import numpy as np
import pytest

from tests.sample_envs import get_task_name
from ugp_envs.episode_info import MAX_INFO_KEYS, EpisodeInfo
from ugp_envs.registry import make_env_batch


def summarize(*infos):
    episode_info = EpisodeInfo()
    for info in infos:
        episode_info.update(info)
    return episode_info.get_numbers()


@pytest.mark.parametrize("value", [1, 1.0, True, np.True_, np.float32(1), np.ones((1, 1), "int8")])
def test_every_scalar_type_is_a_number(value):
    assert summarize({"x": value, "success": value}) == {"x": 1, "success": 1}


@pytest.mark.parametrize("value", ["1", None, {}, np.ones(2), np.nan, -np.inf, 10**400, 1e39, 1j])
def test_other_values_are_omitted(value):
    assert summarize({"x": value, "success": value, 7: 1}) == {}


def test_success_is_the_maximum_and_other_keys_have_their_last_value():
    steps = [{"success": value, "is_success": value} for value in (0, 1, 0)]
    assert summarize(*steps) == {"success": 1, "is_success": 0}


def test_the_key_count_is_limited_across_episodes():
    episode_info, keys = EpisodeInfo("goal"), set()
    for index in range(2 * MAX_INFO_KEYS):
        episode_info.reset()
        episode_info.update({f"key{index}": 0})
        keys |= episode_info.get_numbers().keys()
    episode_info.update({"success": 1, "goal": 2})
    assert episode_info.get_numbers() == {"success": 1, "goal": 2}
    assert len(keys) + 2 == MAX_INFO_KEYS


def test_a_reset_clears_success():
    episode_info = EpisodeInfo()
    episode_info.update({"success": 1})
    episode_info.reset()
    episode_info.update({"success": 0})
    assert episode_info.get_numbers() == {"success": 0}


def test_each_episode_has_the_info_of_its_own_env():
    envs = make_env_batch(get_task_name("ReportingEnv"), protocol="sticky", count=3, seed=[0])
    episodes = [episode for _ in range(20) for episode in envs.step([0, 1, 0]).episodes]
    assert len({episode.score for episode in episodes}) > 1
    assert [one.info for one in episodes] == [
        {"success": 1, "total": one.score} for one in episodes
    ]
