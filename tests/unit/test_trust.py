"""Opening a run executes no code that came inside it, unless the user trusts it."""

import shutil

import numpy as np
import pytest

import ugp
from ugp.cli.main import main


@pytest.fixture
def downloaded_run(project, monkeypatch):
    """A run that contains the module of its task. The working directory is inside it."""
    (run,) = project.glob("runs/lab_SideEnv-*")
    source = (project / "lab.py").read_text()
    (project / "lab.py").unlink()
    (run / "lab.py").write_text(f"open({str(project / 'executed')!r}, 'w').close()\n{source}")
    monkeypatch.chdir(run)
    return run


@pytest.mark.parametrize("is_on_sys_path", [False, True])
@pytest.mark.parametrize(
    "line",
    [
        "evaluate .",
        "evaluate checkpoints/step-000000002048.safetensors",
        "watch . --out ../a.mp4",
        "export . --tasks lab:sideenv --out ../a.onnx",
        "train --run-dir . --steps 1M",
        "train --config config.toml --run-dir ../copy",
        "train --from . --tasks CartPole-v1 --run-dir ../next",
    ],
)
def test_a_command_refuses_a_module_inside_the_run(
    downloaded_run, project, without_ray, monkeypatch, capsys, line, is_on_sys_path
):
    if is_on_sys_path:
        monkeypatch.syspath_prepend(downloaded_run)
    assert main(line.split()) == 2
    assert "--trust-code" in capsys.readouterr().err and not (project / "executed").exists()


def test_a_report_says_what_it_could_not_evaluate(downloaded_run, project, without_ray):
    assert main(["report", "."]) == 0 and not (project / "executed").exists()
    assert "--trust-code" in (downloaded_run / "report.html").read_text()
    assert "score_excluded_not_evaluated" in (downloaded_run / "results.csv").read_text()


def test_a_loaded_agent_imports_the_module_only_with_trust_code(downloaded_run, project):
    with pytest.raises(ugp.BadInputError, match="trust_code=True"):
        ugp.load(downloaded_run).act(np.float32([1]))
    assert not (project / "executed").exists()
    assert ugp.load(downloaded_run, trust_code=True).act(np.float32([1])) in (0, 1)
    assert (project / "executed").exists()


def test_a_module_that_the_user_names_is_trusted(downloaded_run, without_ray):
    assert main(["train", "--tasks", "lab:SideEnv", "--run-dir", "."]) == 0


def test_a_run_in_a_study_does_not_import_from_the_study(project, without_ray, monkeypatch, capsys):
    study = project / "runs" / "study-study"
    shutil.move(project / "lab.py", study)
    monkeypatch.chdir(study)
    assert main(["evaluate", str(next(study.glob("runs/First*/seed-0")))]) == 2
    assert "--trust-code" in capsys.readouterr().err
