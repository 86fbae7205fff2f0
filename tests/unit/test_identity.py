"""Run identity: which command resumes which directory, and what a resumed run inherits."""

import importlib
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml

import ugp
from tests import runs
from ugp.cli.main import main
from ugp.config.defaults import DEFAULTS_BY_CONDITION, RECIPES
from ugp.config.migrations import get_earlier_defaults
from ugp.config.resolution import merge_request
from ugp.config.schema import PRESETS
from ugp.errors import BadInputError
from ugp.runtime import recipe_selection
from ugp.runtime.run import open_run
from ugp.runtime.run_lookup import find_run_directory
from ugp.storage.checkpoint import Checkpoint, Counters
from ugp.storage.run_directory import load_agent_checkpoint
from ugp.study.directory import open_study
from ugp.study.planning import plan_study
from ugp.study.study_file import find_study_file
from ugp_envs.code_digest import compute_code_digests
from ugp_envs.spec import TaskSpec

RESOLVED = {"actors": 2, "threads": 1, "device": "cpu", "queue_size": 1, "max_lag": 40}


def store_run(run_dir=None, weight=0, **request):
    """Open a run as `ugp train` does, and store a finished checkpoint without training."""
    with open_run(merge_request(request), run_dir) as run:
        resolved = RESOLVED | ({"envs": 32} if run.settings.envs == "auto" else {})
        checkpoint = Checkpoint(
            settings=run.settings.model_copy(update=resolved),
            specs=run.stored_specs
            | dict.fromkeys(run.settings.tasks, TaskSpec(3))
            | run.known_specs,
            counters=Counters(steps=10**9 + weight, episodes=10**9),
            agent={"weight": np.array([weight])},
            optimiser={},
            origin=run.source and run.source.to_origin(),
        )
        run.directory.write_checkpoint(checkpoint)
    return run.directory.path


def find_directory(**request):
    return find_run_directory(merge_request(request))


def read_settings(run_dir=None, **request):
    with open_run(merge_request(request), run_dir) as run:
        return run.settings


def edit_module(path, old, new):
    """Edit a module, and unload it as the end of a command would."""
    path.write_text(path.read_text().replace(old, new))
    for name in ("lab", "rules"):
        sys.modules.pop(name, None)
    importlib.invalidate_caches()


@pytest.mark.parametrize(
    "change",
    [{"envs": 8}, {"precision": "float32"}, {"max_lag": 3}, {"seed": 1}, {"discount": 0.9}],
    ids=str,
)
def test_a_setting_that_affects_learning_gives_another_directory(project, change):
    assert find_directory(tasks="Catch", **change) != store_run(tasks="Catch")


@pytest.mark.parametrize(
    "change", [{"actors": 8}, {"steps": 5}, {"keep_checkpoints": 9}, {"envs": 32}], ids=str
)
def test_other_settings_resume_the_same_directory(project, change):
    path = store_run(tasks="Catch")
    assert find_directory(tasks="catch", **change) == path


def test_the_default_directory_keeps_its_name(project, monkeypatch):
    assert find_directory().name == "DemonAttack-SpaceInvaders-45ea63"
    with monkeypatch.context() as patch:
        patch.setitem(PRESETS, "default", {"evaluation_actions": "sample", "balance_tasks": False})
        assert (earlier := store_run()).name == "DemonAttack-SpaceInvaders-663cdf"
    assert find_directory() == earlier


def test_a_run_is_not_reused_after_a_default_changes(project, monkeypatch):
    path = store_run(tasks="CartPole-v1")
    monkeypatch.setitem(ugp.config.defaults.DEFAULTS_BY_CONDITION["vectors"], "reuse", 2)
    assert find_directory(tasks="CartPole-v1") != path
    assert read_settings(path).reuse == 8


def test_resuming_inherits_all_but_the_hardware_settings(project):
    request = {"preset": "paper", "keep_checkpoints": 100, "hang_seconds": 7, "actors": 2}
    settings = read_settings(store_run(**request), steps="5B")
    assert (settings.keep_checkpoints, settings.hang_seconds, settings.envs) == (100, 7, 24)
    assert (settings.predictor, settings.precision) == ("central", "float32")
    assert (settings.actors, settings.max_lag, settings.device) == ("auto",) * 3


def test_edited_code_gives_a_new_directory_or_a_refusal_that_names_the_module(project):
    (project / "rules.py").write_text("LIMIT = 1\n")
    edit_module(project / "lab.py", "import gymnasium", "import gymnasium, rules")
    path = store_run(tasks="lab:SideEnv", seed=5)
    edit_module(project / "rules.py", "1\n", "1  # a comment\r\n\r\n")
    assert find_directory(tasks="lab:SideEnv", seed=5) == path
    edit_module(project / "rules.py", "1", "22")
    assert find_directory(tasks="lab:SideEnv", seed=5) != path
    with pytest.raises(BadInputError, match="the code of rules has changed"):
        read_settings(path)


def test_the_digest_of_a_notebook_class_covers_what_it_uses_and_nothing_else():
    def digest(source):
        namespace = {"__name__": "__main__"}
        exec(source, namespace)
        return compute_code_digests("__main__:Env", namespace["Env"])

    source = (
        "LIMIT, STEPS = 1, 5\ndef f(): return LIMIT\nclass Env:\n def step(self): return f() + 2"
    )
    assert digest(source) == digest("\n\n" + source.replace("5", "6"))
    assert len({str(digest(source.replace(*pair))) for pair in ("55", "17", "28")}) == 3


def test_a_continued_run_with_the_earlier_retention_defaults_is_found(project, monkeypatch):
    request = {"source": str(store_run(project / "source", tasks="Catch")), "tasks": "Pong"}
    with monkeypatch.context() as patch:
        patch.setitem(PRESETS, "default", get_earlier_defaults())
        stored = store_run(**request)
    assert load_agent_checkpoint(stored).settings.clear_states == 64
    assert find_directory(**request) == stored != find_directory(**request, clear_states=32)


def test_a_retrained_source_gives_a_new_directory_or_a_refusal(project):
    source = store_run(project / "source", tasks="Catch")
    child = store_run(source=str(source), tasks="CatchMirrored")
    assert find_directory(source=str(source), tasks="CatchMirrored") == child
    store_run(source, weight=1)
    assert find_directory(source=str(source), tasks="CatchMirrored") != child
    with pytest.raises(BadInputError, match="began from another agent"):
        read_settings(child, source=str(source))


def test_a_run_resumes_after_its_source_is_moved_or_deleted(project):
    source = store_run(project / "source", tasks="Catch", discount=0.5)
    requests = [{}, {"retention": "ewc"}, {"learning_rate": 0.5}]
    requests = [{"source": str(source), "tasks": "CatchMirrored"} | one for one in requests]
    children = [store_run(**request) for request in requests]
    moved = shutil.move(source, project / "moved")
    assert [find_directory(**request) for request in requests] == children
    assert read_settings(children[0], **requests[0]).discount == 0.5
    assert read_settings(children[0], source=str(moved)).source == str(moved)
    with pytest.raises(BadInputError, match="no run at"):
        find_directory(**requests[0], retention="lwf")


def test_the_commands_of_release_4336bed_find_their_finished_runs(project, without_ray, capsys):
    before = runs.read_results(project / "runs" / "study-study")
    directories = set(project.glob("runs/*")) | set(project.glob("runs/*/runs/*"))
    for _ in range(2):
        for line in (project / "commands.txt").read_text().splitlines():
            assert main(shlex.split(line)) == 0
        log = capsys.readouterr().err
        assert log.count("Finished at step") == 2 and log.count("0 left to do") == 2
    assert set(project.glob("runs/*")) | set(project.glob("runs/*/runs/*")) == directories
    after = runs.read_results(project / "runs" / "study-study")
    metrics = {row["metric"] for row in before}
    assert [row for row in after if row["metric"] in metrics] == [
        row
        for row in before
        if row["metric"] != "new_gain"  # whose reference is no better than random
    ]
    edit_module(project / "lab.py", "float(action == self.side)", "float(action != self.side)")
    assert not find_directory(tasks="lab:SideEnv").exists()
    planned, directory = open_study(project / "study.toml", None, None, None)
    bound = directory.bind_runs(planned)
    assert not any((project / "runs/study-study/runs" / name).exists() for name in bound.settings)


def test_a_stored_agent_keeps_its_preprocessing_and_protocol(project):
    (path,) = project.glob("runs/SpaceInvaders-*")
    with open_run({"steps": 1000}, path) as run:
        assert run.known_specs == {"lab:BoardEnv": TaskSpec(2, 0)}
        assert (run.settings.protocol_id, run.settings.envs) == ("deterministic-v1", 4)
    continued = read_settings(source=str(path), tasks=["Pong", "lab:BoardEnv"])
    assert continued.protocol_id == "deterministic-v1"
    assert read_settings(tasks="PongDeterministic-v4").protocol_id == "deterministic"
    assert load_agent_checkpoint(path).settings.stall_steps == 2000


def test_the_cora_study_never_replaces_that_of_an_earlier_release(project):
    planned, earlier = open_study(cora := find_study_file("cora"), None, None, None)
    earlier.path.mkdir()
    earlier.write_plan(planned.plan)
    assert open_study(cora, None, None, None)[1].path == earlier.path
    plan = plan_study({"sequence": [phase.name for phase in planned.plan.arms["none"]]}).plan
    earlier.write_plan(plan.model_copy(update={"config": "<cora>", "format_version": 3}))
    planned, directory = open_study(cora, None, None, None)
    assert directory.path != earlier.path and not planned.plan.earlier_defaults
    with pytest.raises(BadInputError, match="contains another study"):
        open_study(cora, None, None, earlier.path)


def test_two_study_files_with_one_name_get_separate_directories(project):
    directories = []
    for name in ("a", "b", "a", "b"):
        (project / name).mkdir(exist_ok=True)
        (project / name / "mine.toml").write_text(f"title = '{name}'\nphases.A.tasks = 'Catch'")
        planned, directory = open_study(project / name / "mine.toml", None, None, None)
        directories.append(directory.path)
        directory.path.mkdir(exist_ok=True)
        directory.write_plan(planned.plan)
    assert directories[:2] == directories[2:] and directories[0] != directories[1]
    with pytest.raises(BadInputError, match="contains another study"):
        open_study(project / "a" / "mine.toml", None, None, project / "runs" / "study-study")


@pytest.fixture
def set_gpu_memory(monkeypatch):
    def set_memory(gigabytes):
        monkeypatch.setattr(recipe_selection.shutil, "which", lambda _: bool(gigabytes))
        monkeypatch.setattr(
            recipe_selection, "detect_device", lambda **_: ("cuda", gigabytes * 1e9)
        )

    return set_memory


@pytest.mark.parametrize(
    ("gigabytes", "changes", "recipe"),
    [
        (0, {}, "small"),
        (8, {}, "small"),
        (16, {}, "large"),
        (16, {"minutes": 60}, "large"),
        (16, {"steps": "100k"}, "small"),
        (16, {"device": "cpu"}, "small"),
        (16, {"recipe": "Small"}, "small"),
        (0, {"recipe": "large"}, "large"),
        (16, {"tasks": "CartPole-v1"}, "small"),
        (16, {"preset": "paper"}, "small"),
    ],
    ids=str,
)
def test_the_recipe_follows_the_hardware_and_the_budget(
    project, set_gpu_memory, gigabytes, changes, recipe
):
    set_gpu_memory(gigabytes)
    settings = read_settings(**{"tasks": "Pong"} | changes)
    assert settings.recipe == recipe
    assert all(getattr(settings, name) == value for name, value in RECIPES[recipe].items())


@pytest.mark.parametrize(("first", "second"), [(0, 16), (16, 0)])
def test_a_run_keeps_its_recipe_on_other_hardware(project, set_gpu_memory, first, second):
    set_gpu_memory(first)
    path = store_run(tasks="Pong")
    set_gpu_memory(second)
    assert store_run(tasks="Pong") == path
    assert read_settings(tasks="Pong").recipe == ("large" if first else "small")


def test_a_run_with_an_explicit_recipe_is_not_the_default_run(project, set_gpu_memory):
    set_gpu_memory(0)
    assert store_run(tasks="Pong", recipe="large") != store_run(tasks="Pong")


@pytest.mark.parametrize(
    "changes", [{"tasks": "CartPole-v1"}, {"loss": "ppo"}, {"preset": "paper"}]
)
def test_the_large_recipe_is_refused_where_it_does_not_apply(project, changes):
    with pytest.raises(BadInputError, match="the large recipe needs"):
        read_settings(recipe="large", **changes)


def test_a_studys_runs_have_the_small_recipe_on_any_hardware(project, set_gpu_memory):
    set_gpu_memory(16)
    planned, _ = open_study({"phases": {"first": {"tasks": "Pong"}}}, None, None, None)
    ((phase, _),) = planned.plan.list_phases()
    assert read_settings(**phase.request).recipe == "small"


def test_the_kubernetes_job_resumes_a_run_of_either_recipe(project):
    manifest = Path(__file__).parents[2] / "k8s/components/job/ray-job.yaml"
    words = yaml.safe_load(manifest.read_text())["spec"]["entrypoint"].split()[1:]
    request = {flag[2:]: value for flag, value in zip(words[::2], words[1::2], strict=True)}
    del request["run-dir"]
    assert request.pop("device") == "cuda", "the job is submitted before its GPU node has joined"
    for recipe in RECIPES:
        path = store_run(Path(recipe), recipe=recipe)
        assert read_settings(path, **request).recipe == recipe


@pytest.mark.parametrize(
    ("study_format", "defaults"),
    [
        (3, {"evaluation_actions": "sample"}),
        (5, {"evaluation_actions": "epsilon-greedy"}),
        (6, {"evaluation_actions": "epsilon-greedy", "balance_tasks": True}),
    ],
)
def test_a_run_and_a_study_with_earlier_image_defaults_are_found(
    project, monkeypatch, study_format, defaults
):
    study = {"phases": {"Both": {"tasks": ["Pong", "Qbert"]}}}
    with monkeypatch.context() as patch:
        patch.setitem(DEFAULTS_BY_CONDITION, "advantage on images", defaults)
        stored = store_run(tasks=["Pong", "Qbert"])
        earlier, directory = open_study(study, None, None, project / "study")
    assert find_directory(tasks=["Pong", "Qbert"]) == stored
    assert find_directory(tasks=["Pong", "Qbert"], evaluation_actions="sharpened") != stored
    balanced = find_directory(tasks=["Pong", "Qbert"], balance_tasks=True)
    assert (balanced == stored) == ("balance_tasks" in defaults)
    directory.path.mkdir()
    directory.write_plan(earlier.plan.model_copy(update={"format_version": study_format}))
    for _ in range(2):  # the second time, in the present format
        planned, _ = open_study(study, None, None, directory.path)
        assert planned.settings == earlier.settings != plan_study(study).settings
        directory.write_plan(planned.plan)
