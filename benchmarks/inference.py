"""Task inference: its accuracy, its effect on scores, and its delay after a task switch."""

from itertools import permutations
from pathlib import Path
from statistics import median

import numpy as np
from PIL import Image

import ugp
from benchmarks.commands import build_train_command
from benchmarks.learning import format_score, run_evaluation
from benchmarks.measurement import ResultCache, print_table, time_command
from ugp.sampling.episodes import EvaluationSetup, collect_episodes
from ugp.sampling.policy import AgentPolicy
from ugp.storage.run_directory import load_agent_checkpoint
from ugp_envs.registry import make_env_batch

_PHASES = {
    "hybrid": ("--steps", "1M"),
    "phoenix": ("--tasks", "Phoenix", "--steps", "300k", "--evaluated", "none"),
}
_MODES = ("SpaceInvaders", "SpaceInvaders-m1d0", "SpaceInvaders-m0d1", "SpaceInvaders-m2d0")
_SWITCHES_PER_PAIR, _STEPS_AFTER_SWITCH = 20, 30


def _time_training(directory: Path, *flags: object) -> float:
    return time_command(build_train_command(directory / "run", *flags), directory)


def _measure_switch_delays(_: Path, run_directory: Path) -> list[int]:
    """Return, for each mid-episode task switch, the step from which inference stays correct."""
    agent, rng, delays = ugp.load(run_directory, seed=0), np.random.default_rng(0), []
    envs_by_task = {
        task: make_env_batch(task, protocol="sticky", count=1, seed=[7]) for task in agent.tasks
    }

    def record_errors(task: str, steps: int) -> list[bool]:
        envs, errors = envs_by_task[task], []
        for _ in range(steps):
            envs.step([agent.act(envs.observations[0, -1]) % envs.spec.action_count])
            errors.append(agent.task != task)
        return errors

    for before, after in [*permutations(agent.tasks, 2)] * _SWITCHES_PER_PAIR:
        record_errors(before, int(rng.integers(20, 400)))
        error_steps = np.flatnonzero(record_errors(after, _STEPS_AFTER_SWITCH))
        delays.append(int(max(error_steps, default=-1)) + 2)
    return delays


def _write_animation(directory: Path, run_directory: Path) -> None:
    """Write the README's animation: the same interval of each task, side by side."""
    checkpoint, videos = load_agent_checkpoint(run_directory), []
    for task in checkpoint.specs:
        frames: list[np.ndarray] = []
        setup = EvaluationSetup.create(task, None, protocol="sticky", seed=0)
        collect_episodes(setup, AgentPolicy(checkpoint, task, infer_task=True), 1, frames.append)
        # The maximum of consecutive frames keeps sprites that are drawn on alternate frames.
        videos.append(np.maximum(frames[600:1200:4], frames[601:1201:4]))
    first, *rest = (Image.fromarray(np.hstack(row)) for row in zip(*videos, strict=True))
    first.save(directory / "playing.gif", save_all=True, append_images=rest, duration=70, loop=0)


def run_benchmark(results: ResultCache) -> None:
    directory, source = results.path / "inference", tuple[object, ...]()
    for phase, flags in _PHASES.items():
        results.measure(f"inference/{phase}", _time_training, *flags, *source)
        source = ("--from", agent := directory / phase / "run")
    given = results.measure("inference/given", lambda _: run_evaluation(agent))
    # With the same seed the episodes, and so the scores, would be identical.
    flags = ("--infer-task", "--seed=1")
    inferred = results.measure("inference/inferred", lambda _: run_evaluation(agent, *flags))
    rows = []
    for task, score in inferred["scores"].items():
        accuracy = f"{score['inferred']:.3%} of {score['steps']:,}"
        rows.append([task, format_score(given["scores"][task]), format_score(score), accuracy])
    print_table(["Task", "Task given", "Task inferred", "Accuracy per step"], rows)
    results.measure("inference/animation", _write_animation, agent)
    delays = results.measure("inference/switches", _measure_switch_delays, agent)
    print(f"{len(delays)} switches: median step {median(delays):g}, latest {max(delays)}.\n")
    results.measure("inference/modes", _time_training, "--tasks", *_MODES, "--steps", "200k")
    flags = ("--infer-task", "--episodes=20")
    modes = results.measure(
        "inference/modes inferred", lambda _: run_evaluation(directory / "modes/run", *flags)
    )
    rows = [[task, f"{score['inferred']:.0%}"] for task, score in modes["scores"].items()]
    print_table(["Variant", "Accuracy per step"], rows)
