"""The shared predictor on real Ray, with actors on the learner's node and on another."""

import tomllib
from statistics import fmean

import pytest

from benchmarks.cluster import LEARNER_LABEL, local_cluster
from tests import runs


def has_imported_torch(process):
    return any("libtorch" in area.path for area in process.memory_maps())


def assert_learned_catch(run):
    scores = [float(row["score"]) for row in runs.read_episodes(run)]
    assert fmean(scores[-200:]) > 0.6, "a baseline policy catches one ball in six"


def test_local_actors_only_emulate_and_remote_ones_get_weights():
    with local_cluster() as cluster:
        head = cluster.start_head("--num-cpus=2", "--num-gpus=0", LEARNER_LABEL)
        remote = cluster.add_node("--num-cpus=1", "--num-gpus=0")
        run = cluster.checkout / "run"
        flags = "--tasks=Catch", "--steps=16k", "--predictor=shared", "--actors=2", "--envs=16"
        command = cluster.run("ugp", "train", *flags, "--threads=1", "--run-dir", run)
        command.wait_for(lambda: runs.read_actor_count(run) == 2)
        (local_actor,), (remote_actor,) = head.find_workers("Actor"), remote.find_workers("Actor")
        assert not has_imported_torch(local_actor) and has_imported_torch(remote_actor)
        local_actor.kill()
        command.wait_for(lambda: set(head.find_workers("Actor")) - {local_actor})
        assert command.wait() == 0, command.stderr
        assert "Restarting" not in command.stderr
        assert_learned_catch(run)
        # A stall may drop a rollout. Without new weights, nearly all remote ones would be dropped.
        assert max(count for _, count in runs.read_curves(run)["system/dropped_steps"]) < 2000


@pytest.mark.gpu
def test_a_gpu_run_uses_the_shared_predictor_by_default(start, tmp_path):
    command = start("ugp", "train", "--tasks=Catch", "--steps=30k", "--actors=2", "--run-dir=run")
    assert command.wait() == 0, command.stderr
    assert tomllib.loads((tmp_path / "run/config.toml").read_text())["predictor"] == "shared"
    assert_learned_catch(tmp_path / "run")
