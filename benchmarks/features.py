"""Timings of multi-task training, start-up, evaluation, video and checkpoints."""

import time
from functools import partial
from pathlib import Path
from statistics import harmonic_mean

from benchmarks import upper_bound
from benchmarks.commands import UGP_COMMAND
from benchmarks.job import train_as_job
from benchmarks.learning import run_evaluation
from benchmarks.measurement import ResultCache, print_table, run_training, time_command
from ugp.storage.run_directory import load_agent_checkpoint

_TEN_GAMES = (
    *("SpaceInvaders", "DemonAttack", "Phoenix", "Breakout", "Pong"),
    *("Qbert", "BeamRider", "MsPacman", "Asterix", "Enduro"),
)
_MINUTES = 0.2
_TIME_LIMIT = f"--minutes={_MINUTES}"


def _time_checkpoint(directory: Path, run_directory: Path) -> tuple[float, float]:
    start = time.perf_counter()
    checkpoint = load_agent_checkpoint(run_directory)
    loaded = time.perf_counter()
    checkpoint.save(directory / "copy.safetensors")
    return time.perf_counter() - loaded, loaded - start


def _measure_task_scaling(results: ResultCache) -> list[list[str]]:
    def measure(*tasks: str) -> dict[str, float]:
        name = tasks[0] if len(tasks) == 1 else f"{len(tasks)} tasks"
        return results.measure(f"features/{name}", run_training, _TIME_LIMIT, "--tasks", *tasks)

    rows = []
    for count in (1, 2, 10):
        joint = measure(*(tasks := _TEN_GAMES[:count]))
        single_rate = harmonic_mean([measure(task)["steps_per_second"] for task in tasks])
        rate, start = joint["steps_per_second"], joint["startup_seconds"]
        ratio = f" ({rate / single_rate:.0%} of single-task runs)" if count > 1 else ""
        rows.append([f"Train on {count}", f"{rate:,.0f} steps/s{ratio}; first after {start:.1f} s"])
    return rows


def _measure_evaluation(results: ResultCache, agent: Path) -> list[str]:
    evaluation = results.measure("features/evaluate", lambda _: run_evaluation(agent))
    steps = min_seconds = 0.0
    for task, score in evaluation["scores"].items():
        costs = (
            results.measure(
                f"features/{task} {part}", upper_bound.measure_microseconds, part, {"tasks": task}
            )
            for part in ("emulator", "inference")
        )
        steps += score["steps"]
        min_seconds += score["steps"] / upper_bound.to_steps_per_second(*costs)
    seconds = evaluation["seconds"]
    rate = f"{steps / seconds:,.0f} steps/s, {min_seconds / seconds:.0%} of emulator + inference"
    return ["`ugp evaluate`, 100 episodes per task", f"{seconds:.0f} s; {rate}"]


def run_benchmark(results: ResultCache) -> None:
    """Print the timings. This needs the hybrid agent that the `learning` part trains."""
    agent = results.path / "learning" / "hybrid" / "run"

    def time_ugp(name: str, *arguments: object) -> str:
        command = [*UGP_COMMAND, *map(str, arguments)]
        return f"{results.measure(f'features/{name}', partial(time_command, command)):.1f} s"

    rows = _measure_task_scaling(results)
    job = results.measure("features/job", train_as_job, _MINUTES)
    overhead = f"{job['job_seconds'] - job['seconds']:.1f} s to submit, start and end"
    rows.append(["Train on 2 as a Ray job", f"{job['steps_per_second']:,.0f} steps/s; {overhead}"])
    finished_run = results.path / "features" / "2 tasks" / "run"
    resumed = time_ugp("resume", "train", "--run-dir", finished_run, "--minutes", _MINUTES + 0.01)
    rows.append(["Resume, train for half a second, save and exit", resumed])
    save, load = results.measure("features/checkpoint", _time_checkpoint, agent)
    rows.append(["Save and load a checkpoint", f"{1000 * save:.0f} ms and {1000 * load:.0f} ms"])
    rows.append(_measure_evaluation(results, agent))
    one_episode = time_ugp("one episode", "evaluate", agent, "--episodes", 1)
    rows.append(["`ugp evaluate`, 1 episode per task", one_episode])
    watch = time_ugp("watch", "watch", agent, "--out", results.path / "features/watch/video.mp4")
    rows.append(["`ugp watch`, 1 episode per task", watch])
    rows.append(["`ugp --help`", time_ugp("help", "--help")])
    print_table(["Job", "Time"], rows)
