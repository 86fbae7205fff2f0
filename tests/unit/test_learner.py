"""The learner and its replay buffer, fed by a collector in the same process."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from tests.learners import make_pair, make_settings, train
from ugp.data.replay_buffer import ReplayBuffer
from ugp.learning.calibration import CalibrationSampler
from ugp.learning.update_rules import compute_learning_rate
from ugp.models.normalizers import ImageNormalizer
from ugp.sampling.predictor import Predictor
from ugp.storage.checkpoint import Counters
from ugp_envs.spec import TaskSpec


def store_and_gather(options, rollout):
    """Write `rollout` to scattered slots of a buffer, and read it back as one batch."""
    settings = make_settings(**options, reuse=1, batch_size=8 * options["rollout_length"])
    buffer, slots = ReplayBuffer(settings, [TaskSpec(3), TaskSpec(4)], 6, "cpu"), [4, 5, 0, 2]
    buffer.write(slots, rollout, torch.from_numpy(frames := rollout.frames.decompress()), frames)
    buffer.select_batch(slots, [30, 1], [1, 1], lambda *_: pytest.fail("Catch is never truncated"))
    return buffer.gather_batch()


@hypothesis_settings(max_examples=15)
@given(length=st.integers(1, 12), seed=st.integers(0, 1000))
def test_the_learner_rebuilds_the_observations_that_the_actor_saw(length, seed):
    options = {"rollout_length": length, "seed": seed}
    (collector, learner), requests, predict = make_pair(**options), [], Predictor.predict
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            Predictor, "predict", lambda it, s, h: requests.append(s.copy()) or predict(it, s, h)
        )
        _, rollout, _ = (collector.collect(learner.get_weights()) for _ in range(3))
    observations = store_and_gather(options, rollout).observations
    np.testing.assert_array_equal(observations, np.stack(requests[length : 2 * length + 1], axis=2))


@pytest.mark.parametrize(("life_ends_return", "discount"), [(True, 0), (False, 0.5)])
def test_rewards_are_scaled_and_returns_end_where_they_should(life_ends_return, discount):
    options = {"rollout_length": 4, "discount": 0.5, "life_ends_return": life_ends_return}
    collector, learner = make_pair(**options)
    events = np.broadcast_to(np.eye(4, dtype=bool)[:, None, None], (4, 2, 4, 4))
    rollout = replace(
        collector.collect(learner.get_weights()),
        rewards=np.broadcast_to(np.float32([30, -15, 7.5, 0]), (2, 4, 4)),
        terminated=events[0],
        truncated=events[1],
        life_lost=events[2],
    )
    batch = store_and_gather(options, rollout)
    assert batch.rewards[0, 0].tolist() == [1, -0.5, 0.25, 0]
    assert batch.discounts[0, 0].tolist() == [0, 0.5, discount, 0.5]
    assert batch.is_reset[0, 0].tolist() == [True, True, False, False]


def test_steps_beyond_the_lag_limit_are_dropped_and_counted():
    collector, learner = make_pair(max_lag=1, batch_size=128, reuse=1, rollout_length=16)
    stale = collector.collect(learner.get_weights())
    for _ in range(4):
        learner.add_rollout(stale)
        while learner.prepare_batch():
            learner.update()
    report = learner.take_report(checkpoint=False)
    assert report.counters.steps == report.scalars["system/dropped_steps"] == 256
    assert report.scalars["system/policy_lag"] == 0.5


@pytest.mark.parametrize("optimiser", ["adam", "rmsprop"])
def test_a_resumed_learner_makes_the_same_next_update(optimiser):
    options = {"optimiser": optimiser, "batch_size": 128, "reuse": 1, "cooldown": 0}
    collector, first = make_pair(**options, steps=512)
    _, second = make_pair(train(collector, first).checkpoint, **options, steps=512)
    rollout = collector.collect(first.get_weights())
    for learner in (first, second):
        learner.add_rollout(rollout)
        learner.update()
    assert first.counters.steps == second.counters.steps == 640
    np.testing.assert_equal(first.get_weights().arrays, second.get_weights().arrays)


@pytest.mark.parametrize(("steps", "rate"), [(0, 2), (600, 2), (800, 1), (1000, 0), (1100, 0)])
def test_the_learning_rate_decays_linearly(steps, rate):
    settings = make_settings(steps=1000, learning_rate=2, cooldown=0.4)
    assert compute_learning_rate(settings, Counters(steps=steps)) == pytest.approx(rate)


def test_the_background_has_the_static_pixels_and_no_moving_ones():
    sampler, samples = CalibrationSampler(env_count=1), []
    for rollout in range(100):
        frames = torch.full((1, 1, 20, 84, 84), 40, dtype=torch.uint8)
        frames[..., 0, :] = 90
        frames[..., 1 + rollout // 4, :] = 255
        samples.append(sampler.add_frames(frames, 16 * rollout))
    normalizer, heads = ImageNormalizer(ga3c=False), torch.nn.Module()
    normalizer.register_state(heads, TaskSpec(1))
    normalizer.calibrate(heads, samples[31][0])
    assert heads.background[:, 0].tolist() == [90] + 83 * [40]
    assert all(sample is None for sample in samples[32:])


def test_only_an_interrupted_calibration_is_repeated():
    options = {"tasks": ["Catch"], "envs": 1}
    saved = train(*make_pair(**options, steps=64)).checkpoint
    for steps, is_repeated in ((800, True), (1600, False)):
        assert saved.is_calibrating == is_repeated
        saved.agent["heads.Catch.background"][:] = 7
        saved = train(*make_pair(saved, **options, steps=steps)).checkpoint
        assert saved.agent["heads.Catch.background"][0, 0] == (0 if is_repeated else 7)
