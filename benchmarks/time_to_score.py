"""Time, with start-up, until the last 50 episodes average a target score.

The target is a human-normalised 0.25, or twice the best baseline policy's score if that is more.
"""

import math
from collections import defaultdict, deque
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from statistics import fmean, geometric_mean, median
from typing import Any

from matplotlib.figure import Figure

from benchmarks.commands import PEERS, build_train_command
from benchmarks.measurement import ResultCache, print_table, start_process
from ugp.sampling.baselines import measure_baselines
from ugp_envs.reference_scores import RANDOM_AND_HUMAN

GAMES = ("Pong", "Breakout", "Qbert", "Phoenix")
_SEEDS = (1, 2, 3)
_COMPARED_PEERS = ("Stable-Baselines3", "Sample Factory")
_PEER_MODES = ("short", "score")  # settings for a short run, and the published ones
_WINDOW = 50
_UGP_TIMEOUT_SECONDS = 45 * 60.0
_COLOURS = {"ugp": "tab:blue", "Stable-Baselines3": "tab:orange", "Sample Factory": "tab:green"}

Result = dict[str, Any]
ResultsByName = dict[str, list[Result]]


def measure_time_to_score(
    directory: Path,
    name: str,
    game: str,
    seed: int,
    target: float,
    timeout: float,
    window: int = _WINDOW,
    peer_mode: str = "score",
) -> Result:
    """Train `name` until its last `window` episodes average `target`, or for `timeout` seconds."""
    if name in PEERS:
        command = PEERS[name].build_command(peer_mode, game, seed, directory / "run")
    else:
        command = build_train_command(directory / "run", "--tasks", game, "--seed", seed)
    return time_command_to_score(command, directory, target, timeout, window)


def time_command_to_score(
    command: Sequence[str],
    directory: Path,
    target: float,
    timeout: float,
    window: int,
    task_count: int = 1,
) -> Result:
    """Run `command` until the last `window` episodes of every task average `target`.

    Every system is measured in the same way, by polling `directory/run/episodes.csv`.
    """
    (run_directory := directory / "run").mkdir()
    recent: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=window))
    curve, offset, is_running = {}, 0, True
    with start_process(command, directory) as process:
        while is_running and process.seconds < timeout:
            is_running, seconds = process.is_running_after(0.5), process.seconds
            episodes, offset = _read_episodes(run_directory / "episodes.csv", offset)
            for task, score in episodes:
                recent[task].append(score)
                if sum(map(len, recent.values())) == window * task_count:
                    curve[seconds] = min(map(fmean, recent.values()))
                    if curve[seconds] >= target:
                        return {"seconds": seconds, "reached": True, "curve": list(curve.items())}
        return {"seconds": process.seconds, "reached": False, "curve": list(curve.items())}


def _read_episodes(path: Path, offset: int) -> tuple[list[tuple[str, float]], int]:
    """Return the task and score of each complete row after byte `offset`, and the next offset."""
    if not path.exists():
        return [], offset
    with path.open("rb") as file:
        file.seek(offset)
        lines = [line for line in file if line.endswith(b"\n")]
    rows = [line.decode().split(",") for line in lines if not line.startswith(b"task")]
    return [(row[0], float(row[3])) for row in rows], offset + sum(map(len, lines))


def format_result(result: Result) -> str:
    if result["reached"]:
        return f"{result['seconds']:,.0f}"
    last = f" (at {result['curve'][-1][1]:,.4g})" if result["curve"] else ""
    return f"> {result['seconds']:,.0f}{last}"


def _plot_curves(path: Path, targets: dict[str, float], outcomes: dict[str, ResultsByName]) -> None:
    figure = Figure(figsize=(11, 3.2), layout="constrained")
    for column, game in enumerate(outcomes, 1):
        axes = figure.add_subplot(1, len(outcomes), column)
        for name, runs in outcomes[game].items():
            for index, result in enumerate(runs):
                minutes = [seconds / 60 for seconds, _ in result["curve"]]
                means = [mean for _, mean in result["curve"]]
                axes.plot(minutes, means, color=_COLOURS[name], label=None if index else name)
        axes.axhline(targets[game], color="black", linestyle="--", linewidth=1, label="target")
        axes.set(title=game, xlabel="minutes", xlim=0)
    figure.axes[0].set_ylabel("mean of the last 50 episodes")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center")
    figure.savefig(path, dpi=110)


def _measure_target(_: Path, game: str) -> float:
    random, human = RANDOM_AND_HUMAN.get(game, (-math.inf, -math.inf))
    best_baseline = measure_baselines(game, "sticky", episodes=30).best
    return max(2 * best_baseline, 0.75 * random + 0.25 * human)


def _measure_peers(results: ResultCache, game: str, target: float, timeout: float) -> ResultsByName:
    """Only the fastest run counts, so each run stops at the best time of those before it."""
    by_peer: ResultsByName = {peer: [] for peer in _COMPARED_PEERS}
    for mode, peer in product(_PEER_MODES, _COMPARED_PEERS):
        arguments = measure_time_to_score, peer, game, 1, target, timeout, _WINDOW, mode
        by_peer[peer].append(result := results.measure(f"score/{game}/{peer}-{mode}", *arguments))
        timeout = min(timeout, result["seconds"])
    return by_peer


def run_benchmark(results: ResultCache, peer_minutes: float, games: Sequence[str]) -> None:
    targets, outcomes, rows, ratios, is_lower_bound = {}, {}, [], [], False
    for game in games:
        targets[game] = target = results.measure(f"target/{game}", _measure_target, game)
        outcomes[game] = by_name = {"ugp": list[Result]()}
        for seed in _SEEDS:
            arguments = measure_time_to_score, "ugp", game, seed, target, _UGP_TIMEOUT_SECONDS
            by_name["ugp"].append(results.measure(f"score/{game}/ugp-{seed}", *arguments))
        by_name |= _measure_peers(results, game, target, 60 * peer_minutes)
        ugp_seconds = median(r["seconds"] if r["reached"] else math.inf for r in by_name["ugp"])
        peer_runs = [result for peer in _COMPARED_PEERS for result in by_name[peer]]
        fastest = min(peer_runs, key=lambda result: (not result["reached"], result["seconds"]))
        ratios.append(fastest["seconds"] / ugp_seconds)
        is_lower_bound |= not fastest["reached"]
        times = (", ".join(map(format_result, runs)) for runs in by_name.values())
        ratio = f"{'' if fastest['reached'] else '> '}{ratios[-1]:.1f}×"
        rows.append([game, f"{targets[game]:,.0f}", *times, ratio])
    overall = geometric_mean(ratios) if all(ratios) else 0
    rows.append(["Geometric mean", *[""] * 4, f"{'> ' if is_lower_bound else ''}{overall:.1f}×"])
    print_table(["Game", "Target", *(f"{name}, seconds" for name in _COLOURS), "Ratio"], rows)
    _plot_curves(results.path / "time-to-score.png", targets, outcomes)
