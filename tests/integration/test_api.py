"""Callbacks, studies given as dicts, and results as DataFrames."""

import pytest

import ugp
from tests import runs
from tests.sample_envs import get_task_name, make_plain_cart_pole
from ugp.study.directory import open_study
from ugp_envs.definitions import TABLES

TASK = get_task_name("BitEnv")
SMALL = {"actors": 1, "envs": 4, "device": "cpu"}


@pytest.mark.usefixtures("ray_session")
class TestOnOneCluster:
    def test_a_callback_receives_every_point_of_tensorboard(self, tmp_path):
        events = []
        options = {"steps": "2k", "evaluated": "all", "evaluations": 2} | SMALL
        run = ugp.train(TASK, run_dir=tmp_path, callbacks=[events.append], **options)
        curves = runs.read_curves(run.path)
        del curves["settings"]
        assert {f"{TASK}/score", f"{TASK}/evaluation_score"} <= curves.keys()
        assert {tag for event in events for tag in event.metrics} == curves.keys()
        for tag, points in curves.items():
            received = [(e.step, pytest.approx(e.metrics[tag])) for e in events if tag in e.metrics]
            assert points == received

    def test_a_number_in_info_is_logged_as_its_mean_over_episodes(self, tmp_path):
        task = get_task_name("ReportingEnv")
        curves = runs.read_curves(ugp.train(task, run_dir=tmp_path, steps="2k", **SMALL).path)
        assert curves[f"{task}/info/total"] == curves[f"{task}/score"]
        assert {tag for tag in curves if "/info/" in tag} == {
            f"{task}/info/total",
            f"{task}/info/success",
        }

    def test_a_callback_stops_a_run_which_then_resumes(self, tmp_path):
        options = {"run_dir": tmp_path, "checkpoint_seconds": 1} | SMALL
        stopped = ugp.train(TASK, steps="1B", callbacks=[lambda event: event.step > 0], **options)
        assert 0 < stopped.steps == runs.read_saved_step(tmp_path)
        with pytest.raises(ZeroDivisionError):
            ugp.train(TASK, callbacks=[lambda _: 1 / 0], **options)
        assert runs.read_saved_step(tmp_path) > stopped.steps
        runs.assert_no_step_twice(tmp_path)

    def test_a_dict_is_a_study_and_its_results_are_dataframes(self, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        settings = {"steps": 500, "evaluations": 1, "final_episodes": 3} | SMALL
        study = {"seeds": 2, "settings": settings, "phases": {"=A": {"tasks": TASK}}}
        result = ugp.run_study(study)
        tables = ugp.load_results(result)
        assert list(tables.measurements.itertuples(index=False)) == result.measurements
        means = tables.evaluations.groupby(["phase", "seed"]).score.mean()
        assert means["=A"].tolist() == pytest.approx(
            [row.value for row in result.measurements if row.metric == "score"]
        )
        other = study | {"phases": {"B": {"tasks": "Catch"}}}
        assert open_study(study, None, None, None)[1].path == result.path
        assert open_study(other, None, None, None)[1].path != result.path

    def test_a_number_in_info_is_the_score_of_a_study(self, tmp_path):
        define = {"Success": {"id": get_task_name("ReportingEnv"), "score": "success"}}
        phase = {"tasks": "Success", "steps": 500, "evaluations": 1, "final_episodes": 8} | SMALL
        study = {"seeds": 1, "define": define, "phases": {"A": phase}}
        result = ugp.run_study(study, run_dir=tmp_path)
        tables = ugp.load_results(result)
        assert set(tables.evaluations.score) == set(tables.episodes.score) == {1}
        assert [row.value for row in result.measurements if row.metric == "score"] == [1]
        (run,) = (path.parent for path in tmp_path.rglob("episodes.csv"))
        TABLES.clear()
        assert ugp.evaluate(run, episodes=8)["Success"].mean == 1

    def test_a_defined_task_and_a_factory_train_and_reopen_by_name(self, tmp_path):
        define = {"Short": {"id": "CartPole-v1", "kwargs": {"max_episode_steps": 5}}}
        tasks = ["Short", make_plain_cart_pole]
        run = ugp.train(tasks, define=define, run_dir=tmp_path, steps=500, **SMALL)
        TABLES.clear()
        assert ugp.evaluate(run, "short", episodes=4)["Short"].mean == 5
        TABLES.clear()
        assert ugp.train(tasks, run_dir=tmp_path).scores["Short"].mean == 5
        (score,) = ugp.watch(run, tmp_path / "short.mp4", "Short").values()
        assert score.steps == 5 and ugp.load(run).act([0, 0, 0, 0], "Short") in (0, 1)
        TABLES.clear()


def test_the_tables_of_a_stored_run_match_its_files():
    path = runs.STORED / "format-3"
    tables = ugp.load_results(path)
    assert tables.episodes.step.tolist() == [int(row["step"]) for row in runs.read_episodes(path)]
    assert len(tables.evaluations) == 6 and tables.evaluations.episode.isna().all()
    with pytest.raises(ugp.BadInputError, match="ugp report"):
        _ = tables.measurements


def test_a_callback_that_is_not_callable_is_refused():
    with pytest.raises(ugp.BadInputError, match="callbacks"):
        ugp.train("Catch", callbacks=["wandb"])
