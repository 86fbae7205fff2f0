"""`ugp train` on real Ray."""

import tomllib
from statistics import fmean

import pytest

from benchmarks.cluster import local_cluster
from benchmarks.processes import Command
from tests import runs

CATCH = ("ugp", "train", "--tasks", "Catch", "CatchMirrored", "--run-dir", "run")


@pytest.fixture(scope="module")
def trained_run(tmp_path_factory):
    """Both Catch tasks, with default settings on the CPU."""
    directory = tmp_path_factory.mktemp("trained")
    command = Command(*CATCH, "--steps", "16k", "--actors", 2, "--device", "cpu", cwd=directory)
    assert command.wait() == 0, command.stderr
    return directory / "run"


def assert_learned_catch(run):
    for task in ("Catch", "CatchMirrored"):
        scores = [float(row["score"]) for row in runs.read_episodes(run) if row["task"] == task]
        assert fmean(scores[-200:]) > 0.6, "a baseline policy catches one ball in six"


def test_the_local_predictor_learns(trained_run):
    assert tomllib.loads((trained_run / "config.toml").read_text())["predictor"] == "local"
    assert_learned_catch(trained_run)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.slow
def test_the_central_predictor_learns(start, tmp_path, device):
    command = start(
        *CATCH, "--steps", "16k", "--actors", 2, "--predictor", "central", "--device", device
    )
    command.wait_for(
        lambda: command.find_workers("PredictorService") and runs.read_episodes(tmp_path / "run")
    )
    assert command.wait() == 0, command.stderr
    assert_learned_catch(tmp_path / "run")
    assert (
        "CatchMirrored" in command.stdout and str(tmp_path / "run") in command.stderr.split("\n")[0]
    )


@pytest.mark.slow
def test_the_actors_of_a_central_predictor_do_not_import_torch():
    """On the user's cluster. A private one shares one copy of torch between its workers."""
    with local_cluster() as cluster:
        head = cluster.start_head("--num-cpus=2", "--num-gpus=0")
        command = cluster.run(*CATCH, "--actors", 2, "--predictor", "central")
        command.wait_for(lambda: runs.read_episodes(cluster.checkout / "run"))
        actors = head.find_workers("Actor")
        assert actors and head.find_workers("PredictorService")
        assert not any("libtorch" in area.path for actor in actors for area in actor.memory_maps())


def test_a_run_writes_the_documented_files(trained_run):
    summary, rows = runs.read_summary(trained_run), runs.read_episodes(trained_run)
    assert list(rows[0]) == ["task", "step", "seconds", "score", "length"]
    assert 16_000 <= summary["steps"] < 16_500 and summary["steps"] == runs.read_saved_step(
        trained_run
    )
    assert summary["steps_per_second"] == pytest.approx(summary["steps"] / summary["seconds"])
    assert {"ugp", "ray", "torch", "ale-py"} <= set(summary["versions"])
    assert "auto" not in (trained_run / "config.toml").read_text()
    runs.assert_no_step_twice(trained_run)


def test_the_task_mix_is_even_and_the_lag_and_queue_are_bounded(trained_run):
    config = tomllib.loads((trained_run / "config.toml").read_text())
    tasks, curves = (
        [row["task"] for row in runs.read_episodes(trained_run)],
        runs.read_curves(trained_run),
    )
    assert tasks.count("Catch") == pytest.approx(len(tasks) / 2, rel=0.02)
    assert 0 < max(lag for _, lag in curves["system/policy_lag"]) <= config["max_lag"]
    assert max(depth for _, depth in curves["system/queue_depth"]) <= config["queue_size"]
    assert max(count for _, count in curves["system/live_actors"]) == 2


@pytest.mark.slow
def test_the_paper_preset_trains_on_both_games_for_a_number_of_episodes(start, tmp_path):
    command = start(
        "ugp", "train", "--preset", "paper", "--episodes", 4, "--envs", 4, "--actors", 2
    )
    assert command.wait() == 0, command.stderr
    (run,) = (tmp_path / "runs").iterdir()
    rows = runs.read_episodes(run)
    assert len(rows) == 4 and all(int(row["length"]) > 200 for row in rows)
    assert max(float(row["score"]) for row in rows) > 40, "scores are unclipped"
    per_task = [
        "score",
        "human_normalised_score",
        "episode_length",
        "value_loss",
        "policy_loss",
        "entropy",
    ]
    expected = {f"{row['task']}/{name}" for row in rows for name in per_task}
    assert expected | {"settings", "system/steps_per_second"} <= set(runs.read_curves(run))


@pytest.mark.slow
def test_a_non_finite_loss_stops_the_run_and_keeps_the_last_good_checkpoint(start, tmp_path):
    from ugp.storage.run_directory import load_agent_checkpoint

    command = start(*CATCH, "--learning-rate", "1e30", "--actors", 1, "--checkpoint-seconds", 0.1)
    assert command.wait() == 1
    assert "finite" in command.stderr and "Traceback" not in command.stderr
    weights = load_agent_checkpoint(tmp_path / "run").agent
    assert max(abs(array).max() for array in weights.values()) <= 255
