"""Steps per second at equal work: SpaceInvaders, the paper's trunk, one pass, batches of 320."""

from pathlib import Path
from statistics import median
from typing import Any

import psutil

from benchmarks import upper_bound
from benchmarks.commands import PEERS, build_train_command
from benchmarks.measurement import (
    ResultCache,
    print_table,
    read_steady_summary,
    run_training,
    start_process,
)
from benchmarks.peers.atari_env import STEPS_PER_TICK

_GAME = "SpaceInvaders"
_WORKLOAD = {"tasks": _GAME, "trunk": "paper", "reuse": 1, "rollout_length": 20, "batch_size": 320}
_UGP_VARIANTS = {
    "ugp, local predictor": {"predictor": "local"},
    "ugp, central predictor": {"predictor": "central"},
    "ugp, local predictor, float32": {"predictor": "local", "precision": "float32"},
}
_UPPER_BOUND = "Upper bound"
_WARM_UP_SECONDS, _SECONDS = 5, 15
_ROUNDS = 3  # interleaving spreads variation in the host's speed evenly over the systems


def _measure_peer(directory: Path, peer: str) -> float:
    """Return the peer's env steps per second, which is at least its rate of trained steps."""
    ticks = directory / "ticks"
    build_command = PEERS[peer].build_command("throughput", _GAME, 0, directory)
    with start_process(build_command, directory) as process:
        while process.is_running_after(0.5) and not (ticks.exists() and ticks.stat().st_size):
            pass
        process.is_running_after(_WARM_UP_SECONDS + _SECONDS + 1)
    times = [float(line) for line in ticks.read_text().split()]
    start = min(times) + _WARM_UP_SECONDS
    return sum(start <= time < start + _SECONDS for time in times) * STEPS_PER_TICK / _SECONDS


def _measure_ugp(directory: Path, options: dict[str, str]) -> float:
    minutes = (_WARM_UP_SECONDS + _SECONDS) / 60
    settings = _WORKLOAD | options | {"device": "cpu", "minutes": minutes}
    flags = (f"--{name.replace('_', '-')}={value}" for name, value in settings.items())
    return run_training(directory, *flags)["steps_per_second"]


def _measure_defaults(directory: Path, game: str) -> list[float]:
    """Return the steps per second of a default run, then each core's utilisation in percent."""
    command = build_train_command(directory / "run", "--tasks", game, "--device=cpu", "--minutes=1")
    with start_process(command, directory) as process:
        process.is_running_after(25)
        utilisation = psutil.cpu_percent(30, percpu=True)
        while process.is_running_after(1):
            pass
    return [read_steady_summary(directory / "run")["steps_per_second"], *utilisation]


def _run_round(results: ResultCache, index: int) -> tuple[dict[str, float], dict[str, float]]:
    """Return the steps per second of each system, and the upper bound's µs per step by part."""

    def measure(name: str, *arguments: Any) -> float:
        return results.measure(f"throughput/{index}/{name}", *arguments)

    rates = {peer: measure(peer, _measure_peer, peer) for peer in PEERS}
    costs = {
        part: measure(part, upper_bound.measure_microseconds, part, _WORKLOAD)
        for part in upper_bound.PARTS
    }
    rates |= {name: measure(name, _measure_ugp, options) for name, options in _UGP_VARIANTS.items()}
    return rates | {_UPPER_BOUND: upper_bound.to_steps_per_second(*costs.values())}, costs


def run_benchmark(results: ResultCache) -> None:
    rounds, costs = zip(*(_run_round(results, index) for index in range(_ROUNDS)), strict=True)
    series = {name: [rates[name] for rates in rounds] for name in rounds[0]}
    fastest, max_rate = max(median(series[peer]) for peer in PEERS), median(series[_UPPER_BOUND])
    rows = []
    for name, rates in series.items():
        rate, rate_range = median(rates), f"{min(rates):,.0f} to {max(rates):,.0f}"
        ratios = f"{rate / fastest:.2f}×", f"{rate / max_rate:.0%}"
        rows.append([name, f"{rate:,.0f}", rate_range, *ratios])
    print_table(["", "Steps/s", "Range", "Ratio to fastest peer", "Of upper bound"], rows)
    medians = [f"{median(cost[part] for cost in costs):.0f}" for part in upper_bound.PARTS]
    print_table([f"{part}, µs" for part in upper_bound.PARTS], [medians])
    rows = []
    for game in (_GAME, "BattleZone"):  # the second is too dense for the sparse stem
        rate, *utilisation = results.measure(f"throughput/{game}", _measure_defaults, game)
        rows.append([game, f"{rate:,.0f}", ", ".join(f"{one:.0f}%" for one in utilisation)])
    print_table(["At the defaults", "Steps/s", "Each core's utilisation"], rows)
