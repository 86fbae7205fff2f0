"""A run's evaluation results, their curves, and the queue of agents that await evaluation.

A queued agent's file is removed only after its episodes are recorded, so a stop loses none.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import fmean

from ugp.reporting.callbacks import MetricsListener
from ugp.reporting.tensorboard import TensorBoardWriter
from ugp.sampling.episodes import EpisodeResult
from ugp.storage.checkpoint import Checkpoint, Counters
from ugp.storage.logs import EvaluationRecord, FailureRecord, open_evaluation_log, open_failure_log
from ugp.storage.run_directory import RunDirectory, get_checkpoint_name, list_checkpoints

Evaluations = dict[str, dict[int, list[EpisodeResult]]]  # by task, then by step


def list_evaluated_tasks(checkpoint: Checkpoint) -> list[str]:
    """Return the tasks to evaluate `checkpoint` on. At step 0, untrained heads are omitted."""
    if checkpoint.settings.evaluated != "all":
        return list(checkpoint.old_tasks) if checkpoint.settings.evaluated == "old" else []
    if checkpoint.counters.steps:
        return list(checkpoint.specs)
    return checkpoint.origin.tasks if checkpoint.origin else []


def read_evaluations(directory: RunDirectory) -> Evaluations:
    """Return the recorded episodes. Those of earlier releases, which have no seed, get index -1."""
    results: Evaluations = defaultdict(lambda: defaultdict(list))
    for row in open_evaluation_log(directory.evaluations).read():
        index = -1 if row.episode is None else row.episode
        result = EpisodeResult(index, row.score, row.length, bool(row.truncated))
        results[row.task][row.step].append(result)
    for task, step, index, error in open_failure_log(directory.evaluation_failures).read():
        results[task][step].append(EpisodeResult(index, error=error))
    return {task: dict(by_step) for task, by_step in results.items()}


def list_scores(results: Sequence[EpisodeResult]) -> list[float]:
    """Return the scores of the episodes that did not fail, or none if most of them failed."""
    scores = [one.score for one in results if one.error is None]
    return scores if 2 * len(scores) >= len(results) else []


def compute_endpoint_means(directory: RunDirectory, last_step: int) -> dict[str, dict[int, float]]:
    """Return each task's mean score at step 0 and at `last_step`, where it was evaluated."""
    return {
        task: {
            step: fmean(scores)
            for step in (0, last_step)
            if (scores := list_scores(by_step.get(step, [])))
        }
        for task, by_step in read_evaluations(directory).items()
    }


class EvaluationLog:
    """Opening it removes results after `step`, and those of an evaluation that is still queued."""

    def __init__(
        self, directory: RunDirectory, step: int, listener: MetricsListener | None = None
    ) -> None:
        self._directory, self._listener = directory, listener
        self._scores = open_evaluation_log(directory.evaluations)
        self._failures = open_failure_log(directory.evaluation_failures)
        for queued_step, path in self.list_queued().items():
            if queued_step > step:
                path.unlink()
        self._recorded_step = min(self.list_queued(), default=step + 1) - 1
        self._writer: TensorBoardWriter | None = None
        if directory.evaluations.exists():
            self._open_writer()

    def list_queued(self) -> dict[int, Path]:
        return list_checkpoints(self._directory.unevaluated)

    def enqueue(self, checkpoint: Checkpoint) -> None:
        queue_directory = self._directory.unevaluated
        queue_directory.mkdir(parents=True, exist_ok=True)
        checkpoint.for_inference().save(queue_directory / get_checkpoint_name(checkpoint))

    def record(self, counters: Counters, results: Mapping[str, Sequence[EpisodeResult]]) -> None:
        """Write the `results` of the agent at `counters`, and remove that agent from the queue."""
        writer, step = self._writer or self._open_writer(), counters.steps
        rows, failures, scalars = [], [], {}
        for task, episodes in results.items():
            for index, score, length, is_cut, _, error in episodes:
                if error is None:
                    seconds = round(counters.seconds, 3)
                    rows.append(
                        EvaluationRecord(task, step, seconds, score, length, index, +is_cut)
                    )
                else:
                    failures.append(FailureRecord(task, step, index, error))
            if scores := list_scores(episodes):
                scalars[f"{task}/evaluation_score"] = fmean(scores)
            scalars[f"{task}/evaluation_truncated"] = sum(one.is_cut for one in episodes)
        self._scores.append(rows, sync=True)
        if failures:
            self._failures.append(failures, sync=True)
        writer.write(step, scalars)
        if path := self.list_queued().get(step):
            path.unlink()
        with suppress(OSError):  # it is not empty
            self._directory.unevaluated.rmdir()

    def close(self) -> None:
        if self._writer:
            self._writer.close()

    def _open_writer(self) -> TensorBoardWriter:
        self._scores.truncate_after(self._recorded_step)
        if self._directory.evaluation_failures.exists():
            self._failures.truncate_after(self._recorded_step)
        # Evaluations lag behind training, and the steps in one event file must not decrease.
        path = self._directory.tensorboard / "evaluation"
        self._writer = TensorBoardWriter(path, self._recorded_step, listener=self._listener)
        return self._writer
