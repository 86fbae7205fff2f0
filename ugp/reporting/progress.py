"""Progress on standard error: a live bar on a terminal, or else a periodic log line."""

import logging
import time
from collections.abc import Mapping
from datetime import timedelta
from typing import Protocol, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn
from rich.table import Column

logger = logging.getLogger(__name__)

_LOG_INTERVAL_SECONDS = 10


class Display(Protocol):
    """Receives a job's progress, as a fraction in [0, 1]."""

    def show(self, progress: float, status: str, scores: Mapping[str, float]) -> None: ...


class ProgressDisplay:
    """Shows a job's progress, its estimated remaining time and its latest scores."""

    def __init__(self) -> None:
        console = Console(stderr=True)
        self._bar = Progress(
            BarColumn(bar_width=16),
            TaskProgressColumn(),
            TextColumn("{task.description}", markup=False, table_column=Column()),
            console=console,
            auto_refresh=False,
            transient=True,
        )
        self._is_interactive = console.is_interactive
        self._task_id = self._bar.add_task("", total=1)
        self._next_log_time = self._progress = 0.0
        self._first_sample: tuple[float, float] | None = None

    def __enter__(self) -> Self:
        if self._is_interactive:
            self._bar.start()
        return self

    def __exit__(self, *exception_info: object) -> None:
        if self._is_interactive:
            self._bar.stop()

    def show(self, progress: float, status: str, scores: Mapping[str, float]) -> None:
        score_texts = (f"{task} {score:,.1f}" for task, score in scores.items())
        text = "  ".join(
            filter(None, [self._format_remaining_time(progress), status, *score_texts])
        )
        if self._is_interactive:
            self._bar.update(self._task_id, completed=progress, description=text, refresh=True)
        elif time.monotonic() >= self._next_log_time or progress == 1 > self._progress:
            self._next_log_time = time.monotonic() + _LOG_INTERVAL_SECONDS
            logger.info(f"{progress:4.0%}  {text}")
        self._progress = progress

    def _format_remaining_time(self, progress: float) -> str:
        """Extrapolate the mean rate since the first call."""
        self._first_sample = self._first_sample or (time.monotonic(), progress)
        start_time, start_progress = self._first_sample
        if progress <= start_progress or progress == 1:
            return ""
        seconds = (time.monotonic() - start_time) * (1 - progress) / (progress - start_progress)
        return f"{timedelta(seconds=round(min(seconds, 1e9)))} left"
