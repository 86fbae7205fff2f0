"""Half an hour of training on three nodes, while actors, nodes and the learner are killed."""

import random
import subprocess
import time
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median
from typing import Any

import psutil

from benchmarks.cluster import LEARNER_LABEL, Cluster, local_cluster
from benchmarks.measurement import ResultCache, print_table
from benchmarks.processes import Command
from ugp.storage.logs import EpisodeLog
from ugp.storage.run_directory import RunDirectory, load_agent_checkpoint

_KILL_WEIGHTS = {"actor": 6, "node": 2, "learner": 1}
_SECONDS_BETWEEN_KILLS = 20, 36
_STALL_WINDOW = 5
# Makes every worker log the time at which each rollout ends.
_LOG_ROLLOUTS = """
import os, sys, time
if any("default_worker" in word for word in sys.orig_argv):
    from ugp.sampling.collector import RolloutCollector
    collect = RolloutCollector.collect

    def collect_and_log(*arguments):
        rollout = collect(*arguments)
        with open(os.environ["ROLLOUTS"], "a") as log:
            print(time.time(), os.getpid(), file=log)
        return rollout

    RolloutCollector.collect = collect_and_log
"""


def _run_soak(directory: Path, minutes: float) -> dict[str, Any]:
    rng, kills, memory = random.Random(0), [], []
    with local_cluster({"ROLLOUTS": str(directory / "rollouts")}) as cluster:
        (cluster.checkout / "sitecustomize.py").write_text(_LOG_ROLLOUTS)
        cluster.start_head("--num-cpus=0")
        learner_node = cluster.add_node("--num-cpus=2", LEARNER_LABEL)
        spot_nodes = [cluster.add_node("--num-cpus=1") for _ in range(2)]
        flags = ("--actors=3", "--envs=24", "--checkpoint-seconds=20", f"--minutes={minutes}")
        start = time.time()
        command = cluster.run("ugp", "train", *flags, "--run-dir", directory / "run")
        command.wait_for((directory / "rollouts").exists)
        while _is_running_after(command, rng.uniform(*_SECONDS_BETWEEN_KILLS)):
            memory.append(_get_memory_gb(cluster))
            (kind,) = rng.choices(list(_KILL_WEIGHTS), list(_KILL_WEIGHTS.values()))
            nodes = learner_node, *spot_nodes
            actors = [worker for node in nodes for worker in node.find_workers("Actor")]
            candidates = actors if kind == "actor" else learner_node.find_workers("LearnerService")
            now = time.time()
            if kind == "node":
                spot_nodes.pop(0).kill(grace=0)
                spot_nodes.append(cluster.add_node("--num-cpus=1"))
            elif candidates:
                rng.choice(candidates).kill()
            else:
                continue
            kills.append((kind, now, [actor.pid for actor in actors]))
        (directory / "log").write_text(command.stderr)
        if command.wait():
            raise RuntimeError(f"the run failed:\n{command.stderr[-3000:]}")
    return {"minutes": (time.time() - start) / 60, "kills": kills, "gigabytes": memory}


def _is_running_after(command: Command, seconds: float) -> bool:
    with suppress(subprocess.TimeoutExpired):
        command.wait(seconds)
    return command.process.poll() is None


def _get_memory_gb(cluster: Cluster) -> float:
    total = 0
    for command in cluster.commands:
        for process in command.list_processes() if command.process.poll() is None else ():
            with suppress(psutil.Error):
                total += process.memory_full_info().pss
    return total / 1e9


def run_benchmark(results: ResultCache) -> None:
    result, directory = results.measure("soak", _run_soak, 28), results.path / "soak"
    lines = map(str.split, (directory / "rollouts").read_text().splitlines())
    rollouts = sorted((float(timestamp), int(pid)) for timestamp, pid in lines)
    stalls, recoveries = [], {kind: list[float]() for kind in _KILL_WEIGHTS}
    for kind, timestamp, old_pids in result["kills"]:
        later = [(at - timestamp, pid) for at, pid in rollouts if at > timestamp]
        if (recovery := next((at for at, pid in later if pid not in old_pids), None)) is None:
            continue  # the run ended first
        recoveries[kind].append(recovery)
        if kind == "actor":
            times = [0, *(at for at, _ in later)]
            stalls.append(max(b - a for a, b in pairwise(times) if a < _STALL_WINDOW))
    durations = {
        f"First rollout of a new actor after losing: {kind}": times
        for kind, times in recoveries.items()
    }
    durations["The longest gap between rollouts after losing an actor"] = stalls
    rows = [[name, len(x), f"{median(x):.2f}", f"{max(x):.2f}"] for name, x in durations.items()]
    print_table(["Seconds", "Kills", "Median", "Maximum"], rows)
    episodes = list(EpisodeLog(RunDirectory(directory / "run").episodes).read())
    third = len(result["gigabytes"]) // 3
    steps = load_agent_checkpoint(directory / "run").counters.steps
    summary = [["Minutes", f"{result['minutes']:.1f}"], ["Steps", f"{steps:,}"]]
    memory = (median(result["gigabytes"][part * third :][:third]) for part in range(3))
    summary.append(["GB, in each third", ", ".join(f"{size:.2f}" for size in memory)])
    for task in sorted({episode.task for episode in episodes}):
        scores = [episode.score for episode in episodes if episode.task == task]
        means = f"{fmean(scores[:30]):.0f}, {fmean(scores[-30:]):.0f}"
        summary.append([f"{task}, first and last 30 episodes", means])
    print_table(["", ""], summary)
