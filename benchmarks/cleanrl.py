"""PPO's and SAC's final training scores, beside those that CleanRL publishes at equal steps."""

from pathlib import Path
from statistics import fmean, stdev

from benchmarks.measurement import ResultCache, print_table, run_training

_SEEDS = (101, 102, 103)
# The settings of CleanRL's ppo.py, whose value loss has a further factor of ½.
_PPO_FLAGS = (
    "--loss ppo --steps 500k --synchronous true --envs 16 --rollout-length 32 --replay-steps 512 "
    "--batch-size 128 --reuse 4 --learning-rate 2.5e-4 --cooldown 1 --trace-decay 0.95 "
    "--value-weight 0.25 --max-gradient-norm 0.5"
)
# The task, ugp's flags, and the score in CleanRL's documentation.
RUNS = (
    ("CartPole-v1", _PPO_FLAGS, "490 ± 6"),
    ("Acrobot-v1", _PPO_FLAGS, "−86.4 ± 1.3"),
    ("Hopper-v5", "--loss sac --steps 1M", "2,686 ± 762"),
)


def _train(directory: Path, task: str, flags: str, seed: int) -> float:
    summary = run_training(directory, "--tasks", task, "--seed", seed, *flags.split())
    return summary["scores"][task]["mean"]


def run_benchmark(results: ResultCache) -> None:
    rows = []
    for task, flags, published in RUNS:
        scores = [
            results.measure(f"cleanrl/{task}-{seed}", _train, task, flags, seed) for seed in _SEEDS
        ]
        rows.append(
            [flags.split()[1], task, f"{fmean(scores):,.1f} ± {stdev(scores):,.1f}", published]
        )
    print_table(["Loss", "Task", "ugp", "CleanRL"], rows)
