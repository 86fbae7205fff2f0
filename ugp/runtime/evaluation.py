"""Running the episodes of a stored agent as Ray tasks."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing

import numpy as np

from ugp.config.schema import EvaluationOptions
from ugp.config.task_selection import select_tasks
from ugp.data.reservoir import CompressedReservoir, Quota
from ugp.errors import FailedError
from ugp.reporting.evaluations import list_scores
from ugp.reporting.progress import ProgressDisplay
from ugp.reporting.scores import Score, summarize_episodes
from ugp.runtime.checks import check_agent
from ugp.runtime.cluster import connect_cluster
from ugp.runtime.interrupts import StopEvent, defer_interrupts
from ugp.runtime.task_pool import TaskPool
from ugp.sampling.episodes import (
    BATCH_SIZE,
    EpisodeResult,
    EvaluationSetup,
    run_episodes,
    split_episodes,
)
from ugp.storage.checkpoint import Checkpoint
from ugp_envs.errors import InvalidEnvOutputError
from ugp_envs.handler import DEFAULT_MAX_STEPS

logger = logging.getLogger(__name__)

_MAX_JOBS_PER_TASK = 64
_RECALL_STREAM = 2**63 + 1  # training seeds have a step in this position
_IMPORT_SECONDS = 20  # allowed for a worker to import torch and load ROMs
_SLOW_STEP_SECONDS = 0.02


class EvaluationJobs:
    """Runs `episodes` episodes of each setup. A failure is a result, and raises nothing."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        setups: Sequence[EvaluationSetup],
        episodes: int,
        *,
        cpus: int,
        max_concurrency: int | None = None,
        infer_task: bool = False,
    ) -> None:
        import ray

        agent = ray.put(checkpoint.for_inference())
        self._tasks = [setup.task for setup in setups]
        jobs = {
            (setup.task, indices): [(_run_agent, agent, setup, indices, infer_task)]
            for setup in setups
            for indices in split_episodes(episodes, _MAX_JOBS_PER_TASK)
        }
        timeout = compute_job_timeout(checkpoint.settings.hang_seconds, setups)
        self.pool = TaskPool(jobs, cpus=cpus, timeout=timeout, max_concurrency=max_concurrency)

    def get_results(self) -> dict[str, list[EpisodeResult]]:
        """Return each task's episodes by index. Those of a failed job carry its error."""
        results: dict[str, list[EpisodeResult]] = {task: [] for task in self._tasks}
        for (task, indices), items in self.pool.results.items():
            error = self.pool.errors.get((task, indices))
            if isinstance(error, InvalidEnvOutputError):
                items = []  # the env's other output is suspect too
            by_index = {item.episode: item for item in items}
            message = " ".join(str(error).removeprefix(f"{task}: ").split())[:400] or repr(error)
            results[task] += (by_index.get(i, EpisodeResult(i, error=message)) for i in indices)
        return results


def compute_job_timeout(hang_seconds: float, setups: Sequence[EvaluationSetup]) -> float:
    """Return the time that an evaluation job may go without a heartbeat."""
    construction_seconds = max(
        setup.construction_seconds * (1 if setup.is_serial else BATCH_SIZE) for setup in setups
    )
    return hang_seconds + _IMPORT_SECONDS + 3 * construction_seconds


def log_irregular_episodes(label: str, results: Sequence[EpisodeResult]) -> None:
    """Warn about the episodes in `results` that failed or were cut."""
    if errors := [one.error for one in results if one.error]:
        logger.warning(f"{label}: {len(errors)} of {len(results)} episodes failed: {errors[0]}")
    if cut := [one.length for one in results if one.is_cut]:
        reason = "at stall_steps"
        if max(cut) == DEFAULT_MAX_STEPS:
            reason = f"at up to {DEFAULT_MAX_STEPS:,} steps; a task's own time limit replaces that"
        logger.warning(f"{label}: {len(cut)} of {len(results)} episodes were truncated {reason}.")


def evaluate(checkpoint: Checkpoint, options: EvaluationOptions) -> dict[str, Score]:
    """Score `checkpoint` on whole episodes. Raises if most episodes of a task fail."""
    tasks, protocol = select_tasks(options, checkpoint.settings, checkpoint.specs)
    check_agent(checkpoint.settings, checkpoint.specs)
    if options.evaluation_actions:
        checkpoint = checkpoint.for_inference(evaluation_actions=options.evaluation_actions)
    setups = [
        EvaluationSetup.create(task, checkpoint.specs[task], protocol=protocol, seed=options.seed)
        for task in tasks
    ]
    total, stop = options.episodes * len(tasks), StopEvent()
    with connect_cluster(), ProgressDisplay() as display, defer_interrupts(stop):
        jobs = EvaluationJobs(
            checkpoint, setups, options.episodes, cpus=1, infer_task=options.infer_task
        )
        with closing(jobs.pool):
            while not jobs.pool.advance(1):
                stop.raise_if_set()
                done = sum(map(len, jobs.pool.results.values()))
                display.show(done / total, f"{done:,} of {total:,} episodes", {})
    for error in jobs.pool.errors.values():
        if isinstance(error, InvalidEnvOutputError):
            raise FailedError(str(error))
    for task, results in (results_by_task := jobs.get_results()).items():
        if not list_scores(results):
            first_error = next(one.error for one in results if one.error)
            raise FailedError(f"{task}: most episodes failed, the first with {first_error}")
        log_irregular_episodes(task, results)
    return {task: summarize_episodes(results) for task, results in results_by_task.items()}


def start_recall_jobs(
    source: Checkpoint, quotas: Mapping[str, Quota], *, steps: int, seed: int, cores: int
) -> TaskPool[str]:
    """Return jobs that each yield one sample of the observations that `source` visits in a task."""
    import ray

    agent = ray.put(source.for_inference())
    jobs = {
        task: [(_sample_observations, agent, task, quota, steps, (seed, _RECALL_STREAM))]
        for task, quota in quotas.items()
    }
    setups = [
        EvaluationSetup.create(task, source.specs[task], protocol="", seed=seed) for task in quotas
    ]
    construction_seconds = BATCH_SIZE * sum(setup.construction_seconds for setup in setups)
    timeout = source.settings.hang_seconds + _IMPORT_SECONDS + construction_seconds
    timeout += steps * _SLOW_STEP_SECONDS
    return TaskPool(jobs, cpus=0, timeout=timeout, max_concurrency=cores)


def _run_agent(
    checkpoint: Checkpoint, setup: EvaluationSetup, indices: range, infer_task: bool
) -> Iterator[EpisodeResult | None]:
    import torch

    from ugp.sampling.policy import AgentPolicy

    torch.set_num_threads(1)
    policy = AgentPolicy(checkpoint, setup.task, infer_task=infer_task)
    yield None
    yield from run_episodes(setup, policy, indices)


def _sample_observations(
    checkpoint: Checkpoint, task: str, quota: Quota, steps: int, seed: tuple[int, ...]
) -> list[CompressedReservoir]:
    import torch

    from ugp.sampling.policy import visit_observations

    torch.set_num_threads(1)
    observations = visit_observations(checkpoint, task, steps=steps, seed=seed)
    return [CompressedReservoir.sample(observations, quota, np.random.default_rng(seed))]
