"""Streams with hidden task labels: detection, scores, recovery and cost."""

from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.commands import build_train_command
from benchmarks.learning import format_score, run_evaluation
from benchmarks.measurement import ResultCache, print_table, run_training, time_command
from ugp.study.results import read_arms
from ugp.study.stream_report import read_history

_SEEDS = (101, 102, 103)
_DEFINITIONS = """
define.HeavyPole = { id = "CartPole-v1", attributes = { gravity = 20.0 } }
define.ReversedPole = { id = "CartPole-v1", wrappers = ["ugp_envs.wrappers:ReversedActions"] }
define.NegatedPole = { id = "CartPole-v1", wrappers = ["ugp_envs.wrappers:NegatedRewards"] }
"""
_HIDDEN = ("--schedule=sequential", "--task-labels=hidden")
_TOLD = ("--schedule=sequential", "--task-labels=given")
# A short replay buffer adapts sooner than the default one.
_FINE_TUNING = (*_HIDDEN, "--max-heads=1", "--retention=none", "--replay-steps=4096")
_GAMES = ("--tasks=Assault,Asterix,Seaquest", "--task-steps=60k")
_MODES = "SpaceInvaders,SpaceInvaders-m1d0,SpaceInvaders-m2d0,SpaceInvaders-m3d0"
_SIMILAR = {
    "modes": (f"--tasks={_MODES}", "--task-steps=50k", "--envs=16"),
    "gravity": ("--tasks=CartPole-v1,HeavyPole", "--task-steps=30k", "--envs=16"),
}
# The first task is visited twice.
_CONTRADICTORY = {
    "reversed-vectors": ("--tasks=CartPole-v1,ReversedPole", "--task-steps=30k", "--steps=90k"),
    "negated-vectors": ("--tasks=CartPole-v1,NegatedPole", "--task-steps=30k", "--steps=90k"),
    "mirrored-pixels": ("--tasks=Catch,CatchMirrored", "--task-steps=10k", "--steps=30k"),
    "inverted-pixels": ("--tasks=Catch,CatchInverted", "--task-steps=10k", "--steps=30k"),
}
_STATIONARY = ("--tasks=Assault", "--task-steps=1M", "--steps=1M")
_COST_WORKLOADS = {"SpaceInvaders": "40k", "CartPole-v1": "150k"}
_COLUMNS = ("inferred_fraction", "head_count", "false_alarms", "max_detection_delay")


def _run_stream(directory: Path, *flags: object) -> dict[str, Any]:
    (config := directory / "tasks.toml").write_text(_DEFINITIONS)
    time_command(build_train_command(directory / "run", "--config", config, *flags), directory)
    (arm,), *_ = read_arms([directory / "run"])
    history = read_history(arm.stages[0].sample)
    return history.measure() | {"final_scores": history.compute_final_scores()}


def _measure_stream(results: ResultCache, name: str, seed: int, *flags: object) -> dict[str, Any]:
    return results.measure(f"streams/{name}-{seed}", _run_stream, f"--seed={seed}", *flags)


def _evaluate(_: Path, run_directory: Path) -> dict[str, Any]:
    return run_evaluation(run_directory, "--episodes=16")["scores"]


def _measure_games(results: ResultCache, seed: int) -> list[list[object]]:
    scores = []
    for name, flags in (("games-hidden", _HIDDEN), ("games-told", _TOLD)):
        _measure_stream(results, name, seed, *flags, *_GAMES)
        run_directory = results.path / "streams" / f"{name}-{seed}" / "run"
        scores.append(results.measure(f"streams/{name}-{seed}-scores", _evaluate, run_directory))
    return [[game, seed, *(format_score(one[game]) for one in scores)] for game in scores[0]]


def _measure_detection(results: ResultCache, seed: int) -> list[list[object]]:
    rows = []
    for name, flags in {"games-hidden": _GAMES, **_SIMILAR}.items():
        metrics = _measure_stream(results, name, seed, *_HIDDEN, *flags)
        rows.append([name, seed, *(f"{metrics.get(column, 0):.3g}" for column in _COLUMNS)])
    return rows


def _measure_recovery(results: ResultCache, seed: int) -> list[list[object]]:
    rows = []
    for name, flags in _CONTRADICTORY.items():
        cells = []
        for arm, arm_flags in (("hidden", _HIDDEN), ("fine-tuning", _FINE_TUNING)):
            one = _measure_stream(results, f"{name}-{arm}", seed, *arm_flags, *flags, "--envs=16")
            cells.append("> " * bool(one["unrecovered_visits"]) + f"{one['recovery_steps']:,.0f}")
        rows.append([name, seed, *cells])
    return rows


def _measure_cost(results: ResultCache) -> list[list[str]]:
    """Alternate a plain run and a hidden stream of the same single task."""
    rows = []
    for task, steps in _COST_WORKLOADS.items():
        rates: dict[str, list[float]] = {"plain": [], "hidden": []}
        for seed in _SEEDS:
            for arm, flags in (("plain", ()), ("hidden", _HIDDEN)):
                arguments = f"--tasks={task}", f"--steps={steps}", f"--seed={seed}", "--envs=32"
                name = f"streams/cost-{task}-{arm}-{seed}"
                summary = results.measure(name, run_training, *arguments, *flags)
                rates[arm].append(summary["steps_per_second"])
        plain, hidden = map(fmean, rates.values())
        rows.append([task, f"{plain:,.0f}", f"{hidden:,.0f}", f"{hidden / plain:.0%}"])
    return rows


def run_benchmark(results: ResultCache) -> None:
    detection, games, recovery = [], [], []
    for seed in _SEEDS:
        detection += _measure_detection(results, seed)
        games += _measure_games(results, seed)
        recovery += _measure_recovery(results, seed)
    print_table(["Stream", "Seed", "Inferred", "Heads", "False alarms", "Longest delay"], detection)
    print_table(["Game", "Seed", "Hidden labels", "Told"], games)
    print_table(["Stream", "Seed", "Steps to recover", "With fine-tuning"], recovery)
    print_table(["Task", "Steps/s", "With hidden labels", "Ratio"], _measure_cost(results))
    stationary = _measure_stream(results, "stationary", _SEEDS[0], *_HIDDEN, *_STATIONARY)
    print(f"A stationary run of 1M steps used {stationary['head_count']:g} head(s).\n")
