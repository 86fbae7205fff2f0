"""The models behind task inference, against values that are known by construction."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ugp.data.change_detection import ChangeDetector
from ugp.data.task_models import motion, outcomes
from ugp.data.task_models.dynamics import Events
from ugp.data.task_models.hashing import hash_rows
from ugp.data.task_models.regression import Regression, extract_samples
from ugp.data.transitions import Transitions
from ugp_envs.spec import Planes, TaskSpec

SPEC, ENV_COUNT = TaskSpec(2, 3), 16


def make_transitions(before, actions, rewards, after, earlier=None):
    earlier = before if earlier is None else earlier
    return Transitions(earlier, before, actions, rewards, after, np.zeros(len(before), bool))


def simulate_linear_task(rng, gain, scale=1.0):
    before, actions = scale * rng.normal(size=(256, 3)), rng.integers(2, size=256)
    after = before + gain * before[:, ::-1] * actions[:, None] + 1e-3 * rng.normal(size=(256, 3))
    return make_transitions(before, actions, np.ones(256), after)


def run_detector(detector, batches):
    """Return the active task after each batch."""
    indices = []
    for transitions in batches:
        arguments = transitions, Events.extract(transitions, SPEC), ENV_COUNT
        detector.inspect(*arguments)
        if not detector.is_suspicious:
            detector.add_segments(*arguments)
        indices.append(detector.active)
    return indices


def test_hashes_never_change_because_checkpoints_store_tables_of_them():
    assert hash_rows(np.arange(8, dtype=np.uint8).reshape(2, 4)).tolist() == [
        17642957665088337152,
        6667701131037246164,
    ]


def test_a_regression_agrees_with_numpys_least_squares():
    samples, _ = extract_samples(simulate_linear_task(np.random.default_rng(0), 0.1), SPEC)
    regression = Regression(samples)
    regression.add_samples(samples)
    weights, *_ = np.linalg.lstsq(*samples)
    errors, distances = regression.compute_errors(samples)
    expected = abs(samples.targets - samples.features @ weights)
    np.testing.assert_allclose(errors * distances.clip(min=1)[:, None], expected, atol=1e-6)
    assert distances.mean() == pytest.approx(1, rel=1e-3), "leverages sum to the feature count"


def test_only_an_unseen_outcome_of_a_familiar_context_is_a_contradiction():
    def extract(frame, reward, next_frame, count=1):
        before, after = (np.full((count, 3), x, np.float32) for x in (frame, next_frame))
        actions, rewards = np.zeros(count, int), np.full(count, reward)
        return outcomes.extract_outcomes(make_transitions(before, actions, rewards, after))

    outcomes.count_outcomes(counts := outcomes.allocate_outcome_counts(), extract(1, 2.0, 2, 10))
    cases = {
        (1, 5.0, 2): [0, 0, 0],
        (1, 2.0, 3): [1, 0, 0],
        (1, -2.0, 2): [0, 1, 1],
        (1, np.nan, 2): [0, np.nan, np.nan],
        (7, 0.0, 2): [np.nan] * 3,
    }
    for case, expected in cases.items():
        np.testing.assert_equal(
            outcomes.find_contradictions(counts, extract(*case))[:, 0], expected
        )


@given(column=st.integers(10, 70), speeds=st.sets(st.integers(2, 5), min_size=2, max_size=2))
def test_motion_features_depend_on_speed_and_not_on_the_column(column, speeds):
    def extract(x, speed):
        frames = np.zeros((3, 1, 84, 84), np.uint8)
        for t in range(3):
            frames[t, 0, 40 + (t - 2) * speed, x] = 200
        transitions = make_transitions(frames[1], np.zeros(1, int), np.zeros(1), *frames[::-2])
        return motion.extract_motion(transitions).features.tolist()

    first, second = speeds
    assert extract(column, first) == extract(5, first) != extract(column, second)


def test_motion_evidence_is_the_poisson_ratio_of_the_decisive_features():
    rates = np.zeros((2, motion.FEATURE_COUNT))
    rates[:, :2] = [[0.3, 0.5], [0, 0.1]]  # the second feature is common in both tasks
    events = motion.MotionEvents(np.array([0, 0, 1]), np.array([0, 1, 1]))
    first, second = motion.compute_motion_evidence(rates, events, 2)
    assert first - second == pytest.approx([np.log(15) - 0.28, -0.28])


@pytest.mark.parametrize("seed", range(3))
def test_other_dynamics_are_a_change_and_other_states_are_not(seed):
    rng, detector = np.random.default_rng(seed), ChangeDetector(SPEC, ENV_COUNT, 4)
    phases = [(0.1, 1), (0.1, 3), (0.2, 1), (0.1, 0.3)]
    batches = (simulate_linear_task(rng, *phase) for phase in phases for _ in range(12))
    assert run_detector(detector, batches) == [0] * 26 + [1] * 10 + [0] * 12


def test_a_change_in_a_few_transitions_of_a_deterministic_task_is_detected():
    """A trained policy may take the affected actions on few of its steps."""
    spec, rng = TaskSpec(8, 3, planes=(Planes(0, (1, 3, 1), "ids"),)), np.random.default_rng(0)
    detector = ChangeDetector(spec, ENV_COUNT, 4)
    for index in range(50):
        assert detector.active == 0 or index > 40
        actions, before = np.tile(np.arange(8), 32), rng.integers(2, size=(256, 1)).repeat(3, 1)
        after = before ^ ((actions == 0) & (index >= 40))[:, None]
        transitions = make_transitions(
            np.float32(before), actions, np.zeros(256), np.float32(after)
        )
        arguments = transitions, Events.extract(transitions, spec), ENV_COUNT
        detector.inspect(*arguments)
        if not detector.is_suspicious:
            detector.add_segments(*arguments)
    assert detector.active == 1


def detect_in_images(draw_frames, round_count):
    """Return the last active task, where `draw_frames(round)` is [8 envs, 16 steps, 84, 84]."""
    spec, detector, held = TaskSpec(2), ChangeDetector(TaskSpec(2), 8, 4), []
    for index in range(round_count):
        frames = draw_frames(index).reshape(-1, 84, 84)
        before, zeros = np.roll(frames, 1, 0), np.zeros(len(frames))
        transitions = make_transitions(before, zeros.astype(int), zeros, frames)
        held.append((transitions, Events.extract(transitions, spec), 8))
        detector.inspect(*held[-1])
        while held and not detector.is_suspicious:
            detector.add_segments(*held.pop(0))
    return detector.active


@pytest.mark.parametrize(("object_count", "expected"), [(3, 1), (300, 0)])
def test_a_new_shape_is_a_change_unless_the_whole_scene_moves(object_count, expected):
    rng = np.random.default_rng(0)

    def draw_frames(index):
        frames = np.zeros((128, 84, 84), np.uint8)
        frames[np.arange(128)[:, None], *rng.integers(80, size=(2, 128, object_count))] = 255
        frames[::4, 40:47, 82:] = 255 * (index >= 66)
        return frames

    assert detect_in_images(draw_frames, 78) == expected


def test_a_scene_that_spreads_over_the_envs_is_no_change_while_rollouts_are_held(monkeypatch):
    monkeypatch.setattr(ChangeDetector, "is_suspicious", property(lambda _: rounds[-1] >= 10))
    rounds = []

    def draw_frames(index):
        rounds.append(index)
        frames = np.full((8, 16, 84, 84), 255, np.uint8)
        frames[: max(0, index - 9) // 3] = 100
        return frames

    assert detect_in_images(draw_frames, 40) == 0
