"""Benchmark ugp and its peers one at a time, and print the tables of docs/results.md."""

import argparse
from importlib import import_module
from pathlib import Path

from benchmarks import time_to_score
from benchmarks.measurement import ResultCache

# Each part is the module of that name, except `score`, which is `time_to_score`.
_CPU_PARTS = ["throughput", "learning", "atari", "features", "retention", "whathow", "score"]
_CPU_PARTS += ["tasks", "suites", "cleanrl", "inference", "capacity", "distance", "soak"]
_CPU_PARTS += ["plasticity", "streams"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=[*_CPU_PARTS, "gpu"], default=_CPU_PARTS)
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"), help="[%(default)s]")
    parser.add_argument("--peer-minutes", type=float, default=45, help="time limit of a peer [45]")
    parser.add_argument("--games", nargs="+", default=time_to_score.GAMES, help="for `score`")
    arguments = parser.parse_args()
    results = ResultCache(arguments.out)
    for part in arguments.parts:
        if part == "score":
            time_to_score.run_benchmark(results, arguments.peer_minutes, arguments.games)
        else:
            import_module(f"benchmarks.{part}").run_benchmark(results)


if __name__ == "__main__":
    main()
