"""The Python API and the user's own code, through the examples of the docs."""

import re
import shlex
import shutil
import textwrap
from statistics import fmean

import pytest

from benchmarks.processes import CHECKOUT
from tests import runs
from tests.integration.test_loopback import AUDIT_HOOK, is_loopback
from ugp.storage.run_directory import load_agent_checkpoint


def read_examples(page, language):
    return re.findall(f"```{language}\n(.*?)```", (CHECKOUT / "docs" / page).read_text(), re.DOTALL)


def write_files(directory, page):
    """Write each example whose first line is a file name."""
    for text in (*read_examples(page, "python"), *read_examples(page, "toml")):
        if name := re.match(r"# (\w+\.\w+)\n", text):
            (directory / name[1]).write_text(text)


def test_the_handler_the_trunk_and_the_method_of_the_docs(start, tmp_path):
    write_files(tmp_path, "extending.md")
    for line in read_examples("extending.md", "sh")[0].replace("\\\n", "").splitlines():
        command = start(*shlex.split(line))
        assert command.wait() == 0, command.stderr
    first, second = tmp_path / "runs" / "corridor", tmp_path / "runs" / "anchored"
    assert runs.read_summary(first)["scores"]["corridor:Corridor"]["mean"] > 0.9, (
        "random scores 0.5"
    )
    before, after = load_agent_checkpoint(first), load_agent_checkpoint(second)
    assert after.agent["trunk.0.1.weight"].shape == (256, 128)
    assert (after.retention["0.1.weight"] == before.agent["trunk.0.1.weight"]).all()
    assert 0 < abs(after.agent["trunk.0.1.weight"] - after.retention["0.1.weight"]).mean() < 2e-4
    assert fmean(runs.read_evaluations(second)["corridor:Corridor", after.counters.steps]) > 0.9
    again = start("ugp", "train", "--config", second / "config.toml", "--run-dir", second)
    assert again.wait() == 0 and "Finished" in again.stderr, again.stderr


def test_the_api_example_runs_call_after_call_with_ray_imported_first(start, tmp_path):
    checks = """
assert scores["CartPole-v1"].mean > 100 and scores["CartPole-v1"].episodes == 20
assert agent.task == "CartPole-v1" and not ray.is_initialized()
assert dict(os.environ).keys() & {"RAY_AUTH_TOKEN", "RAY_ADDRESS"} == set()
"""
    script = "import os, ray\n" + read_examples("python.md", "python")[0] + checks
    (tmp_path / "script.py").write_text(script)
    (tmp_path / "sitecustomize.py").write_text(AUDIT_HOOK)
    watched = {"PYTHONPATH": str(tmp_path), "CONTACTS": str(tmp_path / "contacts")}
    command = start("python", "script.py", env=watched)
    assert command.wait() == 0, command.stderr
    assert all(map(is_loopback, (tmp_path / "contacts").read_text().split()))
    assert not command.list_processes()


def test_loading_and_acting_import_no_ray(start, stored_run):
    script = f"""
import sys, numpy, ugp
assert ugp.load({str(stored_run)!r}).act(numpy.zeros((84, 84), "uint8"), "Catch") in range(3)
assert "ray" not in sys.modules
"""
    command = start("python", "-c", script)
    assert command.wait() == 0, command.stderr


def test_code_that_no_worker_can_import_reaches_the_users_own_ray(start, tmp_path):
    """A notebook's class, and modules whose files are gone, as they are on another node."""
    write_files(tmp_path, "tasks.md")
    write_files(tmp_path, "extending.md")
    (tmp_path / "lab").mkdir()
    (tmp_path / "lab" / "rules.py").write_text("LENGTH = 7")
    (tmp_path / "study.toml").write_text(
        "seeds = 1\nphases.A = {tasks='Short-v0', steps=500, evaluations=1, final_episodes=2}"
    )
    script = """
        import os, shutil, gymnasium, ugp
        from ugp.runtime.embedded import start_embedded_cluster

        class Short(gymnasium.envs.classic_control.CartPoleEnv):
            def step(self, action):
                return super().step(action)[0], 2.0 * rules.LENGTH, True, False, {}

            def close(self):
                print(os.getpid(), file=open(CLOSED, "a"), flush=True)

        CLOSED = os.path.abspath("closed")

        with start_embedded_cluster() as address:
            import ray
            ray.init(address)
            from gated import Gated
            from lab import rules
            import poles
            gymnasium.register("Short-v0", "__main__:Short")
            tasks = ["Short-v0", "poles:LongPole-v0"]
            run = ugp.train(tasks, trunk=Gated, steps=500, predictor="central", actors=1)
            assert len(set(open(CLOSED))) == 2, "by the driver, and by the actor"
            shutil.rmtree("lab"), os.remove("poles.py"), os.remove("gated.py")
            scores = ugp.evaluate(run, episodes=2, infer_task=True)
            assert scores["Short-v0"].mean == 14 and scores["poles:LongPole-v0"].mean > 5
            study = ugp.run_study("study.toml")
            assert [m.value for m in study.measurements if m.metric == "score"] == [14]
            assert ray.get(ray.remote(lambda: 5).remote()) == 5
            ray.shutdown()
    """
    imports = "import gymnasium.envs.classic_control\n"
    command = start("python", "-c", imports + textwrap.dedent(script))
    assert command.wait() == 0, command.stderr


@pytest.mark.parametrize("path", ["envs.py", "envs/maze.py"])
def test_the_users_own_envs_module_works_beside_ugp(start, tmp_path, stored_run, path):
    (tmp_path / path).parent.mkdir(exist_ok=True)
    shutil.copy(runs.STORED / "project-3" / "lab.py", tmp_path / path)
    module = path.removesuffix(".py").replace("/", ".")
    script = f"""
import numpy, ugp, {module}
from ugp_envs.registry import inspect_task
assert ugp.load({str(stored_run)!r}).act(numpy.zeros((84, 84), "uint8"), "Catch") in range(3)
assert inspect_task("{module}:SideEnv").spec[:2] == ({module}.SideEnv.action_space.n, 1)
"""
    command = start("python", "-c", script)
    assert command.wait() == 0, command.stderr


@pytest.mark.parametrize(
    ("source", "flags", "cause"),
    [
        ("import nothing_like_it", "--tasks mine:X", "ModuleNotFoundError"),
        ("def (", "--tasks mine:X", "SyntaxError"),
        ("import ugp\nclass X(ugp.Handler): pass", "--tasks mine:X", "mine:X: TypeError"),
        (
            "import gymnasium\nclass X(gymnasium.Env):\n def __init__(self): 1 / 0",
            "--tasks mine:X",
            "mine.py, line 3",
        ),
        ("from torch.nn import Identity as X", "--trunk mine:X", "[batch, features], got [2, 4,"),
        ("", "--trunk mine.py:X", "mine.py defines no X"),
    ],
)
def test_an_error_in_the_users_code_is_reported_before_ray_starts(
    refusal, tmp_path, source, flags, cause
):
    (tmp_path / "mine.py").write_text(source)
    assert cause in refusal(f"train {flags}")
