"""Other tasks: CartPole, the quick study, all ALE games, and Doom together with Atari."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks.commands import PEER_CACHE, UGP_COMMAND, build_train_command
from benchmarks.learning import format_score, run_evaluation
from benchmarks.measurement import ResultCache, print_table, time_command
from benchmarks.time_to_score import measure_time_to_score
from ugp_envs.atari import get_atari_roms

_SEEDS = range(5)
_CARTPOLE = "CartPole-v1"
_MIXED_TASKS = ("DemonAttack", "benchmarks.doom:DoomBasic-v0")
_VIZDOOM = "vizdoom==1.3.3"


def _measure_cartpole(directory: Path, seed: int) -> dict[str, Any]:
    """Train twice: once until the task is solved, and once for the default budget."""
    result = measure_time_to_score(
        directory, "ugp", _CARTPOLE, seed, target=475, timeout=120, window=100
    )
    command = build_train_command(directory / "full", "--tasks", _CARTPOLE, "--seed", seed)
    seconds = time_command(command, directory)
    score = run_evaluation(directory / "full")["scores"][_CARTPOLE]
    return {"solved": result["reached"] and result["seconds"], "seconds": seconds, **score}


def _measure_quick_study(directory: Path) -> dict[str, Any]:
    path, start = directory / "study", time.monotonic()
    table = subprocess.check_output([*UGP_COMMAND, "study", "quick", "--run-dir", path])
    return {"seconds": time.monotonic() - start, "table": table.decode().partition("\n")[2]}


def _measure_all_games(directory: Path) -> dict[str, Any]:
    flags = ("--tasks", *get_atari_roms(), "--steps", "20k", "--actors", 2)
    seconds = time_command(build_train_command(directory / "run", *flags), directory)
    return json.loads((directory / "run" / "summary.json").read_text()) | {"seconds": seconds}


def _measure_mixed(directory: Path) -> dict[str, Any]:
    """Train on `_MIXED_TASKS` as a one-phase study, which also scores the baseline policies."""
    if not (PEER_CACHE / "vizdoom").exists():
        install = ("install", "--no-deps", "--target", PEER_CACHE / "vizdoom", _VIZDOOM)
        subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    phase = f'tasks = {list(_MIXED_TASKS)}, steps = "600k", envs = 16, evaluations = 1'
    (directory / "mixed.toml").write_text(f"seeds = 1\nphases.mixed = {{ {phase} }}\n")
    path = os.pathsep.join(map(str, [PEER_CACHE / "vizdoom", Path(__file__).parent.parent]))
    environment = os.environ | {"PYTHONPATH": path}

    def run_ugp(*arguments: object) -> bytes:
        command = [*UGP_COMMAND, *map(str, arguments)]
        return subprocess.check_output(command, cwd=directory, env=environment)

    run_ugp("study", "--config", "mixed.toml", "--run-dir", "study")
    (run_directory,) = directory.glob("study/runs/*/seed-0")
    baselines = json.loads((directory / "study" / "blind.json").read_text())
    scores = json.loads(run_ugp("evaluate", run_directory, "--json"))
    return {"scores": scores, "baselines": baselines}


def run_benchmark(results: ResultCache) -> None:
    rows = []
    for seed in _SEEDS:
        row = results.measure(f"tasks/cartpole {seed}", _measure_cartpole, seed)
        solved = f"{row['solved']:.0f}" if row["solved"] else "never"
        rows.append([seed, solved, f"{row['seconds']:.0f}", format_score(row)])
    print_table(["Seed", "Seconds to 475", "To the end", "Evaluated"], rows)
    study = results.measure("tasks/quick", _measure_quick_study)
    print(f"The quick study took {study['seconds']:.0f} s.\n{study['table']}")
    all_games = results.measure("tasks/every game", _measure_all_games)
    updates, seconds = all_games["updates"], all_games["seconds"]
    print(f"{len(get_atari_roms())} games: {updates} updates in {seconds:.0f} s.\n")
    mixed = results.measure("tasks/mixed", _measure_mixed)
    rows = []
    for row in mixed["baselines"]:
        score = format_score(mixed["scores"][row["task"]])
        rows.append([row["task"], score, round(row["random"]), round(row["best"])])
    print_table(["Task", "Score", "Random", "Best baseline policy"], rows)
