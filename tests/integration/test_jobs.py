"""`ray job submit launch/hybrid.py` on a real head."""

import re
from pathlib import Path

import pytest

from benchmarks.cluster import local_cluster
from tests import runs


@pytest.fixture(scope="module")
def head():
    """A head started in a copy of the checkout. Yields its home and a `ray job` runner."""
    with local_cluster() as cluster:
        cluster.start_head("--num-cpus=2", "--num-gpus=0")
        yield cluster.home, lambda *arguments: cluster.run("ray", "job", *arguments)


def read_results_directory(job):
    return Path(job.wait_for(lambda: re.search(r"Results: (.*)\n", job.stdout))[1])


def stop_job(ray_job, job):
    assert ray_job("stop", re.search(r"raysubmit_\w+", job.stdout)[0]).wait() == 0
    job.wait()


def test_the_bare_job_trains_the_hybrid_agent_and_saves_when_stopped(head):
    home, ray_job = head
    job = ray_job("submit", "launch/hybrid.py")
    run = read_results_directory(job)
    assert run.parent == home.resolve() / "checkout" / "runs"
    job.wait_for(lambda: re.search(r"[1-9][\d,]* steps", job.stdout))
    assert runs.read_saved_step(run) == 0
    stop_job(ray_job, job)
    assert runs.read_saved_step(run) == runs.read_summary(run)["steps"] > 0
    assert {"SpaceInvaders/entropy", "DemonAttack/entropy"} <= set(runs.read_curves(run))


@pytest.mark.cluster
def test_what_and_how_and_training_share_a_cluster_whichever_comes_first(head):
    home, ray_job = head
    first = ray_job("submit", "--", "launch/whathow.py", "gaussians", "--iterations", "1M")
    first.wait_for(lambda: "whgan (seed 0) 0%, gan (seed 0) 0%" in first.stdout)
    flags = ("--tasks", "Catch", "--minutes", 3, "--actors", 1, "--run-dir", home / "training")
    training = ray_job("submit", "--", "launch/hybrid.py", *flags)
    training.wait_for(lambda: re.search(r"[1-9][\d,]* steps", training.stdout))
    stop_job(ray_job, first)
    flags = ("sine", "--preset", "smoke", "--methods", "sgd", "--tasks", 2)
    later = ray_job("submit", "--", "launch/whathow.py", *flags)
    assert later.wait() == 0 and training.process.poll() is None, later.stdout
    assert {row["method"] for row in runs.read_results(read_results_directory(later))} == {"sgd"}
    stop_job(ray_job, training)


@pytest.mark.slow
def test_a_job_that_needs_an_unobtainable_gpu_is_refused(head):
    job = head[1]("submit", "--", "launch/hybrid.py", "--device", "cuda", "--run-dir", "gpu")
    assert job.wait() and "cannot get a GPU" in job.stdout


@pytest.mark.slow
def test_results_stay_out_of_an_uploaded_working_directory(head):
    home, ray_job = head
    job = ray_job(
        *("submit", "--working-dir", ".", "--", "python", "launch/hybrid.py"),
        *("--tasks", "Catch", "--steps", "2k", "--actors", "1", "--run-dir", "runs/mine"),
    )
    assert job.wait() == 0, job.stdout
    assert read_results_directory(job) == home.resolve() / "ugp-results" / "runs" / "mine"
    assert runs.read_summary(read_results_directory(job))["steps"] >= 2000
    assert not list((home / "ray").rglob("episodes.csv"))


@pytest.mark.slow
def test_a_study_runs_as_a_job(head):
    home, ray_job = head
    (home / "one.toml").write_text("phases.A = { tasks = 'Catch', steps = '1k', envs = 4 }")
    job = ray_job("submit", "--", "launch/study.py", "--config", home / "one.toml", "--seeds", 2)
    assert job.wait() == 0, job.stdout
    assert read_results_directory(job) == home.resolve() / "checkout" / "runs" / "study-one"
    assert {row["seed"] for row in runs.read_results(read_results_directory(job))} == {"0", "1"}
