"""`ugp train --from` on real Ray."""

import json
import shutil
import signal
from statistics import fmean

import numpy as np
import pytest

from benchmarks.processes import Command
from tests import runs
from ugp.cli.main import main
from ugp.reporting.evaluations import EvaluationLog
from ugp.storage.run_directory import RunDirectory, load_agent_checkpoint

SMALL = ("--actors", 1, "--envs", 8, "--recall-steps", 800, "--evaluations", 3)


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    """A run of the first format on both Catch tasks, continued on one with a stop on the way."""
    directory = tmp_path_factory.mktemp("chain")
    first = shutil.copytree(runs.STORED / "format-1", directory / "first")
    before = runs.take_snapshot(first)
    arguments = (
        "ugp",
        "train",
        "--from",
        "first",
        "--tasks",
        "CatchMirrored",
        "--steps",
        "6k",
        *SMALL,
    )
    stopped = Command(*arguments, cwd=directory)
    (second,) = stopped.wait_for(
        lambda: [p for p in directory.glob("runs/*") if runs.read_saved_step(p)]
    )
    stopped.process.send_signal(signal.SIGTERM)
    assert stopped.wait() == 143, stopped.stderr
    state = load_agent_checkpoint(second).retention
    resumed = Command(*arguments, cwd=directory)
    assert resumed.wait() == 0, resumed.stderr
    assert runs.take_snapshot(first) == before
    return first, second, state, resumed


def test_a_continued_run_resumes_with_its_retention_state(chain):
    _, second, state, resumed = chain
    final = load_agent_checkpoint(second)
    assert "Resuming" in resumed.stderr and "Collecting" not in resumed.stderr
    assert final.settings.retention == "clear" and len(state["Catch/notes"]) == 800
    np.testing.assert_equal(final.retention, state)
    runs.assert_no_step_twice(second)


def test_old_tasks_are_evaluated_from_the_first_step_to_the_last(chain):
    _, second, _, resumed = chain
    scores, last = runs.read_evaluations(second), runs.read_summary(second)["steps"]
    assert {task for task, _ in scores} == {"Catch"} and len(scores) >= 3
    assert [len(episodes) for episodes in scores.values()] == [30, *[5] * (len(scores) - 2), 30]
    assert fmean(scores["Catch", 0]) > 0.6 and fmean(scores["Catch", last]) > 0.6
    expected = [(step, pytest.approx(fmean(episodes))) for (_, step), episodes in scores.items()]
    assert runs.read_curves(second)["Catch/evaluation_score"] == expected
    assert "Before" in resumed.stdout and not (second / "checkpoints" / "unevaluated").exists()


def test_a_third_phase_revisits_a_task_and_is_reported_with_its_lineage(chain, start, tmp_path):
    arguments = ("--tasks", "Catch", "--retention", "EWC", "--fisher-states", 100, "--steps", "1k")
    third = start("ugp", "train", "--from", chain[1], *arguments, *SMALL, "--run-dir", "third")
    assert third.wait() == 0, third.stderr
    assert {task for task, _ in runs.read_evaluations(tmp_path / "third")} == {"CatchMirrored"}
    assert "retention/loss" in runs.read_curves(tmp_path / "third")
    evaluation = start("ugp", "evaluate", "third", "--json")
    assert evaluation.wait() == 0, evaluation.stderr
    means = {task: score["mean"] for task, score in json.loads(evaluation.stdout).items()}
    assert list(means) == ["Catch", "CatchMirrored"] and min(means.values()) > 0.6

    report = start("ugp", "report", "third")
    assert report.wait() == 0, report.stderr
    rows = runs.read_results(tmp_path / "third")
    assert {row["phase"] for row in rows} == {"first", chain[1].name, "third"}
    assert {row["task"] for row in rows if row["metric"] == "forgetting"} == set(means)


def test_a_moved_source_is_the_same_source_and_another_is_refused(chain, tmp_path):
    moved, run = (shutil.copytree(path, tmp_path / path.name) for path in chain[:2])
    (other,) = runs.STORED.glob("study-1/runs/First-*/seed-0")
    assert main(["train", "--from", str(moved), "--run-dir", str(run)]) == 0
    assert main(["train", "--from", str(other), "--run-dir", str(run)]) == 2


def test_an_evaluation_cut_short_is_repeated_and_not_counted_twice(chain, start, tmp_path):
    run = shutil.copytree(chain[1], tmp_path / "run")
    before, final = runs.read_evaluations(run), load_agent_checkpoint(run)
    log = EvaluationLog(RunDirectory(run), final.counters.steps)
    log.enqueue(final)  # as after a crash between writing the episodes and removing their agent
    log.close()
    again = start("ugp", "train", "--run-dir", run)
    assert again.wait() == 0 and "Evaluating" in again.stderr
    assert {key: len(episodes) for key, episodes in runs.read_evaluations(run).items()} == {
        key: len(episodes) for key, episodes in before.items()
    }
    runs.assert_no_step_twice(run)
