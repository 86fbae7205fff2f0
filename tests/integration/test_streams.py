"""Streams on real Ray."""

import csv

import numpy as np
import pytest
import tomli_w

import ugp
from benchmarks.processes import CHECKOUT, wait_until
from tests import runs
from tests.stream_tasks import CUE, CUE_STREAM
from ugp.storage.run_directory import load_agent_checkpoint

STREAM = CUE_STREAM | {"tasks": [CUE, "ReversedCue"], "schedule": "sequential", "envs": 8}
STREAM |= {"task_labels": "hidden", "actors": 2}


def read_heads(run):
    """Return the last head that acted in each visit."""
    with (run / "stream.csv").open() as file:
        return list({row["visit"]: int(row["head"]) for row in csv.DictReader(file)}.values())


@pytest.mark.slow
def test_a_killed_stream_resumes_with_its_heads(start, tmp_path):
    (tmp_path / "stream.toml").write_text(tomli_w.dumps(STREAM | {"task_steps": 6000}))
    run, flags = tmp_path / "run", ("--config", tmp_path / "stream.toml", "--checkpoint-seconds=1")
    first = start("ugp", "train", *flags, "--run-dir", run, "--steps=36k", cwd=CHECKOUT)
    first.wait_for(lambda: runs.read_saved_step(run) > 8000)
    first.process.kill()
    wait_until(lambda: not first.list_processes(), timeout=10)
    second = start("ugp", "train", "--run-dir", run, cwd=CHECKOUT)
    assert second.wait() == 0 and "Resuming from step" in second.stderr, second.stderr
    assert read_heads(run) == [0, 1] * 3
    runs.assert_no_step_twice(run)


@pytest.mark.usefixtures("ray_session")
class TestOnOneCluster:
    @pytest.mark.parametrize(
        ("predictor", "labels"),
        [("shared", "hidden"), pytest.param("central", "given", marks=pytest.mark.slow)],
    )
    def test_a_predictor_follows_the_changes_of_head(self, tmp_path, predictor, labels):
        options = STREAM | {"predictor": predictor, "task_labels": labels, "steps": 7500}
        assert ugp.train(run_dir=tmp_path, **options).scores[CUE].mean > 3.2, "chance is 2"
        assert read_heads(tmp_path) == [0, 1, 0]

    @pytest.mark.slow
    def test_a_synchronous_stream_is_reproducible(self, tmp_path):
        results = [ugp.train(run_dir=tmp_path / name, synchronous=True, **STREAM) for name in "ab"]
        first, second = (load_agent_checkpoint(result.path) for result in results)
        np.testing.assert_equal(first.stream.agent, second.stream.agent)

    def test_a_study_reports_its_streams(self, tmp_path):
        settings = STREAM | {"synchronous": True, "actors": 1, "steps": 2 * 3072}
        settings |= {"evaluations": 1, "final_episodes": 4}
        study = {"seeds": 1, "settings": settings, "phases": {"stream": {}}}
        result = ugp.run_study(study, run_dir=tmp_path)
        values = {(one.task, one.metric): one.value for one in result.measurements}
        assert values["", "head_count"] == 2 and values["", "false_alarms"] == 0
        assert values[CUE, "score"] > 3.2 and values["ReversedCue", "final_score"] > 3.2
        assert (tmp_path / "report-files" / "streams.pdf").exists()
