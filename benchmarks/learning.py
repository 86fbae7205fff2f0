"""Scores of default runs over 100 episodes, and their memory use."""

import json
import subprocess
import time
from pathlib import Path
from typing import Any

from benchmarks.commands import UGP_COMMAND, build_train_command
from benchmarks.measurement import ResultCache, print_table, start_process

RUNS = {
    "Phoenix": ("--tasks", "Phoenix", "--steps", "1M"),
    "hybrid": ("--steps", "2M"),
}


def run_evaluation(run_directory: Path, *flags: str) -> dict[str, Any]:
    start = time.monotonic()
    output = subprocess.check_output([*UGP_COMMAND, "evaluate", run_directory, "--json", *flags])
    return {"scores": json.loads(output), "seconds": time.monotonic() - start}


def format_score(score: dict[str, Any]) -> str:
    """Format `score` as its mean ± the half-width of its 95% interval."""
    digits = int(abs(score["mean"]) < 100)
    return f"{score['mean']:,.{digits}f} ± {score['ci95'][1] - score['mean']:,.{digits}f}"


def _train_and_score(directory: Path, flags: tuple[str, ...]) -> dict[str, Any]:
    memory = []
    with start_process(build_train_command(directory / "run", *flags), directory) as process:
        while process.is_running_after(20):
            memory.append((process.seconds / 60, process.get_memory_gb()))
    return {"memory": memory, "minutes": process.seconds / 60} | run_evaluation(directory / "run")


def run_benchmark(results: ResultCache) -> None:
    rows = []
    for name, flags in RUNS.items():
        result = results.measure(f"learning/{name}", _train_and_score, flags)
        # The replay buffer fills in the first minutes; the last sample may overlap the exit.
        steady = [gb for minutes, gb in result["memory"][:-1] if minutes > 4]
        memory = f"{min(steady):.2f} to {max(steady):.2f}" if steady else "finished"
        memory += f" by minute {result['minutes']:.0f}"
        for task, score in result["scores"].items():
            command = f"`ugp train {' '.join(flags)}`"
            rows.append([command, task, format_score(score), memory])
    print_table(["Command", "Task", "Score", "GB from minute 4"], rows)
