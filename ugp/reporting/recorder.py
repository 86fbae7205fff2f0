"""Writing the learner's reports to the files of a run directory."""

import logging
import time
from collections import Counter, defaultdict
from dataclasses import asdict
from statistics import fmean
from typing import Any

from ugp.reporting.callbacks import MetricsListener
from ugp.reporting.scores import Score, summarize_episodes
from ugp.reporting.tensorboard import TensorBoardWriter
from ugp.sampling.episodes import EpisodeResult
from ugp.storage.checkpoint import Checkpoint, Counters
from ugp.storage.logs import EpisodeLog, open_stream_log
from ugp.storage.records import EpisodeRecord, LearnerReport
from ugp.storage.run_directory import RunDirectory
from ugp_envs.handler import DEFAULT_MAX_STEPS
from ugp_envs.reference_scores import normalize_score
from ugp_envs.registry import is_built_in

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_POINTS = 5


def summarize_run(counters: Counters, episodes: EpisodeLog) -> dict[str, Any]:
    """Return the content of `summary.json`."""
    return {
        **asdict(counters),
        "steps_per_second": counters.steps / counters.seconds if counters.seconds else 0.0,
        "scores": {
            task: {"mean": mean, "episodes": len(episodes.recent[task])}
            for task, mean in episodes.compute_recent_means().items()
        },
    }


def summarize_recent_episodes(episodes: EpisodeLog) -> dict[str, Score]:
    def to_result(record: EpisodeRecord) -> EpisodeResult:
        is_cut = record.length == DEFAULT_MAX_STEPS and not is_built_in(record.task)
        return EpisodeResult(-1, record.score, record.length, is_cut)

    recent = sorted(episodes.recent.items())
    return {task: summarize_episodes(list(map(to_result, records))) for task, records in recent}


class Recorder:
    """Writes logs before the checkpoint that covers them, so resuming only truncates them."""

    def __init__(
        self,
        directory: RunDirectory,
        episodes: EpisodeLog,
        start: Checkpoint,
        listener: MetricsListener | None,
    ) -> None:
        self._directory, self._episodes = directory, episodes
        self._counters = self._last_point = start.counters
        self._next_point = time.monotonic() + _SECONDS_BETWEEN_POINTS
        self._startup_seconds: float | None = None
        self._pending: dict[str, list[float]] = defaultdict(list)
        self._env_failure_counts: Counter[str] = Counter()
        self.steps_per_second = 0.0
        directory.write_checkpoint(start)
        directory.write_config(start.settings)
        episodes.truncate_after(start.counters.steps)
        self._stream_log = open_stream_log(directory.stream) if start.settings.is_stream else None
        if self._stream_log:
            self._stream_log.truncate_after(start.counters.steps - 1)
        self._writer = TensorBoardWriter(
            directory.tensorboard, start.counters.steps, start.settings.to_toml(), listener
        )

    def record(self, report: LearnerReport, *, seconds_since_launch: float) -> None:
        if self._startup_seconds is None and report.counters.updates > self._counters.updates:
            self._startup_seconds = seconds_since_launch
        self._counters = report.counters
        self._episodes.append(report.episodes, sync=report.checkpoint is not None)
        if self._stream_log:
            self._stream_log.append(report.stream_records, sync=report.checkpoint is not None)
        self._accumulate(report)
        self._log_env_errors(report)
        if report.checkpoint or time.monotonic() >= self._next_point:
            self._write_point()
        if report.checkpoint:
            summary = summarize_run(self._counters, self._episodes)
            self._directory.write_summary(summary | {"startup_seconds": self._startup_seconds})
            self._directory.write_checkpoint(report.checkpoint)

    def close(self) -> None:
        self._writer.close()

    def _log_env_errors(self, report: LearnerReport) -> None:
        """Log a task's 1st, 10th, 100th... failure."""
        for task, message in report.env_errors:
            self._env_failure_counts[task] += 1
            if str(count := self._env_failure_counts[task]).rstrip("0") == "1":
                logger.warning(f"{task}: an env was rebuilt (failure {count:,}) after {message}")

    def _accumulate(self, report: LearnerReport) -> None:
        for tag, value in (*report.scalars.items(), *report.episode_info):
            self._pending[tag].append(value)
        for task, _, _, score, length in report.episodes:
            self._pending[f"{task}/score"].append(score)
            self._pending[f"{task}/episode_length"].append(length)
            if (normalized := normalize_score(task, score)) is not None:
                self._pending[f"{task}/human_normalised_score"].append(normalized)

    def _write_point(self) -> None:
        """Write one point for each tag: the mean of its values since the last point."""
        now, before = self._counters, self._last_point
        if now.steps > before.steps:
            self.steps_per_second = (now.steps - before.steps) / (now.seconds - before.seconds)
            means = {tag: fmean(values) for tag, values in self._pending.items()}
            self._writer.write(
                now.steps, means | {"system/steps_per_second": self.steps_per_second}
            )
            self._pending.clear()
        self._last_point, self._next_point = now, time.monotonic() + _SECONDS_BETWEEN_POINTS
