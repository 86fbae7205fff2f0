"""A private cluster forks its workers, which behave as freshly started ones do."""

import os
import sys

import psutil
import pytest
import ray

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers are forked on Linux only")


class Probe:
    def describe(self):
        is_preloaded = "ugp.learning.learner" in sys.modules
        return os.getppid(), is_preloaded, os.environ.get("GREETING")

    def draw_values(self):
        import random

        import numpy as np
        import torch

        return random.random(), np.random.rand(), torch.rand(1).item()


def start_probe(**options):
    ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])
    return ray.remote(num_cpus=0, **options)(Probe).remote()


def test_the_preloaded_modules_do_not_query_cuda(start):
    """A process that has initialized the CUDA driver cannot use it after a fork."""
    script = """
import sys, torch
from ugp.runtime.fork_server import PRELOADED_MODULES, preload_modules
torch.cuda.is_available = torch.cuda.device_count = torch.cuda._lazy_init = lambda: sys.exit(3)
preload_modules()
assert set(PRELOADED_MODULES) <= set(sys.modules)
"""
    command = start("python", "-c", script)
    assert command.wait() == 0, command.stderr


@pytest.mark.usefixtures("ray_session")
class TestForkedWorkers:
    def test_they_share_a_parent_that_has_one_thread(self):
        first, second = ray.get([start_probe().describe.remote() for _ in range(2)])
        assert first == second == (first[0], True, None)
        assert psutil.Process(first[0]).num_threads() == 1

    def test_their_global_generators_differ(self):
        draws = ray.get([start_probe().draw_values.remote() for _ in range(3)])
        assert [len(set(values)) for values in zip(*draws, strict=True)] == [3, 3, 3]

    def test_a_worker_with_a_runtime_environment_is_not_forked(self):
        probe = start_probe(runtime_env={"env_vars": {"GREETING": "hello"}})
        assert ray.get(probe.describe.remote())[1:] == (False, "hello")

    def test_workers_start_after_the_server_has_died(self):
        survivor = start_probe()
        server = psutil.Process(ray.get(survivor.describe.remote())[0])
        assert "ugp.runtime.embedded" in server.cmdline()
        server.suspend()
        worker_count = len(server.children())  # the idle ones are used first
        server.kill()
        probes = [start_probe() for _ in range(worker_count)]
        assert not all(ray.get(probe.describe.remote())[1] for probe in probes)
        assert ray.get(survivor.describe.remote())[1]
