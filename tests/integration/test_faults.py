"""Faults on one machine, on real Ray: processes that die or hang, failing envs, a full disk."""

import os
import re
import resource
import signal
import sys
import time
import tomllib

import psutil
import pytest

from benchmarks.cluster import find_free_port
from tests import runs
from ugp.cli.main import main
from ugp.errors import FailedError
from ugp.runtime import embedded
from ugp.storage.run_directory import load_agent_checkpoint

FLAGS = ("--run-dir", "run", "--device", "cpu", "--checkpoint-seconds", 0.5)
TRAIN = ("ugp", "train", *FLAGS)
CATCH = ("--tasks", "Catch", "CatchMirrored", "--envs", 4)
FAULTY_ENVS = """
import os, pathlib, time
import gymnasium, numpy as np
from ugp_envs.errors import InvalidEnvOutputError

class HealthyEnv(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 1, (1,), np.float32)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        if pathlib.Path(__file__).with_name("fail").exists():
            self.fail()
        return np.zeros(1, np.float32), float(action), True, False, {}

class RaisingEnv(HealthyEnv):
    def fail(self):
        raise RuntimeError("the simulator is offline")

class InvalidOutputEnv(HealthyEnv):
    def fail(self):
        raise InvalidEnvOutputError("the reward is nan")

class SlowEnv(HealthyEnv):
    def __init__(self):
        time.sleep(3)
"""
# Each listed call of a service's method hangs or raises. Files count the calls across restarts.
FAULTY_SERVICES = """
import pathlib, time
from ugp.cli.main import run
from ugp.runtime import supervisor, timeouts

directory = pathlib.Path.cwd()

def count_call(name):
    with open(directory / name, "a") as file:
        file.write("x")
        return file.tell()

class LearnerService(supervisor.LearnerService):
    def prepare(self, *arguments):
        time.sleep(1000 * (count_call("prepare") == 1))
        return super().prepare(*arguments)

    def consolidate(self, *arguments):
        time.sleep(1000 * (count_call("consolidate") == 1))
        return super().consolidate(*arguments)

class PredictorService(supervisor.PredictorService):
    async def load(self, weights):
        if count_call("load") in (1, 3, 4, 6, 7, 8):
            raise MemoryError("no room for the weights")
        await super().load(weights)

supervisor.LearnerService, supervisor.PredictorService = LearnerService, PredictorService
timeouts._MIN_STARTUP_SECONDS = 10
run()
"""


def test_actors_are_replaced_and_scaled_and_services_restarted(start, tmp_path, capsys):
    run = tmp_path / "run"
    command = start(*TRAIN, *CATCH, "--actors", 2, "--predictor", "central", "--hang-seconds", 8)

    def wait_for_actors(count, after=""):
        command.wait_for(lambda: after in command.stderr)
        step = command.wait_for(lambda: runs.read_saved_step(run))
        command.wait_for(lambda: runs.read_actor_count(run, after=step) == count)
        return command.wait_for(
            lambda: len(actors := command.find_workers("Actor")) == count and actors
        )

    killed, suspended = wait_for_actors(2)
    killed.kill()
    suspended.suspend()
    command.wait_for(lambda: not suspended.is_running())
    wait_for_actors(2, after=" hung (no rollout in")
    assert " died; replacing it" in command.stderr

    assert main(["scale", str(run), "3"]) == 0 and "3 actors" in capsys.readouterr().out
    wait_for_actors(3)
    assert main(["scale", str(run), "1"]) == 0
    wait_for_actors(1)

    for kind, name in (("LearnerService", "the learner"), ("PredictorService", "a predictor")):
        saved_step = runs.read_saved_step(run)
        command.find_workers(kind)[0].kill()
        wait_for_actors(1, after=f"Restarting: {name} died")
        resumed_step = re.findall(r"Resuming from step ([\d,]+)", command.stderr)[-1]
        assert int(resumed_step.replace(",", "")) >= saved_step
    command.process.terminate()
    assert command.wait() == 143 and not command.list_processes()
    runs.assert_no_step_twice(run)


@pytest.mark.slow
def test_a_hung_startup_or_consolidation_and_failed_loads_are_retried(start, stored_run, tmp_path):
    source = stored_run.rename(tmp_path / "source")
    command = start(
        *("python", "-c", FAULTY_SERVICES, "train", *FLAGS, "--from", source, "--tasks", "Catch"),
        *("--retention", "ewc", "--fisher-states", 8, "--recall-steps", 64, "--evaluated", "none"),
        *("--steps", "6k", "--actors", 1, "--predictor", "central", "--hang-seconds", 3),
    )
    assert command.wait() == 0, command.stderr
    assert "Restarting: the learner timed out" in command.stderr
    assert "Restarting: consolidation timed out" in command.stderr
    assert command.stderr.count("Restarting: a predictor failed to load weights") == 1
    assert runs.read_summary(tmp_path / "run")["steps"] >= 6000


@pytest.mark.parametrize(
    ("env_name", "expected"),
    [
        ("RaisingEnv", r"(?s)\d new actors failed in a row.*in fail\n.*the simulator is offline.*"),
        ("InvalidOutputEnv", r"[^\n]*the reward is nan\n"),
    ],
    ids=["exception", "invalid-output"],
)
def test_a_persistent_env_failure_saves_and_ends_the_run(start, tmp_path, env_name, expected):
    (tmp_path / "faulty.py").write_text(FAULTY_ENVS)
    flags = "--actors", 1, "--predictor", "central", "--checkpoint-seconds", 1000
    command = start(*TRAIN, "--tasks", f"faulty:{env_name}", "--steps", "100M", *flags)
    command.wait_for(lambda: runs.read_episodes(tmp_path / "run"))
    (tmp_path / "fail").touch()
    assert command.wait() == 1
    assert re.fullmatch(expected, command.stderr.split("\nugp: ")[-1]), command.stderr
    assert runs.read_saved_step(tmp_path / "run") > 0


@pytest.mark.slow
def test_envs_that_take_longer_to_construct_than_the_base_timeout_start(start, tmp_path):
    """Twelve constructors take 36 s, and the start-up timeout of fast envs would be 30 s."""
    (tmp_path / "faulty.py").write_text(FAULTY_ENVS)
    flags = "--actors", 1, "--envs", 12, "--hang-seconds", 4, "--rollout-length", 5
    command = start(*TRAIN, "--tasks", "faulty:SlowEnv", "--steps", 500, *flags)
    assert command.wait() == 0 and "hung" not in command.stderr, command.stderr


def test_a_suspended_driver_is_not_charged_and_trips_no_timeout(start, tmp_path):
    """The suspension outlasts the budget of 15 s, and the learner's timeout of 12 s."""
    flags = "--minutes", 0.25, "--actors", 1, "--predictor", "central", "--hang-seconds", 4
    command = start(*TRAIN, *CATCH, *flags)
    command.wait_for(lambda: runs.read_saved_step(tmp_path / "run"))
    os.killpg(command.process.pid, signal.SIGSTOP)
    time.sleep(20)
    seconds_before = runs.read_summary(tmp_path / "run")["seconds"]
    os.killpg(command.process.pid, signal.SIGCONT)
    assert command.wait() == 0, command.stderr
    assert not re.search("Restarting|hung", command.stderr)
    times = [float(row["seconds"]) for row in runs.read_episodes(tmp_path / "run")]
    assert seconds_before < 10 and any(10 < seconds < 15 for seconds in times)
    assert 15 <= runs.read_summary(tmp_path / "run")["seconds"] < 20


def test_a_full_disk_keeps_the_last_checkpoint(start, tmp_path):
    run, command = tmp_path / "run", start(*TRAIN, *CATCH, "--actors", 1, "--keep-checkpoints", 1)
    command.wait_for(lambda: runs.read_saved_step(run))
    resource.prlimit(command.process.pid, resource.RLIMIT_FSIZE, (200_000, 200_000))
    assert command.wait() == 1 and "Traceback" not in command.stderr
    assert load_agent_checkpoint(run).counters.steps > 0
    assert len(list((run / "checkpoints").iterdir())) == 1


def test_a_run_is_sized_for_its_cpu_affinity(start, tmp_path):
    if len(cores := os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two cores")
    command = start("taskset", "-c", min(cores), *TRAIN, *CATCH, "--steps", 200)
    assert command.wait() == 0, command.stderr
    config = tomllib.loads((tmp_path / "run" / "config.toml").read_text())
    assert (config["actors"], config["threads"]) == (1, 1)


@pytest.mark.parametrize("scheme", ["", "http://", "ray://"])
def test_an_unusable_ray_address_is_refused_in_one_line(start, scheme):
    address = f"{scheme}127.0.0.1:{find_free_port()}"
    command = start(*TRAIN, *CATCH, env={"RAY_ADDRESS": address})
    assert command.wait(60) == 2  # Ray itself would retry for 7 minutes
    (line,) = command.stderr.splitlines()
    assert "RAY_ADDRESS" in line and address in line


@pytest.mark.parametrize("failure", ["time.sleep(1000)", "sys.exit(1)"], ids=["hang", "exit"])
def test_the_start_of_a_private_cluster_is_retried(monkeypatch, tmp_path, failure):
    launcher = f"""
import sys, time
with open({str(tmp_path / "attempts")!r}, "a") as file:
    file.write("x")
    attempt = file.tell()
if attempt != 2:
    {failure}
print("address", flush=True)
sys.stdin.read()
"""
    monkeypatch.setattr(embedded, "_LAUNCHER_COMMAND", [sys.executable, "-c", launcher])
    monkeypatch.setattr(embedded, "_START_TIMEOUT_SECONDS", 2)
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    children = psutil.Process().children()
    with embedded.start_embedded_cluster() as address:
        assert address == "address"
    with pytest.raises(FailedError, match="Ray failed"), embedded.start_embedded_cluster():
        pass
    assert [path.read_text() for path in tmp_path.iterdir()] == ["x" * 5]
    assert psutil.Process().children() == children


@pytest.mark.parametrize(
    ("count", "cause"), [("4", "is not training"), ("0", "actors"), ("many", "actors")]
)
def test_scaling_needs_a_training_run_and_a_valid_count(refusal, stored_run, count, cause):
    assert cause in refusal(f"scale {stored_run} {count}")
    assert "is not a run directory" in refusal("scale nowhere 4")
