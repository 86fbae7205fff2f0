"""The Atari envs, against Gymnasium's."""

import dataclasses
from functools import partial

import ale_py
import cv2
import gymnasium
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from ugp_envs.atari import PROTOCOLS, AtariEnv, RomSpec, get_atari_roms, get_protocol
from ugp_envs.env_batch import EnvBatch
from ugp_envs.names import resolve_tasks
from ugp_envs.registry import make_env_batch
from ugp_envs.resize import AreaResizer
from ugp_envs.sequential import SequentialHandler

gymnasium.register_envs(ale_py)


def make_atari_envs(task, protocol, seed=0):
    build_env = partial(AtariEnv, RomSpec.from_task(task), protocol)
    return EnvBatch(task, partial(SequentialHandler, build_env), [seed])


def make_env_pair(task, protocol, seed=5, **variant):
    """Return ugp's env and an unwrapped Gymnasium env, with their emulators in the same state."""
    protocol = dataclasses.replace(protocol, max_noops=0)
    reference = gymnasium.make(
        f"ALE/{task.split('-')[0]}-v5",
        frameskip=1,
        repeat_action_probability=protocol.sticky_probability,
        **variant,
    )
    reference.unwrapped.ale.setInt("random_seed", seed)
    reference.unwrapped.load_game()
    return make_atari_envs(task, protocol, seed), reference


@pytest.mark.parametrize(
    ("task", "variant"),
    [
        ("SpaceInvaders", {}),
        ("DemonAttack", {}),
        ("Breakout", {}),
        ("SpaceInvaders-m3d1", {"mode": 3, "difficulty": 1}),
    ],
)
def test_a_whole_episode_matches_gymnasiums_preprocessing(task, variant):
    envs, reference = make_env_pair(task, PROTOCOLS["sticky"], **variant)
    reference = gymnasium.wrappers.AtariPreprocessing(reference, noop_max=0)
    reference = gymnasium.wrappers.FrameStackObservation(reference, 4)
    observation, info = reference.reset()
    assert envs.spec.action_count == reference.action_space.n
    rng, rewards, lives_lost, terminated = np.random.default_rng(0), [], 0, False
    while not terminated:
        assert np.abs(envs.observations[0].astype(int) - observation).max() <= 1
        action, lives = int(rng.integers(envs.spec.action_count)), info["lives"]
        step = envs.step([action])
        observation, reward, terminated, _, info = reference.step(action)
        rewards.append(reward)
        lives_lost += step.life_lost[0]
        assert (step.rewards[0], step.terminated[0]) == (reward, terminated)
        assert step.life_lost[0] == (info["lives"] < lives)
        assert len(step.episodes) == terminated
    assert (step.episodes[0].score, step.episodes[0].length) == (sum(rewards), len(rewards))
    assert lives_lost >= 2 and not step.truncated[0]
    assert (envs.observations[0] == envs.observations[0, -1]).all(), (
        "a reset clears the frame stack"
    )


@pytest.mark.parametrize(("task", "frame_skip"), [("Phoenix", 4), ("SpaceInvaders", 3)])
def test_the_deterministic_protocol_is_ga3cs_preprocessing(task, frame_skip):
    envs, reference = make_env_pair(task, PROTOCOLS["deterministic"])
    reference.reset()
    for action in np.random.default_rng(0).integers(6, size=100).tolist():
        envs.step([action])
        screen = [reference.step(action)[0] for _ in range(frame_skip)][-1]
        grey = screen @ [0.299, 0.587, 0.114]
        stretched = np.uint8((grey - grey.min()) * 255 / np.ptp(grey) + 0.5)
        expected = Image.fromarray(stretched).resize((84, 84), Image.Resampling.BILINEAR)
        assert np.abs(envs.observations[0, -1].astype(int) - expected).max() <= 2
    assert envs.handler.max_steps == 100_000


@pytest.mark.parametrize(
    ("protocol", "expected"), [("deterministic", True), ("deterministic-v1", False)]
)
def test_space_invaders_bombs_are_visible(protocol, expected):
    """With no shot fired, only bombs cross the rows between the shields and the cannon."""
    envs = make_atari_envs("SpaceInvaders", PROTOCOLS[protocol])
    frames = [envs.step([0]) and envs.observations[0, -1, 71:73].copy() for _ in range(300)]
    assert np.any(frames) == expected


def test_version_1_of_the_deterministic_protocol_subsamples_every_fourth_frame():
    envs, reference = make_env_pair("SpaceInvaders", PROTOCOLS["deterministic-v1"])
    reference.reset()
    for action in np.random.default_rng(0).integers(6, size=100).tolist():
        envs.step([action])
        for _ in range(4):
            reference.step(action)
        screen = reference.unwrapped.ale.getScreenGrayscale()
        assert (envs.observations[0, -1] == cv2.resize(screen, (84, 84))).all()


@pytest.mark.parametrize(("protocol", "is_equal"), [("deterministic", True), ("sticky", False)])
def test_only_the_sticky_protocol_varies_between_seeds(protocol, is_equal):
    envs = make_env_batch("SpaceInvaders", protocol=protocol, count=2, seed=[0])
    for action in np.random.default_rng(0).integers(6, size=100).tolist():
        envs.step([action, action])
    assert (envs.observations[0] == envs.observations[1]).all() == is_equal


def test_the_time_limit_truncates_and_does_not_terminate():
    protocol = dataclasses.replace(PROTOCOLS["deterministic"], max_frames=40)
    envs = make_atari_envs("Phoenix", protocol)
    steps = [envs.step([0]) for _ in range(20)]
    assert [n for n, step in enumerate(steps, 1) if step.truncated[0]] == [10, 20]
    assert [episode.length for step in steps for episode in step.episodes] == [10, 10]
    assert not any(step.terminated[0] for step in steps)


def test_the_games_are_those_that_gymnasium_registers():
    registered = {spec.name for spec in gymnasium.registry.values() if spec.namespace == "ALE"}
    assert set(get_atari_roms()) == registered


def test_rewards_are_clipped_for_training_and_scores_are_not():
    envs = make_env_batch("SpaceInvaders", protocol="deterministic-v1", count=1, seed=[0])
    steps = [envs.step([1]) for _ in range(800)]
    assert {step.rewards[0] for step in steps} == {0, 1}
    assert next(episode.score for step in steps for episode in step.episodes) == 285


@pytest.mark.parametrize(
    ("name", "task"),
    [
        ("freeway-M1D1", "Freeway-m1d1"),
        ("ALE/Freeway-v5-mode2", "Freeway-m2d0"),
        ("space_invaders_m01_d1", "SpaceInvaders-m1d1"),
        ("Freeway-d1", "Freeway-m0d1"),
        ("Freeway-m0d0", "Freeway"),
        ("Phoenix-m0", "Phoenix"),
        ("DemonAttack-d1", "DemonAttack-m1d1"),  # whose modes start at 1
        ("ale_py:ALE/Pong-v5", "Pong"),
    ],
)
def test_a_mode_and_a_difficulty_have_one_name(name, task):
    assert resolve_tasks([name], None)[0] == [task]


@given(st.sampled_from([210, 214, 230, 250]), st.integers(0, 2**32))
def test_area_resizing_is_within_a_grey_level_of_opencv(height, seed):
    image = np.random.default_rng(seed).integers(256, size=(height, 160), dtype=np.uint8)
    actual = np.empty((84, 84), np.uint8)
    AreaResizer(image.shape, (84, 84))(image, actual)
    expected = cv2.resize(image, (84, 84), interpolation=cv2.INTER_AREA)
    assert np.abs(actual.astype(int) - expected).max() <= 1


@pytest.mark.parametrize(
    ("protocol", "action_count", "frame_skip", "max_steps"),
    [("noop", 4, 4, None), ("sticky+full", 18, 4, None), ("cora", 18, 4, 10_000)],
)
def test_a_protocol_has_its_actions_frame_skip_and_limit(
    protocol, action_count, frame_skip, max_steps
):
    envs = make_atari_envs("Breakout", get_protocol(protocol))
    emulator = envs.handler.envs[0]._ale
    before = emulator.getEpisodeFrameNumber()
    envs.step([0])
    assert emulator.getEpisodeFrameNumber() - before == frame_skip
    assert envs.spec.action_count == action_count and max_steps in (None, envs.handler.max_steps)


def test_machados_protocol_ends_an_episode_after_five_minutes():
    envs = make_atari_envs("Breakout", get_protocol("machado"))
    episodes = [episode for _ in range(3600) for episode in envs.step([0]).episodes]
    assert envs.spec.action_count == 18
    assert [(one.length, one.is_cut) for one in episodes] == [(3600, False)]


def test_fire_on_reset_serves_every_ball_for_an_agent_that_never_fires():
    envs = make_atari_envs("Breakout", get_protocol("noop"))
    steps = [envs.step([0]) for _ in range(400)]
    end = next(index for index, step in enumerate(steps) if step.terminated[0])
    assert sum(step.life_lost[0] for step in steps[: end + 1]) == 5
