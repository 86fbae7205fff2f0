"""An installed ugp runs outside the checkout, on the dependencies of this environment."""

import shutil
import subprocess
import sys

import pytest

from benchmarks.processes import CHECKOUT
from tests import runs


def install(tmp_path, source):
    """Returns the variables under which the installed copy is the one that is imported."""

    def call(*arguments):
        subprocess.run(arguments, cwd=tmp_path / "source", check=True, capture_output=True)

    pip, offline = (
        (sys.executable, "-m", "pip"),
        ("--no-deps", "--no-index", "--no-build-isolation"),
    )
    for part in ("ugp", "envs"):
        shutil.copytree(CHECKOUT / part, tmp_path / "source" / part)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(CHECKOUT / name, tmp_path / "source")
    if source == "wheel":
        call(*pip, "wheel", *offline, ".")
        (package,) = (tmp_path / "source").glob("*.whl")
    else:
        call("git", "init")
        call("git", "add", ".")
        call("git", "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-mtest")
        package = f"git+file://{tmp_path / 'source'}"
    call(*pip, "install", *offline, "--target", tmp_path / "site", package)
    shutil.rmtree(tmp_path / "source")
    return {"PYTHONPATH": str(tmp_path / "site")}


def test_the_wheel_holds_both_packages_and_their_data(start, tmp_path):
    env = install(tmp_path, "wheel")
    command = start(
        "python", "-c", "import ugp, ugp_envs; print(ugp_envs.__file__, ugp.__file__)", env=env
    )
    assert command.wait() == 0 and command.stdout.count(env["PYTHONPATH"]) == 2
    assert {path.name for path in (tmp_path / "site").glob("*/") if "." not in path.name} == {
        "bin",
        "ugp",
        "ugp_envs",
    }
    for data in (
        "study/built_in/paper.toml",
        "reporting/report.html",
        "whathow/experiments/presets.toml",
    ):
        assert (tmp_path / "site" / "ugp" / data).exists()


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_ugp_trains(start, tmp_path, source):
    env = install(tmp_path, source)
    flags = ("--tasks", "Pong", "--steps", 200, "--actors", 1, "--envs", 2, "--run-dir", "run")
    command = start(tmp_path / "site" / "bin" / "ugp", "train", *flags, env=env)
    assert command.wait() == 0, command.stderr
    assert runs.read_summary(tmp_path / "run")["steps"] >= 200
