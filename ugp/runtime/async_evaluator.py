"""Evaluating a run's checkpoints while it trains."""

from contextlib import suppress
from pathlib import Path

from ugp.config.fingerprint import list_changed_modules
from ugp.errors import BadInputError
from ugp.reporting.callbacks import MetricsListener
from ugp.reporting.evaluations import EvaluationLog, list_evaluated_tasks, read_evaluations
from ugp.runtime.evaluation import EvaluationJobs, log_irregular_episodes
from ugp.sampling.episodes import EpisodeResult, EvaluationSetup, compute_stall_steps
from ugp.storage.checkpoint import Checkpoint
from ugp.storage.identity import RunIdentity
from ugp.storage.run_directory import RunDirectory


class AsyncEvaluator:
    """Evaluates the checkpoints queued in the run directory, in the order of their steps."""

    def __init__(
        self, directory: RunDirectory, step: int, cores: int, listener: MetricsListener | None
    ) -> None:
        self._directory, self._cores = directory, cores
        self._log = EvaluationLog(directory, step, listener)
        self._current: tuple[Checkpoint, EvaluationJobs] | None = None

    def enqueue(self, checkpoint: Checkpoint) -> None:
        """Queue `checkpoint`, if its settings evaluate any task."""
        if list_evaluated_tasks(checkpoint):
            self._log.enqueue(checkpoint)

    def enqueue_initial(self, start: Checkpoint) -> None:
        """Queue the step-0 checkpoint, unless its source has already run the same episodes."""
        with suppress(BadInputError):  # a damaged source only costs an evaluation
            if results := self._read_source_results(start):
                return self._log.record(start.counters, results)
        self.enqueue(start)

    def advance(self, seconds: float = 0) -> bool:
        """Record finished evaluations and start the next. Return whether the queue is empty."""
        while current := self._current or self._start_next():
            checkpoint, jobs = self._current = current
            if not jobs.pool.advance(seconds):
                return False
            results = jobs.get_results()
            for task, episodes in results.items():
                label = f"Evaluation of {task} at step {checkpoint.counters.steps:,}"
                log_irregular_episodes(label, episodes)
            self._log.record(checkpoint.counters, results)
            self._current = None
        return True

    def close(self) -> None:
        if self._current:
            self._current[1].pool.close()
        self._log.close()

    def _start_next(self) -> tuple[Checkpoint, EvaluationJobs] | None:
        if not (queued := self._log.list_queued()):
            return None
        checkpoint = Checkpoint.load(queued[min(queued)])
        settings = checkpoint.settings
        is_endpoint = checkpoint.counters.steps == 0 or checkpoint.finished
        stall_steps = {} if is_endpoint else self._get_stall_steps(checkpoint)
        setups = [
            EvaluationSetup.create(
                task,
                checkpoint.specs[task],
                protocol=settings.protocol_id,
                seed=settings.seed,
                stall_steps=stall_steps.get(task, 0),
            )
            for task in list_evaluated_tasks(checkpoint)
        ]
        episodes = settings.final_episodes if is_endpoint else settings.evaluation_episodes
        jobs = EvaluationJobs(checkpoint, setups, episodes, cpus=0, max_concurrency=self._cores)
        return checkpoint, jobs

    def _get_stall_steps(self, checkpoint: Checkpoint) -> dict[str, int]:
        """Return a limit for each old task. Forward transfer uses the other tasks' curves."""
        if (limit := checkpoint.settings.stall_steps) != "adaptive":
            return dict.fromkeys(checkpoint.old_tasks, limit)
        recorded = read_evaluations(self._directory)
        first_episodes = {task: recorded.get(task, {}).get(0, []) for task in checkpoint.old_tasks}
        return {
            task: compute_stall_steps([one.length for one in episodes if one.error is None])
            for task, episodes in first_episodes.items()
        }

    def _read_source_results(self, start: Checkpoint) -> dict[str, list[EpisodeResult]] | None:
        """Return the source's last evaluation, if it had the same agent, code and settings."""
        if not (start.origin and start.settings.source):
            return None
        directory = RunDirectory(Path(start.settings.source))
        source = directory.load_latest_checkpoint()
        if source is None or source.to_origin() != start.origin or not source.finished:
            return None
        ours, theirs = RunIdentity.read(self._directory, start), RunIdentity.read(directory, source)
        names = ("seed", "evaluation_actions")
        if list_changed_modules(ours.code, theirs.code) or any(
            getattr(source.settings, name) != getattr(start.settings, name) for name in names
        ):
            return None
        recorded, count = read_evaluations(directory), start.settings.final_episodes
        results = {
            task: sorted(recorded.get(task, {}).get(source.counters.steps, []))
            for task in list_evaluated_tasks(start)
        }
        is_complete = all(
            [one.episode for one in episodes if one.error is None] == list(range(count))
            for episodes in results.values()
        )
        return results if is_complete else None
