"""Truncations and env failures, from the collector to the batch and the learner's report."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.learners import make_pair, make_settings
from tests.learning_envs import ImageCounter, VectorCounter, WideVectorCounter, get_task_name
from ugp.data.replay_buffer import ReplayBuffer
from ugp_envs.env_batch import EnvBatch

ENV_COUNT, LENGTH = 6, 8


def make_options(*handlers):
    env_count = ENV_COUNT * len(handlers)
    sizes = {"envs": env_count, "rollout_length": LENGTH, "batch_size": env_count * LENGTH}
    return {"tasks": [get_task_name(handler) for handler in handlers], "reuse": 1, **sizes}


def gather_batch(options, collector, rollout, compute_values):
    specs, slots = list(collector.get_specs().values()), [6, 0, 1, 2, 4, 3]
    buffer = ReplayBuffer(make_settings(**options), specs, 7, "cpu")
    buffer.write(slots, rollout, torch.from_numpy(frames := rollout.frames.decompress()), frames)
    ones = [1.0] * len(options["tasks"])
    buffer.select_batch(slots, ones, ones, compute_values)
    return buffer.gather_batch()


def encode_levels(levels):
    """Map a stack of frame levels [..., history] to one value, exactly representable in float32."""
    return (levels % 64 * 64.0 ** torch.arange(levels.shape[-1])).sum(-1)


@pytest.mark.parametrize("handlers", [[ImageCounter], [VectorCounter, WideVectorCounter]])
def test_every_truncated_step_has_the_value_of_its_final_observation(handlers):
    collector, learner = make_pair(**(options := make_options(*handlers)))
    _, rollout = (collector.collect(learner.get_weights()) for _ in range(2))

    def compute_values(observations, task):
        assert (
            learner.objective.compute_final_values(observations, task).shape
            == observations.shape[1:2]
        )
        return encode_levels(observations[0].flatten(2)[..., 0]) + options["tasks"].index(task)

    batch = gather_batch(options, collector, rollout, compute_values)
    levels = batch.observations[:, :, :-1].flatten(4)[..., 0]
    final_levels = torch.cat([levels[..., 1:], levels[..., -1:] + 1], -1)
    expected = encode_levels(final_levels) + torch.arange(len(handlers))[:, None, None]
    assert batch.is_reset[0].sum(-1).tolist() == [8, 4, 3, 2, 2, 1]
    assert batch.final_values[batch.is_reset].tolist() == expected[batch.is_reset].tolist()
    assert batch.is_valid.all() and batch.discounts.all() and batch.rewards.all()


def test_an_overwritten_slot_forgets_its_final_observations():
    collector, learner = make_pair(**(options := make_options(VectorCounter)))
    truncated = collector.collect(learner.get_weights())
    buffer = ReplayBuffer(make_settings(**options), [*collector.get_specs().values()], 6, "cpu")
    for rollout in (truncated, replace(truncated, final_observations={})):
        buffer.write(
            range(6), rollout, torch.from_numpy(frames := rollout.frames.decompress()), frames
        )
    buffer.select_batch(
        range(6), [1.0], [1.0], lambda *_: pytest.fail("a stale observation was read")
    )


def test_a_failed_step_is_invalid_restarts_the_frame_stack_and_is_reported(monkeypatch):
    collector, learner = make_pair(**(options := make_options(ImageCounter)))
    step, times = EnvBatch.step, iter(range(LENGTH))

    def step_with_failure(envs, actions):
        result = step(envs, actions)
        if next(times) != 2:
            return result
        envs.observations[5] = 7
        return replace(result, errors={5: "OSError: lost"})

    monkeypatch.setattr(EnvBatch, "step", step_with_failure)
    rollout = collector.collect(learner.get_weights())
    batch = gather_batch(options, collector, rollout, learner.objective.compute_final_values)
    assert (~batch.is_valid).nonzero().tolist() == [[0, 5, 2]] and batch.is_reset[0, 5, 2]
    assert (batch.observations[0, 5, 3] == 7).all()
    np.testing.assert_equal(batch.observations[0, 5, 4, :3].numpy(), 7)
    learner.add_rollout(rollout)
    first, second = (learner.take_report(checkpoint=False) for _ in range(2))
    assert first.env_errors == [(options["tasks"][0], "OSError: lost")] and not second.env_errors
    assert first.scalars["system/env_failures"] == second.scalars["system/env_failures"] == 1
