"""`[define.NAME]`, factories, and the ids of optional packages."""

import pytest

from tests.sample_envs import get_task_name
from tests.unit.test_identity import find_directory, read_settings, store_run
from ugp.config.resolution import merge_request, read_config, resolve
from ugp.errors import BadInputError
from ugp.study.planning import plan_study
from ugp_envs import definitions
from ugp_envs.errors import InvalidEnvOutputError
from ugp_envs.registry import make_env_batch

HEAVY = {"id": "cartpole-v1", "attributes": {"gravity": 20.0}}


@pytest.fixture(autouse=True)
def no_definitions():
    yield
    definitions.TABLES.clear()


def make_envs(task, **layer):
    (name,) = resolve(merge_request({"tasks": task} | layer)).tasks
    return make_env_batch(name, protocol="sticky", count=1, seed=[0])


def test_a_definition_applies_its_kwargs_attributes_and_wrappers():
    table = HEAVY | {"kwargs": {"sutton_barto_reward": True, "max_episode_steps": 3}}
    table |= {"wrappers": ["gymnasium.wrappers:TimeAwareObservation"]}
    envs = make_envs("heavy", define={"Heavy": table})
    assert envs.spec[:2] == (2, 5) and envs.handler.envs[0]._env.unwrapped.gravity == 20
    steps = [envs.step([action]) for action in (0, 1, 0)]
    assert (steps[-1].episodes[0].score, steps[-1].truncated[0]) == (0, True)


def test_a_score_key_replaces_the_return_and_leaves_the_rewards():
    table = {"id": get_task_name("ReportingEnv"), "score": "success"}
    envs = make_envs("Success", define={"Success": table})
    steps = [envs.step([int(envs.observations[0, 0, 0])]) for _ in range(4)]
    assert [step.rewards[0] for step in steps] == [1] * 4
    assert steps[-1].episodes[0].score == 1


def test_a_missing_score_key_is_an_error_that_lists_the_keys():
    envs = make_envs("Typo", define={"Typo": {"id": get_task_name("ReportingEnv"), "score": "x"}})
    with pytest.raises(InvalidEnvOutputError, match=r"Typo: score is 'x'.*'success', 'total'"):
        for _ in range(4):
            envs.step([0])


@pytest.mark.parametrize(
    ("name", "table", "message"),
    [
        ("A", HEAVY | {"attributes": {"gravty": 1}}, "no attribute 'gravty'"),
        ("A", HEAVY | {"kwargs": {"speed": 1}}, "unexpected keyword argument 'speed'"),
        ("A", HEAVY | {"wrappers": ["os:system"]}, "not a subclass of gymnasium.Wrapper"),
        ("A", {"id": "os:system"}, "neither a ugp.Handler nor a gymnasium.Env"),
        ("A", {"id": "Pong"}, "must be a Gymnasium env"),
        ("A", {"id": "A"}, "must be a Gymnasium env"),
        ("A", {"kwargs": {}}, "id is missing"),
        ("pong", HEAVY, "already the name of a task"),
    ],
)
def test_an_invalid_definition_is_refused(name, table, message):
    with pytest.raises(BadInputError, match=message):
        make_envs(name, define={name: table})


def test_a_run_stores_its_definitions_and_they_are_part_of_its_identity(project):
    path = store_run(tasks="Heavy", define={"Heavy": HEAVY, "Unused": HEAVY})
    assert find_directory(tasks="Heavy", define={"Heavy": HEAVY}) == path
    lighter = {"Heavy": HEAVY | {"attributes": {"gravity": 5.0}}}
    assert find_directory(tasks="Heavy", define=lighter) != path
    with pytest.raises(BadInputError, match="define"):
        read_settings(path, define=lighter)
    with pytest.raises(BadInputError, match="defines Heavy differently"):
        read_settings(source=str(path), tasks="Heavy", define=lighter)
    definitions.TABLES.clear()
    settings = read_settings(source=str(path), tasks="Light", define={"Light": lighter["Heavy"]})
    assert list(settings.define) == ["Heavy", "Light"]
    (project / "mine.toml").write_text(settings.to_toml())
    assert read_config(project / "mine.toml")["define"] == settings.define


def test_a_study_has_definitions_at_its_top_level():
    phases = {"A": {"tasks": "CartPole-v1"}, "B": {"from": "A", "tasks": "Heavy"}}
    first, second = plan_study({"define": {"Heavy": HEAVY}, "phases": phases}).settings.values()
    assert (list(first.define), list(second.define)) == ([], ["Heavy"])


def test_a_function_of_the_user_is_a_factory():
    assert make_envs(get_task_name("make_plain_cart_pole")).spec[:2] == (2, 4)


@pytest.mark.parametrize(
    ("task", "spec"),
    [("minatar/breakout-v1", (3, 400)), ("popgym-RepeatPreviousEasy-v0", (4, 4))],
)
def test_an_id_of_an_installed_package_needs_no_import(task, spec):
    envs = make_envs(task)
    assert envs.spec[:2] == spec and not envs.step([0]).errors


def test_minigrid_runs_with_its_image_wrapper():
    table = {"id": "MiniGrid-LavaGapS5-v0", "wrappers": ["minigrid.wrappers:ImgObsWrapper"]}
    assert make_envs("Lava", define={"Lava": table}).spec[:2] == (7, 147)


def test_an_id_of_a_missing_package_names_the_extra(refusal, monkeypatch):
    monkeypatch.setattr("ugp_envs.packages._registered", set())
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    tasks = {"popgym": "popgym-BattleshipEasy-v0", "mujoco": "hopper", "vizdoom": "VizdoomBasic-v1"}
    for extra, task in (tasks | {"metaworld": "Meta-World/reach-v3"}).items():
        assert f"pip install '.[{extra}]'" in refusal(f"train --tasks {task}")
