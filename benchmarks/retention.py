"""The throughput of the retention methods, and the time of `--from`, a study and a report."""

import time
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from benchmarks.commands import UGP_COMMAND, build_train_command
from benchmarks.measurement import ResultCache, print_table, time_command
from benchmarks.upper_bound import ONE_CORE
from ugp.config.resolution import merge_request, resolve_continuation
from ugp.data.reservoir import CompressedReservoir, Quota
from ugp.learning.learner import Learner
from ugp.runtime.capacity import Capacity
from ugp.runtime.process import prepare_process
from ugp.runtime.sizing import plan_resources
from ugp.sampling.collector import RolloutCollector
from ugp.sampling.policy import visit_observations
from ugp.storage.run_directory import load_agent_checkpoint
from ugp_envs.reference_scores import RANDOM_AND_HUMAN

_METHODS = ("none", "ewc", "lwf", "clear")
_ROLLOUT_COUNT = 40
_MANY_GAMES = tuple(RANDOM_AND_HUMAN)[:20]


def _train_on_many_games(directory: Path) -> float:
    """The budget is enough to measure the games' backgrounds."""
    flags = "--tasks", *_MANY_GAMES, "--envs=20", "--actors=1", "--steps=12k"
    return time_command(build_train_command(directory / "run", *flags), directory)


def _measure_costs(_: Path, agent: Path) -> dict[str, Any]:
    """Train on Phoenix on one core. The methods are interleaved, so that timing drift cancels."""
    prepare_process()
    source, rng = load_agent_checkpoint(agent), np.random.default_rng(0)
    quota = Quota(2000 // len(source.specs), 10**9)
    reservoirs = {
        task: CompressedReservoir.sample(
            visit_observations(source, task, steps=2 * quota.states, seed=(0,)), quota, rng
        )
        for task in source.specs
    }
    learners, consolidation_seconds = dict[str, Learner](), {}
    for method in _METHODS:
        request = merge_request(
            ONE_CORE, {"source": str(agent), "tasks": "Phoenix", "retention": method}
        )
        settings = resolve_continuation(request, source.settings, source.specs)
        plan = plan_resources(settings, Capacity(cores=1, learner_node_cores=1, gpus=0), gpu=False)
        if not learners:
            collector = RolloutCollector(settings, plan, (0,), known_specs={})
        learners[method] = learner = Learner(settings, plan, collector.get_specs(), source=source)
        start = time.process_time()
        learner.consolidate({task: reservoirs[task] for task in learner.get_recall_quotas()})
        consolidation_seconds[method] = time.process_time() - start
    relative_rates: dict[str, list[float]] = {method: [] for method in _METHODS}
    for _index in range(_ROLLOUT_COUNT):
        start = time.process_time()
        rollout = collector.collect(learners["none"].get_weights())
        collection_seconds, seconds = time.process_time() - start, {}
        for method in rng.permutation(_METHODS):
            start = time.process_time()
            learners[method].add_rollout(rollout)
            while learners[method].prepare_batch():
                learners[method].update()
            seconds[method] = collection_seconds + time.process_time() - start
        for method in _METHODS:
            relative_rates[method].append(seconds["none"] / seconds[method])
    rates = {method: median(relative_rates[method]) for method in _METHODS}
    return {"rates": rates, **consolidation_seconds}


def run_benchmark(results: ResultCache) -> None:
    """Requires the hybrid agent of the `learning` part."""
    agent = results.path / "learning" / "hybrid" / "run"
    costs = results.measure("retention/costs", _measure_costs, agent)
    results.measure("retention/many", _train_on_many_games)
    many = results.measure(
        "retention/many-costs", _measure_costs, results.path / "retention/many/run"
    )
    rows = [
        [name, *(f"{one['rates'][name]:.1%}" for one in (costs, many))] for name in _METHODS[1:]
    ]
    print_table(["Steps/s relative to fine-tuning", "2 old tasks", "20 old tasks"], rows)

    def measure_command(name: str, *arguments: object) -> str:
        def run_command(directory: Path) -> float:
            formatted = (str(argument).format(directory) for argument in arguments)
            return time_command([*UGP_COMMAND, *formatted], directory)

        return f"{results.measure(f'retention/{name}', run_command):.1f} s"

    one_update = ("--tasks", "Phoenix", "--steps", 1, "--evaluated", "none", "--run-dir", "{}/run")
    study = results.path / "retention" / "smoke" / "study"
    rows = [
        ["The Fisher information of 2,000 observations", f"{costs['ewc']:.1f} s"],
        [
            "`ugp train --from`, to its first update and exit",
            measure_command("from", "train", "--from", agent, *one_update),
        ],
        [
            "`ugp study --preset smoke`",
            measure_command("smoke", "study", "--preset=smoke", "--run-dir", study),
        ],
        ["`ugp report` on that study", measure_command("report", "report", study)],
    ]
    print_table(["Measurement", "Time"], rows)
