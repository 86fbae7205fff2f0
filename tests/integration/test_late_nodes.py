"""Jobs that are submitted to a bare head, as KubeRay does, and whose nodes join afterwards.

On a machine without a GPU, a learner reserves the declared one and then falls back to the CPU.
"""

import tomllib

import pytest

from benchmarks.cluster import LEARNER_LABEL, local_cluster
from tests import runs

WAITING = "Waiting for a node with CPUs"


@pytest.fixture
def cluster():
    with local_cluster() as cluster:
        cluster.start_head("--num-cpus=0", "--num-gpus=0")
        yield cluster


def test_a_run_waits_for_its_first_node_and_moves_to_a_late_gpu(cluster):
    run = cluster.checkout / "run"
    flags = "--tasks", "Catch", "--envs", 4, "--checkpoint-seconds", 1, "--run-dir", run
    job = cluster.run("ray", "job", "submit", "--", "launch/hybrid.py", *flags)
    job.wait_for(lambda: WAITING in job.stdout)
    cpu_node = cluster.add_node("--num-cpus=1", "--num-gpus=0")
    job.wait_for(lambda: runs.read_saved_step(run))
    assert cpu_node.find_workers("LearnerService")

    gpu_node = cluster.add_node("--num-gpus=1", "--num-cpus=2", LEARNER_LABEL)
    job.wait_for(lambda: "Resuming from step" in job.stdout)
    step = runs.read_saved_step(run)
    job.wait_for(lambda: runs.read_actor_count(run, after=step) == 3)
    assert gpu_node.find_workers("LearnerService") and not cpu_node.find_workers("LearnerService")
    assert job.stdout.count("Moving the learner: a GPU has joined") == 1
    assert "Restarting" not in job.stdout and not cluster.head.find_workers("Actor")
    assert tomllib.loads((run / "config.toml").read_text())["actors"] == 3


def test_the_worker_selector_keeps_a_soft_affinitys_fallback_off_the_head(cluster):
    script = """
import time, ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from ugp.runtime.capacity import create_worker_selector

@ray.remote(num_cpus=0)
class Probe:
    def get_node_id(self):
        return ray.get_runtime_context().get_node_id()

def find_node(selector):
    unknown_node = NodeAffinitySchedulingStrategy("a" * 56, soft=True)
    probe = Probe.options(scheduling_strategy=unknown_node, label_selector=selector).remote()
    return ray.get(probe.get_node_id.remote(), timeout=60)

ray.init()
(head,) = ray.nodes()
assert find_node(None) == head["NodeID"]
print("Requesting", flush=True)
assert find_node(create_worker_selector([head])) != head["NodeID"]
"""
    command = cluster.run("python", "-c", script)
    command.wait_for(lambda: "Requesting" in command.stdout)
    cluster.add_node("--num-cpus=1", "--num-gpus=0")
    assert command.wait() == 0, command.stderr


def test_a_study_spreads_over_late_nodes_and_reports_its_runs_warnings(cluster):
    phase = "phases.A = { tasks = 'Catch', steps = '100M', envs = 4, checkpoint_seconds = 1 }"
    (cluster.checkout / "one.toml").write_text(phase)
    study = cluster.run("ugp", "study", "--config", "one.toml", "--seeds", 2, "--run-dir", "study")

    def count_training_runs():
        return sum(runs.read_saved_step(run) > 0 for run in cluster.checkout.glob("study/runs/*/*"))

    study.wait_for(lambda: "left to do" in study.stderr)
    cpu_node = cluster.add_node("--num-cpus=1", "--num-gpus=0")
    study.wait_for(lambda: count_training_runs() == 1)
    gpu_node = cluster.add_node("--num-gpus=1", "--num-cpus=2")
    study.wait_for(lambda: count_training_runs() == 2)
    study.wait_for(lambda: len(gpu_node.find_workers("LearnerService")) == 2)
    assert not cpu_node.find_workers("LearnerService")

    gpu_node.find_workers("LearnerService")[0].kill()
    study.wait_for(lambda: "): Restarting: the learner died" in study.stderr)
    assert "Training on" not in study.stderr
