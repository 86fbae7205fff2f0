"""Time to a score on MiniGrid, MinAtar, POPGym, toy-text, MuJoCo and Meta-World, with start-up."""

from pathlib import Path
from statistics import geometric_mean, median
from typing import NamedTuple

from benchmarks.commands import SUITES_PEER, build_train_command
from benchmarks.measurement import ResultCache, print_table
from benchmarks.time_to_score import Result, format_result, time_command_to_score
from ugp.sampling.baselines import measure_baselines

_SEEDS = (101, 102, 103)  # never used for tuning
_CONTINUOUS_PEERS = ("ppo", "sac")


class Target(NamedTuple):
    """The mean `score` to reach over the last `window` episodes of each of `tasks`."""

    tasks: str
    score: float
    timeout: float
    flags: str = ""
    window: int = 100
    is_held_out: bool = False  # from tuning
    peers: tuple[str, ...] = ("ppo",)


TARGETS = (
    Target("MiniGrid-DoorKey-6x6-v0", 0.9, 300),
    Target("MiniGrid-LavaGapS5-v0", 0.85, 300),
    Target("MiniGrid-Unlock-v0", 0.85, 300, is_held_out=True),
    Target("MinAtar/Breakout-v1", 15, 420),
    Target("MinAtar/SpaceInvaders-v1", 50, 300, is_held_out=True),
    Target("popgym-RepeatPreviousEasy-v0", 0.9, 300, "--core gru"),
    Target("popgym-PositionOnlyCartPoleEasy-v0", 0.9, 300, "--core gru"),
    Target("popgym-RepeatFirstEasy-v0", 0.9, 300, "--core gru", is_held_out=True),
    Target("Taxi-v3", 7, 300),
    Target("CliffWalking-v1", -20, 300),
    Target("FrozenLake-v1", 0.7, 300, is_held_out=True),
    Target("HalfCheetah-v5", 5000, 1200, window=10, peers=_CONTINUOUS_PEERS),
    Target("Hopper-v5", 2000, 900, window=10, is_held_out=True, peers=_CONTINUOUS_PEERS),
    Target(
        "Meta-World/reach-v3,Meta-World/window-open-v3,Meta-World/button-press-v3",
        0.9,
        900,
        window=20,
        peers=(),  # which train on one task
    ),
    Target(
        "Meta-World/door-open-v3", 0.9, 600, window=20, is_held_out=True, peers=_CONTINUOUS_PEERS
    ),
)


def _measure_run(directory: Path, target: Target, seed: int, system: str) -> Result:
    run_directory = directory / "run"
    if system != "ugp":
        command = SUITES_PEER.build_command(system, target.tasks, seed, run_directory)
    else:
        flags = "--tasks", target.tasks, "--seed", seed, *target.flags.split()
        command = build_train_command(run_directory, *flags)
    task_count = len(target.tasks.split(","))
    return time_command_to_score(
        command, directory, target.score, target.timeout, target.window, task_count
    )


def measure_target(results: ResultCache, target: Target, seed: int, system: str) -> Result:
    """`system` is "ugp", or one of the target's `peers`."""
    name = f"suites/{target.tasks.replace('/', '-')}/{system}-{seed}"
    return results.measure(name, _measure_run, target, seed, system)


def measure_baseline(_: Path, target: Target) -> float:
    """Return the best score of a random or constant policy on any of the target's tasks."""
    return max(measure_baselines(task, "", episodes=20).best for task in target.tasks.split(","))


def run_benchmark(results: ResultCache) -> None:
    rows, ratios = [], []
    for target in TARGETS:
        runs = [measure_target(results, target, seed, "ugp") for seed in _SEEDS]
        peers = [measure_target(results, target, _SEEDS[0], peer) for peer in target.peers]
        label = target.tasks + " (held out)" * target.is_held_out
        times = (", ".join(map(format_result, side)) for side in (runs, peers))
        baseline = results.measure(f"suites/baseline/{target.tasks}", measure_baseline, target)
        rows.append([label, f"{baseline:,.3g}", f"{target.score:,}", *times, ""])
        if peers:  # a run that misses the score counts as its timeout, on either side
            ours, theirs = (
                [run["seconds"] if run["reached"] else target.timeout for run in side]
                for side in (runs, peers)
            )
            ratios.append(min(theirs) / median(ours))
            rows[-1][-1] = f"{ratios[-1]:.1f}×"
    rows.append(["Geometric mean", "", "", "", "", f"{geometric_mean(ratios):.1f}×"])
    print_table(
        ["Task", "Baseline", "Score", "ugp, seconds", "Stable-Baselines3, seconds", "Ratio"], rows
    )
