"""The upper bound on throughput, from the cost of the emulator, inference and the update.

Each part is timed in isolation, with a copy on every core, because cores share caches and memory.
"""

import multiprocessing
import time
from collections.abc import Callable
from pathlib import Path
from statistics import harmonic_mean
from typing import Any

import numpy as np

from ugp.config.resolution import merge_request, resolve
from ugp.config.schema import Settings
from ugp.data.messages import Weights
from ugp.learning.learner import Learner
from ugp.objectives.registry import build_agent
from ugp.runtime.capacity import Capacity
from ugp.runtime.limits import get_cpu_limit
from ugp.runtime.process import prepare_process
from ugp.runtime.sizing import plan_resources
from ugp.sampling.collector import RolloutCollector
from ugp.sampling.predictor import build_predictor
from ugp_envs.registry import make_env_batch

CORES = get_cpu_limit()
_ENVS = 16
_SECONDS = 4
ONE_CORE = {
    "actors": 1,
    "envs": _ENVS,
    "threads": 1,
    "device": "cpu",
    "queue_size": 1,
    "max_lag": 10**9,
}

Workload = Callable[[], tuple[int, float]]  # runs some steps; returns their count and duration


def _time_call(steps: int, workload: Callable[[], object]) -> tuple[int, float]:
    start = time.perf_counter()
    workload()
    return steps, time.perf_counter() - start


def _build_emulator_workload(settings: Settings) -> Workload:
    envs = make_env_batch(settings.tasks[0], protocol=settings.protocol, count=_ENVS, seed=[0])
    rng = np.random.default_rng(0)
    return lambda: _time_call(
        _ENVS, lambda: envs.step(rng.integers(envs.spec.action_count, size=_ENVS).tolist())
    )


def _build_inference_workload(settings: Settings) -> Workload:
    (task,) = settings.tasks
    envs = make_env_batch(task, protocol=settings.protocol, count=_ENVS, seed=[0])
    specs = {task: envs.spec}
    predictor = build_predictor(settings, specs, seed=[0])
    predictor.load(Weights(build_agent(settings, specs).get_arrays(), 0))
    states = np.zeros((1, _ENVS, settings.state_size), np.float32)
    return lambda: _time_call(_ENVS, lambda: predictor.predict(envs.observations[None], states))


def _build_update_workload(settings: Settings) -> Workload:
    plan = plan_resources(settings, Capacity(cores=1, learner_node_cores=1, gpus=0), gpu=False)
    collector = RolloutCollector(settings, plan, (0,), known_specs={})
    learner = Learner(settings, plan, collector.get_specs())
    rollout = collector.collect(learner.get_weights())

    def run_update() -> tuple[int, float]:
        while not learner.prepare_batch():
            learner.add_rollout(rollout)
        return _time_call(settings.new_step_count, learner.update)

    return run_update


PARTS = {
    "emulator": _build_emulator_workload,
    "inference": _build_inference_workload,
    "update": _build_update_workload,
}


def _time_part(part: str, request: dict[str, Any], barrier: Any, costs: Any) -> None:
    prepare_process()
    workload = PARTS[part](resolve(merge_request(request | ONE_CORE)))
    for _ in range(3):
        workload()
    barrier.wait()
    deadline, samples = time.monotonic() + _SECONDS, []
    while time.monotonic() < deadline:
        samples.append(workload())
    steps, seconds = np.sum(samples, axis=0)
    costs.put(1e6 * seconds / steps)


def measure_microseconds(_: Path, part: str, request: dict[str, Any]) -> float:
    """Return the core time of one step of `part`."""
    context = multiprocessing.get_context("fork")
    barrier, costs = context.Barrier(CORES), context.Queue()
    for _core in range(CORES):
        context.Process(target=_time_part, args=(part, request, barrier, costs)).start()
    return harmonic_mean([costs.get(timeout=120) for _core in range(CORES)])


def to_steps_per_second(*costs: float) -> float:
    """Return the machine's throughput if a step cost only the sum of `costs` microseconds."""
    return CORES * 1e6 / sum(costs)
