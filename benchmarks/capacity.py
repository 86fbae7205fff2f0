"""The cost of a step on the learner's node, excluding the gradient, by actor count.

The actors, on a second node, repeat one real Atari rollout, so collecting it costs nothing.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import psutil

from benchmarks.cluster import LEARNER_LABEL, local_cluster
from benchmarks.measurement import ResultCache, print_table
from benchmarks.processes import CHECKOUT

_ACTOR_COUNTS = (1, 2, 4, 8, 16, 32)
_SECONDS = 5


def _run_on_cluster(directory: Path) -> list[list[float]]:
    with local_cluster() as cluster:
        cluster.env["PYTHONPATH"] = str(CHECKOUT)
        head = cluster.start_head("--num-cpus=1", LEARNER_LABEL)
        cluster.add_node(f"--num-cpus={max(_ACTOR_COUNTS)}")
        (raylet,) = head.find_programs("raylet")
        command = cluster.run("python", "-m", __name__, raylet.pid, directory / "rows")
        if command.wait(600):
            raise RuntimeError(command.stderr)
        return json.loads((directory / "rows").read_text())


def _measure_costs(raylet: psutil.Process) -> list[list[float]]:
    import dataclasses

    import ray

    from ugp.config.resolution import merge_request, resolve
    from ugp.learning.learner import Learner
    from ugp.runtime.actor import Actor
    from ugp.runtime.capacity import Capacity
    from ugp.runtime.learner_service import LearnerService, MembershipUpdate
    from ugp.runtime.rollout_fetcher import RolloutSource
    from ugp.runtime.sizing import get_flow_limits, plan_resources
    from ugp.sampling.collector import RolloutCollector

    class NoGradientLearner(LearnerService):
        def skip_gradients(self) -> None:
            self._learner._update_rule._run_graph = lambda: None
            self._learner._calibration = None

        def get_cpu_seconds(self) -> float:
            return time.process_time()

    class RepeatingActor(Actor):
        def __init__(self, rollout: Any) -> None:
            self._rollout = rollout

        def collect(self, weights: Any, *_: int) -> Any:
            return dataclasses.replace(self._rollout, version=2**62)

    settings = resolve(merge_request({"steps": 10**12}))
    plan = plan_resources(settings, Capacity(cores=2, learner_node_cores=2, gpus=0), gpu=False)
    collector = RolloutCollector(settings, plan, (0,), known_specs={})
    weights = Learner(settings, plan, collector.get_specs()).get_weights()
    rollout = [collector.collect(weights) for _ in range(12)][-1]  # from the middle of the episodes
    ray.init(log_to_driver=False)
    remote: Any = ray.remote
    learner = (
        remote(NoGradientLearner)
        .options(num_cpus=1, label_selector={"ugp/role": "learner"})
        .remote()
    )
    learner.initialize.remote(None, use_gpu=False)
    learner.prepare.remote(settings, plan, collector.get_specs(), None, None, 600)
    learner.skip_gradients.remote()
    ray.get(learner.start.remote([]))

    def train_and_read_counters(
        seconds: float, joined: list[RolloutSource]
    ) -> tuple[int, float, float]:
        size, lag = get_flow_limits(settings, plan.envs_per_task, len(actors))
        update = MembershipUpdate(
            joined=joined, actor_count=len(actors), queue_size=size, max_lag=lag
        )
        steps = ray.get(learner.train.remote(seconds, False, update)).report.counters.steps
        return steps, ray.get(learner.get_cpu_seconds.remote()), sum(raylet.cpu_times()[:2])

    rows, actors = [], list[Any]()
    for count in _ACTOR_COUNTS:
        new_actors = [
            remote(num_cpus=1)(RepeatingActor).remote(rollout) for _ in range(count - len(actors))
        ]
        nodes = ray.get([actor.get_node_id.remote() for actor in new_actors])
        actors += new_actors
        before = train_and_read_counters(
            1, [RolloutSource(0, *pair) for pair in zip(new_actors, nodes, strict=True)]
        )
        after = train_and_read_counters(_SECONDS, [])
        steps, learner_cpu, raylet_cpu = (b - a for a, b in zip(before, after, strict=True))
        rows.append([count, steps / _SECONDS, 1e6 * learner_cpu / steps, 1e6 * raylet_cpu / steps])
    return rows


def run_benchmark(results: ResultCache) -> None:
    rows = [
        [count, f"{rate:,.0f}", f"{learner_cpu:.1f}", f"{raylet:.1f}"]
        for count, rate, learner_cpu, raylet in results.measure("capacity", _run_on_cluster)
    ]
    print_table(["Actors", "Steps/s", "Learner, µs a step", "Its raylet, µs a step"], rows)


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(_measure_costs(psutil.Process(int(sys.argv[1])))))
