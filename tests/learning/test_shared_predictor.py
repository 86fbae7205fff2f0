"""The shared predictor and its double-buffered collectors, on each device and without Ray."""

import sys
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.learners import make_pair, make_plan, make_settings
from tests.learning_envs import Detour, get_task_name
from ugp.learning.learner import Learner
from ugp.sampling.collector import RolloutCollector
from ugp.sampling.inference_channel import SharedMemoryClient, create_address
from ugp.sampling.inference_server import InferenceServer
from ugp.sampling.predictor import build_predictor

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="a shared predictor needs Linux")
on_each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)


@contextmanager
def serve(collector_count=1, **changes):
    """Yield a learner, its running server, and collectors that call that server."""
    settings, address = make_settings(**changes), create_address()
    plan = make_plan(settings)
    collectors = [
        RolloutCollector(settings, plan, (seed,), known_specs={}, predictor=address)
        for seed in range(collector_count)
    ]
    learner = Learner(settings, plan, collectors[0].get_specs())
    server = InferenceServer(
        learner.get_acting_state(), settings, learner.agent.specs, plan.envs_per_task, address
    )
    server.start(0)
    try:
        yield learner, server, collectors
    finally:
        server.close()


def collect_concurrently(collectors):
    rollouts = []
    threads = [
        threading.Thread(target=lambda one=one: rollouts.append(one.collect(None)))
        for one in collectors
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(rollouts) == len(collectors)
    return rollouts


@on_each_device
@pytest.mark.parametrize(
    "changes",
    [
        {"envs": 6},
        {"envs": 2},
        {"tasks": [get_task_name(Detour)], "envs": 3},
        {"tasks": ["tests.space_envs:MemoryEnv"], "core": "gru", "envs": 5},
        {"tasks": ["tests.space_envs:BoxEnv"], "envs": 3},
        {"tasks": ["tests.space_envs:InfoMaskEnv", "Catch"], "envs": 6},
    ],
    ids=str,
)
def test_each_action_comes_from_its_own_envs_observation(changes, device):
    """The learner recomputes the recorded log-probabilities from the stored frames."""
    changes = {"loss": "vtrace", "precision": "float32", "reuse": 1, "batch_size": 1} | changes
    with serve(3, **changes, device=device) as (learner, server, collectors):
        learner._calibration, agent, tasks = None, learner.agent, learner._settings.tasks
        for task in tasks:  # so that the policy depends strongly on the observation
            agent.get_heads(task).policy.weight.data *= 100
        server.publish_weights(1)
        torch.get_device_module(device).synchronize()
        for rollout in collect_concurrently(collectors) + collect_concurrently(collectors):
            assert rollout.version == 1 and rollout.log_probs.std() > 0.1
            learner.add_rollout(rollout)
            while learner.prepare_batch():
                slots, _ = learner._sampler.sample_slots(np.random.default_rng(0))
                scales = [1] * len(tasks)
                learner._buffer.select_batch(slots, scales, scales, learner._compute_final_values)
                batch, heads = learner._buffer.gather_batch(), agent.stack_heads(tasks)
                inputs = batch.sequences or batch.observations.flatten(1, 2)
                features = agent.encode(agent.normalize(inputs, heads))
                policy, _ = agent.apply_heads(features, heads, inputs, (1, 17))
                expected = policy[:, :, :-1].log_prob(batch.actions)
                torch.testing.assert_close(batch.log_probs, expected, atol=0.03, rtol=0)


def test_one_group_steps_while_the_other_awaits_its_actions(monkeypatch):
    calls = []
    for name in ("submit", "result"):

        def record(self, group, *arguments, name=name, call=getattr(SharedMemoryClient, name)):  # noqa: B008
            calls.append(f"{name} {group}")
            return call(self, group, *arguments)

        monkeypatch.setattr(SharedMemoryClient, name, record)
    with serve(rollout_length=2) as (_, _, (collector,)):
        collector.collect(None)
    assert ", ".join(calls) == (
        "submit 0, submit 1, result 0, submit 0, result 1, submit 1, result 0, result 1"
    )


def test_inference_does_not_wait_for_weights_that_are_queued_behind_an_update(monkeypatch):
    with serve() as (_, server, (collector,)):
        assert collector.collect(None).version == 0
        event = SimpleNamespace(record=lambda: None, query=lambda: False)
        monkeypatch.setattr(torch.cpu, "Event", lambda: event)
        server.publish_weights(5)
        server.publish_weights(6)  # skipped, since it would overwrite the snapshot
        assert collector.collect(None).version == 0
        event.query = lambda: True
        assert collector.collect(None).version == 5


@pytest.mark.gpu
def test_inference_finishes_during_the_learners_queued_kernels():
    with serve(device="cuda") as (_, server, (collector,)):
        collector.collect(None)
        torch.cuda._sleep(4 * 10**9)  # clock cycles
        server.publish_weights(1)
        assert collector.collect(None).version == 0
        assert not torch.cuda.current_stream().query()


def test_an_actor_that_leaves_with_a_request_in_flight_does_not_stop_the_server():
    with serve(2) as (_, server, (leaving, staying)):
        leaving.collect(None)
        leaving._client._socket.send(b"\0")
        leaving._client._socket.close()
        staying.collect(None)
        deadline = time.monotonic() + 10
        while len(server._selector.get_map()) > 2 and time.monotonic() < deadline:
            time.sleep(0.01)
        assert len(server._selector.get_map()) == 2, "the listener and one actor"
        server.raise_if_failed()


def test_a_failed_server_reports_its_error_and_releases_its_actors():
    with serve() as (_, server, (collector,)):
        server._predictor.predict_batch = lambda *_: 1 / 0
        with pytest.raises(ConnectionError):
            collector.collect(None)
        with pytest.raises(ZeroDivisionError):
            server.raise_if_failed()


@on_each_device
def test_an_agent_learns_through_the_shared_predictor(device):
    with serve(2, tasks=["Catch"], steps="10k", device=device) as (learner, server, collectors):
        while not learner.finished:
            server.publish_weights(learner.counters.updates)
            for rollout in collect_concurrently(collectors):
                learner.add_rollout(rollout)
                while learner.prepare_batch():
                    learner.update()
        episodes = learner.take_report(checkpoint=False).episodes
    assert np.mean([episode.score for episode in episodes[-200:]]) > 0.6


def test_a_local_predictor_gets_a_mixed_precision_trunk_in_bfloat16():
    collector, learner = make_pair(precision="float32")
    full = learner.get_weights()
    learner.agent.uses_autocast = True
    half = learner.get_weights()
    sizes = [sum(array.nbytes for array in one.arrays.values()) for one in (full, half)]
    assert sizes[1] < 0.55 * sizes[0]
    predictor = build_predictor(learner._settings, collector.get_specs(), seed=[0])
    predictor.load(half)
    for name, tensor in learner.agent.state_dict().items():
        expected = tensor.bfloat16().float() if name.startswith("trunk") else tensor
        assert torch.equal(predictor._agent.state_dict()[name], expected), name
