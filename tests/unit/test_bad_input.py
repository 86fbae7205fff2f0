"""Bad input: exit status 2 and one line, before Ray starts, with nothing on disk changed."""

import pytest
import torch

from benchmarks.processes import Command
from tests import runs
from ugp.storage.run_directory import RunDirectory


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("train --tasks SpaceInvadres", "the nearest is SpaceInvaders"),
        ("train --tasks Pong pong", "named twice"),
        ("train --tasks CartPol-v1", "the nearest is CartPole-v1"),
        ("train --tasks CartPole-v1 --trunk nature", "which the nature trunk cannot read"),
        ("train --tasks Pong --trunk mlp", "which the mlp trunk cannot read"),
        ("train --tasks Freeway-m9", "Freeway has no mode 9, only 0, 1,"),
        ("train --tasks Freeway Freeway-m0d0", "named twice"),
        ("train --tasks Catch-d1", "no modes"),
        ("train --tasks nowhere:Maze-v0", "no module nowhere is installed"),
        ("train --tasks json:Maze-v0", "json/__init__.py neither defines nor registers Maze-v0"),
        ("train --tasks json:loads", "neither a ugp.Handler nor a gymnasium.Env"),
        ("train --trunk json:loads", "subclass of torch.nn.Module"),
        ("study quik", "the nearest is quick"),
        ("study quick --config mine.toml", "not both"),
        ("export nowhere --format tflite --out x", "format"),
        ("train --stpes 5", "the nearest is --steps"),
        ("train --steps 0", "steps"),
        ("train --steps 2M --minutes 3", "one budget"),
        ("train --discount 1.5", "discount"),
        ("train --learning-rate nan", "learning_rate"),
        ("train --trunk resnet", "trunk"),
        ("train --envs 100k --actors 1", "envs"),
        ("train --config missing.toml", "missing.toml"),
        ("train --from nowhere --tasks Pong", "no run at"),
        ("train --retention ewc", "with --from"),
        ("train --from nowhere --retention gem", "retention"),
        ("study --preset desktop", "unknown preset 'desktop'"),
        ("study quick --redo ecw", "the nearest is ewc"),
        ("study --seeds 0", "seeds"),
        ("study --config missing.toml", "missing.toml"),
        ("report nowhere", "no study and no run"),
        ("evaluate nowhere", "no run at"),
        ("watch nowhere", "--out"),
    ],
)
def test_an_invalid_command_is_refused(refusal, line, cause):
    assert cause in refusal(line)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("train --run-dir run --tasks Pong", "different experiment (tasks"),
        ("train --run-dir run --seed 5 --steps 1M", "different experiment (seed is 0, not 5)"),
        ("train --run-dir run/config.toml", "not a directory"),
        ("train --from run --tasks Pong --trunk nature", "its trunk is columns, not nature"),
        ("train --from run --tasks Pong --preset paper", "its trunk is columns, not paper"),
        ("train --from run --tasks PongDeterministic-v4", "observations"),
        ("train --from run --tasks Pong --loss vtrace", "heads"),
        ("train --from run --retention json:loads", "subclass of ugp.Retention"),
        ("train --from run --retention-options strength=2", "no option strength"),
        ("export run --out run/config.toml", "was not written by ugp"),
        ("export run --format rlmodule --out run", "new or empty directory"),
        ("export run --tasks Pong --out a.onnx", "no head for Pong"),
        ("train --from run --run-dir run", "never alters"),
        ("train --from run --run-dir run/next", "never alters"),
        ("study --run-dir run", "no study.json"),
        ("report run --out run/config.toml", "should name a directory"),
        ("evaluate run --tasks Pong", "no head for Pong"),
        ("evaluate run --protocol cora", "has 18 actions"),
        ("train --from run --tasks Pong --full-action-set", "heads"),
        ("evaluate run --episodes 0", "episodes"),
        ("watch run --out new/video.avi", ".mp4"),
    ],
)
def test_a_command_that_does_not_fit_the_run_is_refused(refusal, stored_run, line, cause):
    assert cause in refusal(line)


@pytest.mark.parametrize(
    "line", ["train --run-dir run --steps 1M", "evaluate run", "train --from run", "report run"]
)
def test_a_damaged_checkpoint_is_refused(refusal, stored_run, line):
    latest = max((stored_run / "checkpoints").iterdir())
    latest.write_bytes(latest.read_bytes()[:-10])
    assert f"{latest} is damaged" in refusal(line)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("phases.A = {tasks='Pong', from='Bee'}", "phase A: unknown phase 'Bee'"),
        ("phases.A.tasks = 'Pnog'", "phase A: unknown task 'Pnog'; the nearest is Pong"),
        (
            "phases.A.tasks = 'Pong'\narms.x = {phase='A', retention='gem'}",
            "arm x: retention = 'gem'",
        ),
        ("phases.A.tasks = 'Pong'\narms.x.phase = 'B'", "arm x: unknown phase 'B'"),
        ("phases.A.tasks = 'Pong'\narms.x.retention = 'ewc'", "arm x: it names no phase"),
        ("phases.A = {tasks='Pong', from='A'}", "cycle: A from A"),
        ("settings.tasks='Pong'\nphases = {A.from='B', B.from='C', C.from='B'}", "cycle"),
        ("phases.A.steps = 5", "names no tasks"),
        ("phases.A = {tasks='Pong', stpes=5}", "the nearest is steps"),
        ("phases.A = {tasks='Pong', seed=5}", "seed cannot be set here"),
        ("phases = {A.tasks='Pong', B={from='A', tasks='Catch', trunk='paper'}}", "would not fit"),
        ("phases.A = 3", "phases.A"),
        ("phases.A.tasks = 'Pong'\npresets.laptop.phases.B.steps = 1", "unknown phase 'B'"),
        ("phases.A.tasks = 'Pong'\nclaims = [{text='', arms='A', above='A'}]", "metric is missing"),
        ("title = 'empty'", "must have a sequence or phases"),
        ("phase.A.tasks = 'Pong'", "the nearest is phases"),
        ("[phases", "line 1"),
    ],
)
def test_an_invalid_study_is_refused(refusal, tmp_path, text, cause):
    (tmp_path / "mine.toml").write_text(text + "\n")
    assert cause in refusal("study --config mine.toml")


def test_a_directory_of_other_files_is_not_overwritten(refusal, tmp_path):
    (tmp_path / "config.toml").write_text("mine")
    assert "no checkpoint" in refusal("train --run-dir .")


@pytest.mark.parametrize("name", ["results.csv", "report.html"])
def test_a_report_does_not_replace_a_foreign_file(refusal, stored_run, name):
    (stored_run / name).write_text("mine")
    assert "not a report of ugp's" in refusal("report run")


@pytest.mark.parametrize("line", ["watch run --out mine.mp4", "export run --out mine.onnx"])
def test_an_output_file_that_ugp_did_not_write_is_not_overwritten(refusal, stored_run, line):
    (stored_run.parent / line.split()[-1]).write_text("my own work")
    assert "was not written by ugp" in refusal(line)


def test_a_foreign_identity_file_is_not_overwritten(refusal, tmp_path):
    (tmp_path / "identity.json").write_text('{"name": "mine"}')
    assert "identity.json" in refusal("train --run-dir .")


def test_a_directory_in_use_is_refused(stored_run):
    with RunDirectory(stored_run).hold_lock():
        before = runs.take_snapshot(stored_run)
        command = Command("ugp", "train", "--run-dir", stored_run, "--steps", "1M", cwd=stored_run)
        assert command.wait() == 2 and "in use" in command.stderr
        assert runs.take_snapshot(stored_run) == before


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_missing_gpu_is_refused(refusal):
    assert "no GPU" in refusal("train --device cuda")


def test_help_imports_nothing_heavy(start):
    command = start("python", "-X", "importtime", "-m", "ugp", "train", "--help")
    assert command.wait() == 0 and "--learning-rate" in command.stdout
    imported = {line.split("|")[-1].strip() for line in command.stderr.splitlines()}
    assert "pydantic" in imported and not imported & {"torch", "ray", "numpy"}
