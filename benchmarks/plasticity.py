"""How well an agent still learns after a long sequence of tasks, under each plasticity method."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, get_args

import numpy as np

import ugp
from benchmarks.measurement import ResultCache, print_table
from benchmarks.upper_bound import ONE_CORE
from ugp.config.resolution import merge_request, resolve, resolve_continuation
from ugp.config.schema import PlasticityName
from ugp.learning.learner import Learner
from ugp.runtime.capacity import Capacity
from ugp.runtime.process import prepare_process
from ugp.runtime.sizing import plan_resources
from ugp.sampling.collector import RolloutCollector
from ugp.storage.checkpoint import Checkpoint
from ugp.study.tables import format_seeds

_PHASE_COUNT, _WINDOW, _SEEDS = 18, 3, (101, 102, 103)
_SETTINGS = {"steps": 16_000, "envs": 32, "reuse": 8, "batch_size": 256, "learning_rate": 0.01}


class RandomLabels(ugp.Handler):
    """One-step episodes. Each of 256 fixed random vectors has one rewarded action among four.

    The seeds draw the rewarded actions, so each phase has a new task of equal difficulty.
    """

    action_count, vector_size = 4, 16

    def __init__(self, seeds: Sequence[int]) -> None:
        self._vectors = np.random.default_rng(0).normal(size=(256, self.vector_size))
        self._rng, self._shown = np.random.default_rng(seeds), np.zeros(len(seeds), int)
        self._labels = self._rng.integers(self.action_count, size=len(self._vectors))

    def reset(self, env: int, frame: np.ndarray) -> None:
        self._shown[env] = self._rng.integers(len(self._vectors))
        frame[:] = self._vectors[self._shown[env]]

    def step(self, envs: Any, actions: Any, frames: np.ndarray) -> ugp.Outcome:
        return ugp.Outcome(self._labels[self._shown[envs]] == actions, np.ones(len(envs), bool))


def train_sequence(_: Path, seed: int, changes: dict[str, Any]) -> list[dict[str, float]]:
    """Return each phase's mean training reward, with the last values of its `network` tags."""
    prepare_process()
    task = {"tasks": "benchmarks.plasticity:RandomLabels", "seed": seed}
    request, phases = merge_request(ONE_CORE, _SETTINGS, task, changes), []
    source: Checkpoint | None = None
    for index in range(_PHASE_COUNT):
        settings = resolve(request)
        if source:
            settings = resolve_continuation(request | {"source": "earlier"}, settings, source.specs)
        plan = plan_resources(settings, Capacity(cores=1, learner_node_cores=1, gpus=0), gpu=False)
        collector = RolloutCollector(settings, plan, (seed, index), known_specs={})
        learner = Learner(settings, plan, collector.get_specs(), source=source)
        while not learner.finished:
            if learner.prepare_batch():
                learner.update()
            else:
                learner.add_rollout(collector.collect(learner.get_weights()))
        source = (report := learner.take_report(checkpoint=True)).checkpoint
        phases.append(report.scalars | {"reward": fmean(one.score for one in report.episodes)})
    return phases


def run_benchmark(results: ResultCache) -> None:
    columns = {
        "Reward, first phases": ("reward", slice(_WINDOW)),
        "Reward, last phases": ("reward", slice(-_WINDOW, None)),
        "Dormant units": ("network/dormant_fraction", slice(-_WINDOW, None)),
        "Weight norm": ("network/weight_norm", slice(-_WINDOW, None)),
    }
    rows = []
    for method in get_args(PlasticityName):
        runs = {
            seed: results.measure(
                f"plasticity/{method}-{seed}", train_sequence, seed, {"plasticity": method}
            )
            for seed in _SEEDS
        }
        cells = (
            format_seeds(
                {seed: fmean(one[key] for one in run[window]) for seed, run in runs.items()}
            )
            for key, window in columns.values()
        )
        rows.append([method, *cells])
    print_table(["Method", *columns], rows)
