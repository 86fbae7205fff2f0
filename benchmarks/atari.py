"""Scores of the default agent on eight games, alone and as one agent."""

from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.commands import build_train_command
from benchmarks.learning import format_score, run_evaluation
from benchmarks.measurement import ResultCache, print_table, time_command
from ugp_envs.reference_scores import normalize_score

# The best score at 1M steps, with sticky actions, among BTR and Dopamine's DQN, Rainbow and IQN.
# Each is a training score from Dopamine's baselines (Castro et al., 2018), with IMPALA's encoder.
PUBLISHED_SCORES = {
    "Breakout": 110.7,
    "MsPacman": 2094.1,
    "Seaquest": 2937.9,
    "Pong": 14.8,
    "Qbert": 3419.5,
    "BattleZone": 20408.2,
    "NameThisGame": 9241.9,
    "Hero": 9369.9,
}
_SEED, _STEPS, _STEPS_PER_JOINT_GAME = 101, 1_000_000, 100_000
_OTHER_SELECTIONS = ("epsilon-greedy", "sample")


def train_and_evaluate(directory: Path, *flags: object) -> dict[str, Any]:
    seconds = time_command(build_train_command(directory / "run", *flags), directory)
    return run_evaluation(directory / "run", "--episodes=30") | {"seconds": seconds}


def _measure_run(results: ResultCache, name: str, games: list[str], steps: int) -> dict[str, Any]:
    flags = "--tasks", *games, "--steps", steps, "--seed", _SEED, "--device=cpu"
    return results.measure(f"atari/{name}-{steps}", train_and_evaluate, *flags)


def _evaluate_selection(_: Path, run_directory: Path, selection: str) -> dict[str, Any]:
    return run_evaluation(run_directory, "--episodes=30", f"--evaluation-actions={selection}")


def _compare_with_published(results: ResultCache) -> None:
    rows = []
    for game, published in PUBLISHED_SCORES.items():
        result = _measure_run(results, game, [game], _STEPS)
        run_directory = results.path / "atari" / f"{game}-{_STEPS}" / "run"
        others = [
            results.measure(f"atari/{game}-{name}", _evaluate_selection, run_directory, name)
            for name in _OTHER_SELECTIONS
        ]
        score = result["scores"][game]
        verdict = "yes" if score["mean"] > published else "no"
        cells = format_score(score), f"{published:,g}", verdict
        rows.append([game, *cells, *(format_score(one["scores"][game]) for one in others)])
    print_table(["Game", "ugp", "Published", "Ahead", *_OTHER_SELECTIONS], rows)


def _compare_joint_with_single(results: ResultCache) -> None:
    games, steps = list(PUBLISHED_SCORES), _STEPS_PER_JOINT_GAME
    joint = _measure_run(results, "joint", games, steps * len(games))["scores"]
    single = {game: _measure_run(results, game, [game], steps)["scores"][game] for game in games}
    rows = [[game, format_score(single[game]), format_score(joint[game])] for game in games]
    medians = [
        median(normalize_score(game, scores[game]["mean"]) or 0 for game in games)
        for scores in (single, joint)
    ]
    rows.append(["Median, human-normalised", *(f"{one:.3f}" for one in medians)])
    print_table(["Game", "Eight agents", "One agent"], rows)


def run_benchmark(results: ResultCache) -> None:
    _compare_with_published(results)
    _compare_joint_with_single(results)
