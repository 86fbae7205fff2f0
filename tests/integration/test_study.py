"""`ugp study` and `ugp report` on real Ray."""

import base64
import json
import re
import shutil
import signal
from statistics import fmean
from xml.etree import ElementTree

import pytest

import ugp
from benchmarks.processes import CHECKOUT, Command
from tests import runs
from ugp.cli.main import main
from ugp.study.directory import StudyDirectory

ODD_NAME = "=_<script>$\\\\frac$"
STUDY = f"""
seeds = 1
[settings]
steps = "3k"
envs = 8
evaluations = 2
final_episodes = 60
recall_steps = 400
[phases]
First = {{ tasks = "Catch", steps = "6k" }}
Second = {{ from = "First", tasks = "CatchMirrored" }}
[arms]
plain = {{ phase = "Second", retention = "none" }}
'{ODD_NAME}' = {{ phase = "Second", retention = "clear" }}
"""
MORE_ARMS = """
broken = { phase = "Second", learning_rate = 1e30 }
scratch.phase = "Scratch"
"""
ARGUMENTS = ("ugp", "study", "--config", "mine.toml", "--run-dir", "study")


@pytest.fixture(scope="module")
def extended_study(tmp_path_factory):
    """A study that is stopped, resumed, and then given two more arms, one of which diverges."""
    directory = tmp_path_factory.mktemp("study")
    (directory / "mine.toml").write_text(STUDY)
    stopped = Command(*ARGUMENTS, cwd=directory)
    stopped.wait_for(lambda: any(map(runs.read_saved_step, directory.glob("study/runs/Second*/*"))))
    stopped.process.send_signal(signal.SIGTERM)
    assert stopped.wait() == 143, stopped.stderr
    assert not stopped.list_processes()
    unfinished = shutil.copytree(directory / "study", directory / "unfinished")
    (first,) = directory.glob("study/runs/First*")
    before = runs.take_snapshot(first)
    phases = "[phases]\nScratch.tasks = 'CatchMirrored'"
    (directory / "mine.toml").write_text(STUDY.replace("[phases]", phases) + MORE_ARMS)
    extended = Command(*ARGUMENTS, cwd=directory)
    assert extended.wait() == 1, extended.stderr
    assert runs.take_snapshot(first) == before
    return directory / "study", unfinished, extended


@pytest.fixture(scope="module")
def study(tmp_path_factory, extended_study):
    """The same study, with the added arms removed again."""
    directory = tmp_path_factory.mktemp("study")
    shutil.copytree(extended_study[0], directory / "study")
    (directory / "mine.toml").write_text(STUDY)
    command = Command(*ARGUMENTS, cwd=directory)
    assert command.wait() == 0 and "0 left to do" in command.stderr, command.stderr
    plan = StudyDirectory(directory / "study").read_plan()
    planned = {phase.directory for phase, _ in plan.list_phases()}
    for path in (directory / "study" / "runs").iterdir():
        if path.name not in planned:
            shutil.rmtree(path)
    return directory / "study"


def test_a_failed_arm_stops_no_other_and_finished_runs_are_not_repeated(extended_study):
    directory, _, command = extended_study
    assert re.search("6 runs on seeds 0; [45] left to do", command.stderr)
    assert re.search(r"Failed: First of broken \(seed 0\): .* finite", command.stderr)
    assert "Traceback" not in command.stderr
    metrics = {(row["method"], row["metric"]) for row in runs.read_results(directory)}
    assert {arm for arm, name in metrics if name == "score"} == {"plain", f"'{ODD_NAME}", "scratch"}
    assert ("broken", "score_excluded_unfinished") in metrics
    assert "forward_transfer" in {row["metric"] for row in runs.read_results(directory)}
    for run in directory.glob("runs/Second*/seed-0"):
        runs.assert_no_step_twice(run)


def test_the_results_follow_from_the_runs_own_files(study):
    (run,) = study.glob("runs/Second-none-*/*")
    scores = runs.read_evaluations(run)
    before, after = (fmean(scores["Catch", n]) for n in (0, runs.read_summary(run)["steps"]))
    baselines = {row["task"]: row for row in json.loads((study / "blind.json").read_text())}
    rows = [row for row in runs.read_results(study) if row["method"] == "plain"]
    values = {(row["phase"], row["task"], row["metric"]): float(row["value"]) for row in rows}
    random = baselines["Catch"]["random"]
    assert values["First", "Catch", "score"] == before > baselines["Catch"]["best"]
    assert values["Second", "", "retention"] == pytest.approx((after - random) / (before - random))
    (other,) = study.glob("runs/Second-clear-*/*")
    new_scores = [
        fmean(runs.read_evaluations(one)["CatchMirrored", runs.read_summary(one)["steps"]])
        for one in (other, run)
    ]
    random = baselines["CatchMirrored"]["random"]
    (gain,) = (
        float(row["value"])
        for row in runs.read_results(study)
        if (row["method"], row["task"], row["metric"]) == (f"'{ODD_NAME}", "", "new_gain")
    )
    assert gain == pytest.approx((new_scores[0] - random) / (new_scores[1] - random))


def test_one_arm_is_redone_and_a_retrained_parent_retrains_its_children(study, start, tmp_path):
    copy = shutil.copytree(study, tmp_path / "study")
    shutil.copy(study.parent / "mine.toml", tmp_path)
    (first,), (plain,) = copy.glob("runs/First*"), copy.glob("runs/Second-none*")
    before = runs.take_snapshot(first), runs.read_evaluations(plain / "seed-0")
    command = start(*ARGUMENTS, "--redo", "PLAIN")
    assert command.wait() == 0 and "1 left to do" in command.stderr, command.stderr
    assert runs.take_snapshot(first) == before[0]
    assert runs.read_evaluations(copy / "superseded" / plain.name / "seed-0") == before[1]

    shutil.rmtree(first)
    command = start(*ARGUMENTS)
    assert command.wait() == 0 and "3 left to do" in command.stderr, command.stderr
    assert len(list(copy.glob("superseded/*/seed-0*"))) == 3
    assert not any("excluded" in row["metric"] for row in runs.read_results(copy))


def test_the_report_stands_alone_and_names_stay_text(study):
    page = (study / "report.html").read_text()
    assert "<script" not in page and "&lt;script&gt;" in page
    assert all(link.startswith("data:") for link in re.findall(r'(?:src|href)="([^"]*)"', page))
    figures = [base64.b64decode(svg) for svg in re.findall(r'base64,([^"]*)"', page)]
    labels = [set(ElementTree.fromstring(svg).itertext()) for svg in figures]
    assert len(labels) == 7 and all("best baseline policy" in texts for texts in labels)
    assert ODD_NAME in labels[0] and "one seed cannot tell" in page


def test_an_unfinished_study_has_a_report(extended_study, capsys):
    assert main(["report", str(extended_study[1])]) == 0
    assert re.search("Unfinished: [12] of 3 runs", (extended_study[1] / "report.html").read_text())


def test_a_stored_study_opens_and_has_nothing_left_to_run(tmp_path, without_ray, capsys):
    stored = CHECKOUT / "tests" / "stored" / "study-1"
    directory = shutil.copytree(stored, tmp_path / "study")
    for arguments in (["report"], ["study", "--config", str(stored / "study.toml"), "--run-dir"]):
        (directory / "results.csv").unlink()
        assert main([*arguments, str(directory)]) == 0
        actual, expected = (
            [row | {"phase": None} for row in runs.read_results(path)]
            for path in (directory, stored)
        )
        metrics = {row["metric"] for row in expected}
        assert [row for row in actual if row["metric"] in metrics] == expected
    assert "0 left to do" in capsys.readouterr().err


def test_a_sequence_with_packnet_and_a_shared_head(start, tmp_path):
    (tmp_path / "mine.toml").write_text("""
        sequence = ["CartPole-v1", "HeavyPole"]
        seeds = 1
        define.HeavyPole = { id = "CartPole-v1", attributes = { gravity = 20.0 } }
        settings = { steps = "2k", envs = 4, evaluations = 1, final_episodes = 9, retention = "l2" }
        arms.packnet = { retention = "packnet", plasticity = ["redo"] }
        arms.shared.heads = "shared"
    """)
    command = start(*ARGUMENTS)
    assert command.wait() == 0, command.stderr
    table = ugp.load_results(tmp_path / "study").measurements
    assert set(table.plasticity) == {"redo", ""}
    values = table.pivot(index=["method", "task", "metric"], columns="phase", values="value")
    assert values.HeavyPole["packnet plasticity=redo", "CartPole-v1", "forgetting"] == 0
    assert values.HeavyPole["shared", "CartPole-v1", "forgetting"] != 0
    assert abs(values["CartPole-v1"]["shared", "HeavyPole", "cora_transfer"]) <= 20


@pytest.mark.slow
def test_the_quick_study_shows_that_replay_prevents_forgetting(start, tmp_path):
    command = start("ugp", "study", "quick")
    assert command.wait(600) == 0, command.stderr
    rows = runs.read_results(tmp_path / "runs" / "study-quick")
    retention = {
        arm: fmean(
            float(row["value"])
            for row in rows
            if (row["method"], row["metric"]) == (arm, "retention")
        )
        for arm in ("none", "clear")
    }
    assert retention["none"] < 0.8 and retention["clear"] > 0.9


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["report"], "Measuring the baseline"), (["evaluate", "--episodes=100000"], " episodes")],
)
def test_sigterm_ends_an_evaluation_cleanly(stored_run, start, arguments, message):
    command = start("ugp", *arguments, stored_run)
    command.wait_for(lambda: message in command.stderr)
    command.process.send_signal(signal.SIGTERM)
    assert command.wait() == 143, command.stderr
    assert "SIGTERM received" not in command.stderr, "that is the start of Ray's stack trace"
    assert not command.list_processes()
