"""The large recipe on a GPU, within 25 minutes: its throughput, and its scores against BTR's."""

from benchmarks import upper_bound
from benchmarks.atari import train_and_evaluate
from benchmarks.learning import format_score
from benchmarks.measurement import ResultCache, print_table, read_steady_summary

# Beyond The Rainbow (Clark et al., 2024) after 10M steps, which take it 2.3 hours on an RTX 4090.
_BTR_SCORES = {"Pong": 20.3, "Seaquest": 3525.8}
_TRAINING_MINUTES = 10


def run_benchmark(results: ResultCache) -> None:
    rows = []
    for game, published in _BTR_SCORES.items():
        arguments = upper_bound.measure_microseconds, "emulator", {"tasks": game}
        max_rate = upper_bound.to_steps_per_second(results.measure(f"gpu/{game}", *arguments))
        flags = "--tasks", game, "--recipe=large", "--device=cuda", "--minutes", _TRAINING_MINUTES
        result = results.measure(f"gpu/{game}-training", train_and_evaluate, *flags)
        summary = read_steady_summary(results.path / f"gpu/{game}-training/run")
        rate, score = summary["steps_per_second"], format_score(result["scores"][game])
        rates = f"{rate:,.0f}", f"{rate / max_rate:.0%}"
        minutes = f"{result['seconds'] / 60:.1f}"
        rows.append([game, *rates, f"{summary['steps']:,}", minutes, score, f"{published:,g}"])
    headings = ["Game", "Steps/s", "Of the emulators' rate", "Steps", "Minutes", "Score", "BTR"]
    print_table(headings, rows)
