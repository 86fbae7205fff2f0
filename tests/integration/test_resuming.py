"""Stopping and resuming on real Ray."""

import os
import shutil
import signal
from statistics import fmean

import numpy as np
import pytest

from benchmarks.processes import wait_until
from tests import runs
from tests.learners import make_pair, run_agent, train
from tests.runs import STORED
from ugp.storage.run_directory import load_agent_checkpoint
from ugp_envs.spec import TaskSpec

TRAIN = ("ugp", "train", "--tasks", "Catch", "--actors", 1, "--run-dir", "run")
STORED_RUNS = {1: "format-1", 2: "study-1/runs/Second-*/seed-0"}


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_the_whole_process_group_saves_first(start, tmp_path, number):
    run = tmp_path / "run"
    command = start(*TRAIN, "--checkpoint-seconds", 3600)
    episodes = command.wait_for(lambda: runs.read_episodes(run))
    assert runs.read_saved_step(run) == 0
    os.killpg(command.process.pid, number)
    assert command.wait() == 128 + number, command.stderr
    assert runs.read_saved_step(run) >= int(episodes[-1]["step"])
    runs.assert_no_step_twice(run)
    assert not command.list_processes()


def test_the_same_command_resumes_after_kill_9_and_outlives_its_actor(start, tmp_path):
    run = tmp_path / "run"
    arguments = (*TRAIN, "--minutes", 0.2, "--checkpoint-seconds", 3)
    first = start(*arguments)
    first.wait_for(lambda: 0 < runs.read_saved_step(run) < int(runs.read_episodes(run)[-1]["step"]))
    first.process.kill()
    wait_until(lambda: not first.list_processes(), timeout=10)
    checkpoint = load_agent_checkpoint(run).counters
    kept = runs.read_episodes(run)[: checkpoint.episodes]
    assert len(runs.read_episodes(run)) > len(kept)

    second = start(*arguments)
    second.wait_for(lambda: "Training on" in second.stderr and second.find_workers("Actor"))[
        0
    ].kill()
    assert second.wait() == 0, second.stderr
    assert f"Resuming from step {checkpoint.steps:,}" in second.stderr
    assert " died; replacing it" in second.stderr
    assert runs.read_episodes(run)[: len(kept)] == kept
    runs.assert_no_step_twice(run)
    final = load_agent_checkpoint(run)
    counts = {int(array) for name, array in final.optimiser.items() if name.endswith("/count")}
    assert counts == {final.counters.updates} and final.counters.updates > checkpoint.updates
    assert final.counters.seconds >= 12


@pytest.mark.parametrize("version", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_a_larger_budget_extends_a_finished_run_of_an_earlier_format(start, tmp_path, version):
    run = shutil.copytree(next(STORED.glob(STORED_RUNS[version])), tmp_path / "run")
    (run / ".lock").touch()
    before, episodes, curves = (
        runs.take_snapshot(run),
        runs.read_episodes(run),
        runs.read_curves(run),
    )
    again = start("ugp", "train", "--config", run / "config.toml", "--run-dir", run)
    assert again.wait() == 0 and "CatchMirrored" in again.stdout
    assert runs.take_snapshot(run) == before

    longer = start("ugp", "train", "--steps", "11k", "--actors", 1, "--run-dir", run)
    assert longer.wait() == 0, longer.stderr
    assert runs.read_summary(run)["steps"] >= 11_000
    old, new = runs.read_episodes(run)[: len(episodes)], runs.read_episodes(run)[len(episodes) :]
    assert old == episodes
    assert all(
        runs.read_curves(run)[tag][: len(points)] == points for tag, points in curves.items()
    )
    assert fmean(float(episode["score"]) for episode in new[:32]) > 0.7, "the agent kept its skill"
    runs.assert_no_step_twice(run)


@pytest.mark.parametrize("version", [3, 4])
def test_a_stored_run_keeps_all_that_it_stored(version):
    """CartPole and then Blackjack, under `clear`."""
    checkpoint = load_agent_checkpoint(STORED / f"format-{version}")
    assert checkpoint.specs == {"CartPole-v1": TaskSpec(2, 4), "Blackjack-v1": TaskSpec(2, 45)}
    longer = train(
        *make_pair(checkpoint, tasks="Blackjack-v1", source="x", steps="3k", loss="advantage")
    ).checkpoint
    assert longer.reward_scales["CartPole-v1"] == checkpoint.reward_scales["CartPole-v1"] > 1
    np.testing.assert_equal(longer.retention, checkpoint.retention)
    np.testing.assert_equal(longer.histograms["CartPole-v1"], checkpoint.histograms["CartPole-v1"])
    episodes = run_agent(longer, "CartPole-v1", 5)
    assert fmean(episode.score for episode in episodes) > 300
