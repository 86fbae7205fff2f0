"""`ugp evaluate`, evaluation during training, and `ugp watch`."""

import json
import os
import shutil
from dataclasses import replace
from statistics import fmean

import av
import numpy as np
import pytest

import ugp
from tests import runs
from tests.learners import make_pair, run_agent, train
from tests.sample_envs import get_task_name
from ugp.cli.main import main
from ugp.config.schema import EpisodeOptions
from ugp.reporting.video import record_video
from ugp.storage.run_directory import load_agent_checkpoint

SMALL = {"actors": 1, "envs": 4, "device": "cpu", "recall_steps": 100}


def save_agent(directory, *names, steps=64):
    """Train briefly in this process, and return the checkpoint's path."""
    tasks = list(map(get_task_name, names))
    checkpoint = train(*make_pair(tasks=tasks, steps=steps, envs=len(tasks))).checkpoint
    checkpoint.save(path := directory / "agent.safetensors")
    return path


def read_video(path):
    with av.open(path) as video:
        return [frame.to_ndarray(format="gray") for frame in video.decode(video=0)]


def test_the_scores_are_the_same_on_one_core_as_on_all(start, stored_run):
    outputs, one_core = [], ("taskset", "-c", min(os.sched_getaffinity(0)))
    for prefix in ((), one_core):
        command = start(*prefix, "ugp", "evaluate", stored_run, "--episodes", 61, "--json")
        assert command.wait() == 0, command.stderr
        assert not command.list_processes()
        outputs.append(json.loads(command.stdout))
    assert outputs[0] == outputs[1] and list(outputs[0]) == ["Catch", "CatchMirrored"]
    for task, score in outputs[0].items():
        episodes = run_agent(load_agent_checkpoint(stored_run), task, 61, seed=0)
        assert (
            score["episodes"] == 61 and score["mean"] == fmean(one.score for one in episodes) > 0.6
        )
        assert score["ci95"][0] <= score["mean"] <= score["ci95"][1]


def test_json_stays_valid_for_envs_that_print_raise_or_allow_one_instance(start, tmp_path):
    path = save_agent(tmp_path, "BannerEnv", "FlakyEnv", "SingletonEnv")
    command = start("ugp", "evaluate", path, "--json", "--episodes", 48)
    assert command.wait() == 0, command.stderr
    banner, flaky, singleton = json.loads(command.stdout).values()
    assert banner["episodes"] == singleton["episodes"] == flaky["episodes"] + flaky["failed"] == 48
    assert f"{flaky['failed']} of 48 episodes failed: RuntimeError" in command.stderr


def test_no_worker_imports_a_file_inside_the_run(start, stored_run):
    for module in ("cv2", "numpy", "torch", "ugp"):
        (stored_run / f"{module}.py").write_text(f"open('{stored_run}/executed', 'w')")
    command = start("ugp", "evaluate", ".", "--episodes", 2, cwd=stored_run)
    assert command.wait() == 0, command.stderr
    assert not (stored_run / "executed").exists()


def test_a_hung_evaluation_is_retried(start, tmp_path, monkeypatch):
    monkeypatch.setenv("HANG_TRIGGER", str(trigger := tmp_path / "hang"))
    checkpoint = train(*make_pair(tasks=get_task_name("HangingEnv"), steps=64, hang_seconds=1))
    checkpoint.checkpoint.save(tmp_path / "agent")
    trigger.touch()
    command = start("ugp", "evaluate", tmp_path / "agent", "--json", "--episodes", 3)
    assert command.wait() == 0, command.stderr
    assert not trigger.exists() and '"episodes": 3' in command.stdout


@pytest.mark.usefixtures("ray_session")
class TestOnOneCluster:
    def test_a_nan_is_an_error_that_names_the_task_and_the_field(self, tmp_path):
        checkpoint = load_agent_checkpoint(save_agent(tmp_path, "BitEnv"))
        old, new = (get_task_name(name) for name in ("BitEnv", "LateNanRewardEnv"))
        arrays = {k.replace("BitEnv", "LateNanRewardEnv"): v for k, v in checkpoint.agent.items()}
        replace(checkpoint, specs={new: checkpoint.specs[old]}, agent=arrays).save(tmp_path / "nan")
        with pytest.raises(ugp.FailedError, match=f"^{new}: the reward is nan"):
            ugp.evaluate(tmp_path / "nan", episodes=2)

    def test_sampling_is_the_default_and_near_best_is_an_option(self, tmp_path):
        path = save_agent(tmp_path, "BitEnv", steps="3k")
        (sampled,) = ugp.evaluate(path, episodes=200).values()
        (near_best,) = ugp.evaluate(path, episodes=200, evaluation_actions="near-best").values()
        assert 3.5 < sampled.mean < near_best.mean == 4

    def test_a_reward_at_the_end_of_a_long_episode_is_scored_at_every_point(self, tmp_path):
        source = save_agent(tmp_path, "FinalRewardEnv")
        options = {"evaluations": 2, "evaluation_episodes": 1, "final_episodes": 2, "steps": "2k"}
        options |= SMALL | {"learning_rate": 1e-12, "retention": "none", "evaluated": "all"}
        task = get_task_name("FinalRewardEnv")
        for name, changes in {"adaptive": {}, "limited": {"stall_steps": 50}}.items():
            result = ugp.continue_from(
                source, get_task_name("BitEnv"), run_dir=tmp_path / name, **options | changes
            )
            rows = [
                r for r in runs.read_episodes(result.path, "evaluations.csv") if r["task"] == task
            ]
            is_cut = [name == "limited" and 0 < int(row["step"]) < result.steps for row in rows]
            assert [row["truncated"] == "1" for row in rows] == is_cut and len(rows) == 5
            assert [float(row["score"]) == 0 for row in rows] == is_cut
            assert len(set(result.evaluated[task].values())) == 1, "the policy has not changed"

    def test_failed_episodes_of_an_old_task_are_counted_and_training_finishes(
        self, tmp_path, capsys
    ):
        source = save_agent(tmp_path, "FlakyEnv")
        run = ugp.continue_from(
            source, get_task_name("BitEnv"), run_dir=tmp_path / "run", steps="1k", **SMALL
        )
        failures = (run.path / "evaluation_failures.csv").read_text().splitlines()[1:]
        scored = runs.read_evaluations(run.path)[get_task_name("FlakyEnv"), 0]
        assert run.steps >= 1000 and "episodes failed: RuntimeError" in capsys.readouterr().err
        assert 0 < sum(row.split(",")[1] == "0" for row in failures) == 30 - len(scored)

    def test_a_report_on_plain_runs_uses_evaluations_and_survives_a_move(self, tmp_path):
        bit, flipped, noise = map(get_task_name, ["BitEnv", "FlippedBitEnv", "NoiseEnv"])
        options = {"actors": 1, "envs": 4, "device": "cpu", "steps": "3k"}
        first = ugp.train([bit, noise], run_dir=tmp_path / "a" / "first", **options)
        options |= {"retention": "none", "evaluations": 1}
        second = ugp.continue_from(first, flipped, run_dir=tmp_path / "a" / "second", **options)
        options |= {"evaluation_actions": "near-best", "seed": 7}
        third = ugp.continue_from(second, flipped, run_dir=tmp_path / "a" / "third", **options)
        assert main(["report", str(third.path)]) == 0
        rows = runs.read_results(third.path)
        values = {(row["phase"], row["task"], row["metric"]): float(row["value"]) for row in rows}
        assert values["first", bit, "score"] == ugp.evaluate(first, bit, episodes=30)[bit].mean
        before = ugp.evaluate(first, bit, episodes=30, seed=7, evaluation_actions="near-best")
        expected = before[bit].mean - third.evaluated[bit][third.steps]
        assert values["third", bit, "forgetting"] == pytest.approx(expected)
        assert ("third", noise, "retention") not in values
        assert values["third", noise, "retention_excluded_no_margin"] == 1
        assert values["third", "", "retention"] == values["third", bit, "retention"]
        moved = shutil.move(tmp_path / "a", tmp_path / "b") / "third"
        assert main(["report", str(moved)]) == 0 and runs.read_results(moved) == rows
        shutil.rmtree(tmp_path / "b" / "first"), shutil.rmtree(tmp_path / "b" / "second")
        assert main(["report", str(moved)]) == 0
        assert "forgetting_excluded_no_source" in {
            row["metric"] for row in runs.read_results(moved)
        }


def test_watch_records_a_whole_episode_of_each_task_and_replaces_its_own_file(stored_run, tmp_path):
    for _ in range(2):
        assert main(["watch", str(stored_run), "--out", str(tmp_path / "new" / "a.MP4")]) == 0
    frames = read_video(tmp_path / "new" / "a.MP4")
    assert len(frames) == 2 * 5 * 8
    ball_rows = [np.nonzero(frame > 200)[0].mean() for frame in frames[:40:8]]
    assert all(np.diff(ball_rows) > 50), "the ball falls"


def test_a_video_ends_when_its_episode_stalls(stored_run, tmp_path):
    checkpoint = load_agent_checkpoint(stored_run).for_inference(stall_steps=3)
    scores = record_video(checkpoint, EpisodeOptions(), tmp_path / "a.mp4")
    assert [(score.steps, score.truncated) for score in scores.values()] == [(3, 1), (3, 1)]


def test_an_env_whose_factory_takes_no_render_mode_is_recorded(tmp_path):
    (score,) = ugp.watch(save_agent(tmp_path, "PlainCartPole-v0"), tmp_path / "a.mp4").values()
    frames = read_video(tmp_path / "a.mp4")
    assert len(frames) == score.steps and frames[0].mean() > 200 and frames[0].min() < 50
