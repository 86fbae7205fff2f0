"""Running benchmark commands one at a time, and caching their results."""

import json
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from statistics import harmonic_mean
from typing import Any

import psutil
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmarks.commands import build_train_command
from benchmarks.processes import CHECKOUT, kill_processes
from ugp.storage.atomic_io import write_atomically


class ResultCache:
    """A directory of cached measurements, from which an interrupted benchmark resumes."""

    def __init__(self, path: Path) -> None:
        self.path = path.resolve()

    def measure(self, name: str, function: Callable[..., Any], *args: Any) -> Any:
        """Return the cached result of `name`, or `function(empty_directory, *args)` as JSON."""
        directory = self.path / name
        result_path = directory / "result.json"
        if not result_path.exists():
            shutil.rmtree(directory, ignore_errors=True)
            directory.mkdir(parents=True)
            print(f"Measuring {name}", file=sys.stderr, flush=True)
            write_atomically(result_path, json.dumps(function(directory, *args)).encode())
        return json.loads(result_path.read_text())


class BenchmarkProcess:
    """A running command, whose output goes to `directory/log`."""

    def __init__(self, command: Sequence[str], directory: Path) -> None:
        self._log_path, self._start_time = directory / "log", time.monotonic()
        with self._log_path.open("w") as log:
            self._process = psutil.Popen(
                command, cwd=CHECKOUT, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._start_time

    def is_running_after(self, seconds: float) -> bool:
        """Wait up to `seconds`, and return whether the command still runs. Raise if it failed."""
        try:
            exit_code = self._process.wait(seconds)
        except psutil.TimeoutExpired:
            return True
        if exit_code:
            raise RuntimeError(f"exit code {exit_code}:\n{self._log_path.read_text()[-3000:]}")
        return False

    def get_memory_gb(self) -> float:
        """Return the proportional set size of the process tree, in GB."""
        total = 0
        for process in self._get_process_tree():
            with suppress(psutil.Error):
                total += process.memory_full_info().pss
        return total / 1e9

    def stop(self) -> None:
        kill_processes(self._get_process_tree(), grace=2)

    def _get_process_tree(self) -> list[psutil.Process]:
        try:
            return [self._process, *self._process.children(recursive=True)]
        except psutil.NoSuchProcess:
            return []


@contextmanager
def start_process(command: Sequence[str], directory: Path) -> Iterator[BenchmarkProcess]:
    process = BenchmarkProcess(command, directory)
    try:
        yield process
    finally:
        process.stop()


def time_command(command: Sequence[str], directory: Path) -> float:
    """Run `command` to completion, and return its wall-clock duration in seconds."""
    with start_process(command, directory) as process:
        while process.is_running_after(60):
            pass
        return process.seconds


def run_training(directory: Path, *flags: object) -> dict[str, Any]:
    """Run `ugp train` with `flags` to completion, and return its steady-state summary."""
    time_command(build_train_command(directory / "run", *flags), directory)
    return read_steady_summary(directory / "run")


def read_steady_summary(run_directory: Path) -> dict[str, Any]:
    """Return a run's summary, with `steps_per_second` excluding the first 5 seconds."""
    events = EventAccumulator(str(run_directory / "tensorboard")).Reload()
    points = events.Scalars("system/steps_per_second")
    steps = [later.step - earlier.step for earlier, later in pairwise(points)]
    rate = harmonic_mean([point.value for point in points[1:]], steps)
    return json.loads((run_directory / "summary.json").read_text()) | {"steps_per_second": rate}


def print_table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Print a Markdown table."""
    for row in (headings, ["---"] * len(headings), *rows):
        print("|", " | ".join(map(str, row)), "|")
    print(flush=True)
