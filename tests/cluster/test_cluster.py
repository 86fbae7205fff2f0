"""Runs on a real multi-node Ray cluster whose nodes join and leave."""

import random
import re
import time

import pytest

from benchmarks.cluster import LEARNER_LABEL, local_cluster
from benchmarks.processes import wait_until
from tests import runs
from ugp.storage.run_directory import load_agent_checkpoint

pytestmark = pytest.mark.cluster

CATCH = ("--tasks", "Catch", "CatchMirrored", "--envs", 4, "--threads", 1, "--device", "cpu")
CATCH += ("--checkpoint-seconds", 1, "--run-dir", "run")
FAST_HEALTH_CHECKS = {"RAY_health_check_period_ms": "500", "RAY_health_check_initial_delay_ms": "0"}


@pytest.fixture
def cluster():
    with local_cluster(FAST_HEALTH_CHECKS) as cluster:
        yield cluster


def wait_for_training(command, run, actors):
    step = command.wait_for(lambda: runs.read_saved_step(run))
    command.wait_for(lambda: runs.read_actor_count(run, after=step) == actors)


def test_a_run_uses_new_nodes_and_survives_the_loss_of_any_worker_node(cluster):
    run, head = cluster.checkout / "run", cluster.start_head("--num-cpus=0")
    learner_node = cluster.add_node("--num-cpus=1", LEARNER_LABEL)
    command = cluster.run("ugp", "train", *CATCH)
    wait_for_training(command, run, 1)

    spot_node = cluster.add_node("--num-cpus=2")
    wait_for_training(command, run, 3)
    assert len(spot_node.find_workers("Actor")) == 2 and learner_node.find_workers("LearnerService")
    spot_node.kill(grace=0)
    wait_for_training(command, run, 1)
    assert "Restarting" not in command.stderr

    other_node = cluster.add_node("--num-cpus=1")
    learner_node.kill(grace=0)
    command.wait_for(lambda: other_node.find_workers("LearnerService"))
    wait_for_training(command, run, 1)
    assert not head.find_workers("Actor")
    command.process.terminate()
    assert command.wait() == 143
    runs.assert_no_step_twice(run)
    tasks = [row["task"] for row in runs.read_episodes(run)]
    assert tasks.count("Catch") == pytest.approx(len(tasks) / 2, rel=0.02)


def test_the_autoscaler_adds_nodes_up_to_its_limit_and_removes_them_after_a_kill(cluster):
    run = cluster.checkout / "run"
    head = cluster.start_autoscaled_head(cores=1, node_cores=1, max_nodes=2)
    command = cluster.run("ugp", "train", *CATCH, "--actors", 1, "--predictor", "central")
    command.wait_for(lambda: "now has 2 cores" in command.stderr)
    wait_for_training(command, run, 1)
    assert (scale := cluster.run("ugp", "scale", "run", 4)).wait() == 0
    assert "Requested 4 from the autoscaler" in scale.stdout
    command.wait_for(lambda: "now has 3 cores" in command.stderr)
    command.wait_for(lambda: "cannot give 4 actors a core each" in command.stderr)
    wait_for_training(command, run, 3)
    assert len(head.find_programs("raylet")) == 3
    command.kill()
    wait_until(lambda: len(head.find_programs("raylet")) == 1)

    refused = cluster.run("ugp", "train", *CATCH, "--device", "cuda")
    assert refused.wait() == 2 and "cannot get a GPU" in refused.stderr


def test_a_job_that_is_submitted_again_after_the_head_is_lost_resumes(cluster):
    run, submit = cluster.checkout / "run", ("ray", "job", "submit", "--", "launch/hybrid.py")
    cluster.start_head("--num-cpus=2")
    cluster.run(*submit, *CATCH).wait_for(lambda: runs.read_saved_step(run))
    cluster.head.kill(grace=0)
    saved_step = runs.read_saved_step(run)
    cluster.start_head("--num-cpus=2")
    resubmitted = cluster.run(*submit, *CATCH, "--steps", saved_step + 1000)
    assert resubmitted.wait() == 0 and f"Resuming from step {saved_step:,}" in resubmitted.stdout
    runs.assert_no_step_twice(run)


def test_a_study_and_an_experiment_survive_the_loss_of_their_node(cluster):
    cluster.start_head("--num-cpus=0")
    first_node = cluster.add_node("--num-cpus=1")
    phase = "phases.A = { tasks = 'Catch', steps = '8k', envs = 4, checkpoint_seconds = 1 }"
    (cluster.checkout / "one.toml").write_text(phase)
    study = cluster.run("ugp", "study", "--config", "one.toml", "--seeds", 1, "--run-dir", "study")
    study.wait_for(lambda: any(map(runs.read_saved_step, cluster.checkout.glob("study/runs/*/*"))))
    flags = ("--methods", "sgd", "--seeds", 1, "--tasks", 2, "--iterations", "5k")
    experiment = cluster.run("ugp", "whathow", "sine", *flags, "--run-dir", "sine")
    for worker in first_node.find_workers("LearnerService"):
        worker.suspend()  # or the study might end first
    experiment.wait_for(lambda: first_node.find_workers("_run_job"))
    first_node.kill(grace=0)
    cluster.add_node("--num-cpus=1")
    assert study.wait() == 0 and experiment.wait() == 0, study.stderr + experiment.stderr
    assert "A chunk of sgd" in experiment.stderr
    assert runs.read_results(cluster.checkout / "study") and runs.read_results(
        cluster.checkout / "sine"
    )


def test_twenty_kills_of_the_driver_each_resume(cluster):
    run, rng, partial_count = cluster.checkout / "run", random.Random(0), 0
    cluster.start_head("--num-cpus=2")
    train = ("ugp", "train", *CATCH, "--actors", 1, "--predictor", "central")
    for attempt in range(21):
        saved_step = runs.read_saved_step(run)
        command = cluster.run(*train, "--checkpoint-seconds", 0.1)
        command.wait_for(lambda: runs.read_saved_step(run) > saved_step)  # noqa: B023
        assert not saved_step or f"Resuming from step {saved_step:,}." in command.stderr
        if attempt == 20:
            break
        if attempt % 2:
            time.sleep(rng.random())
        while not (attempt % 2 or any(run.glob("checkpoints/.*.partial"))):
            assert command.process.poll() is None
        command.process.kill()
        command.process.wait()
        partial_count += any(run.glob("checkpoints/.*.partial"))
        assert load_agent_checkpoint(run).counters.steps > saved_step
    command.process.terminate()
    assert (
        command.wait() == 143 and partial_count >= 3 and not re.search("Traceback", command.stderr)
    )
    runs.assert_no_step_twice(run)
