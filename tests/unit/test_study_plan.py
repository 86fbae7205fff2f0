"""Study files and the plans that they resolve to."""

import pytest

from ugp.config.migrations import get_earlier_defaults
from ugp.errors import BadInputError
from ugp.study.planning import plan_study
from ugp.study.study_file import find_study_file

STUDY = """
settings = { steps = "1k", seed = 10 }
[phases]
A.tasks = "Pong"
B = { from = "A", tasks = "Phoenix" }
C = { from = "B", tasks = "Pong", episodes = 7 }
Alone.tasks = "Phoenix"
[arms]
ewc = { phase = "C", retention = "ewc" }
short = { phase = "B", retention = "ewc", fisher_states = 2000 }
lwf = { phase = "C", retention = "lwf" }
wide = { phase = "C", trunk = "nature" }
"""


def load_plan(tmp_path, text, *options, **write_options):
    (tmp_path / "study.toml").write_text(text, **write_options)
    return plan_study(tmp_path / "study.toml", *options).plan


def list_directories(plan):
    return {name: [phase.directory for phase in arm] for name, arm in plan.arms.items()}


def test_arms_share_the_phases_that_they_train_alike(tmp_path):
    plan = load_plan(tmp_path, STUDY, None, "2")
    arms = list_directories(plan)
    assert list(arms) == ["Alone", "ewc", "short", "lwf", "wide"] and plan.seeds == (10, 11)
    assert arms["short"] == arms["ewc"][:2]
    assert set(arms["lwf"]) & set(arms["ewc"]) == {arms["ewc"][0]}
    assert not set(arms["wide"]) & set(arms["ewc"])
    assert plan.arms["ewc"][-1].description == "Pong (7 episodes, retention ewc)"


def test_a_changed_phase_moves_itself_and_all_after_it(tmp_path):
    old, new = (
        list_directories(load_plan(tmp_path, text))["ewc"]
        for text in (STUDY, STUDY.replace('"Phoenix" }', '"Phoenix", steps = 5 }'))
    )
    assert [before == after for before, after in zip(old, new, strict=True)] == [True, False, False]


@pytest.mark.parametrize(
    "setting", ["envs = 8", "precision = 'float32'", "max_lag = 3", "predictor = 'central'"]
)
def test_arms_that_differ_in_a_resource_setting_get_separate_runs(tmp_path, setting):
    text = f"phases.A.tasks = 'Pong'\narms.a.phase = 'A'\narms.b = {{ phase = 'A', {setting} }}"
    assert len(load_plan(tmp_path, text).list_phases()) == 2


def test_a_file_as_users_save_it_gives_the_same_plan(tmp_path):
    clean = load_plan(tmp_path, STUDY)
    typed = STUDY.replace('from = "A"', 'From = " a"').replace("[arms]", "[Arms]")
    typed = typed.replace('retention = "lwf"', 'RETENTION = "LwF"').replace('"1k"', "1e3")
    assert load_plan(tmp_path, typed, encoding="utf-8-sig", newline="\r\n") == clean


def test_the_paper_preset_is_the_papers_study():
    plan = plan_study(find_study_file("paper"), "Paper").plan
    settings = plan_study(find_study_file("paper"), "Paper").settings
    first, last = (settings[phase.directory].model_dump() for phase in plan.arms["UGP-high"])
    assert (first["episodes"], last["episodes"], last["envs"]) == (150_000, 50_000, 24)
    assert [phase["episodes"] / phase["evaluations"] for phase in (first, last)] == [10_000] * 2
    assert last["evaluation_episodes"] == last["final_episodes"] == 100
    assert (last["loss"], last["ewc_lambda"]) == ("ga3c", 100)
    assert plan.arms["UGP-low"][1].request["ewc_lambda"] == 50
    assert plan.arms["HybridToPhoenix"][1].request["retention"] == "none"


@pytest.mark.parametrize("preset", ["smoke", "laptop", "paper"])
def test_every_preset_has_four_first_phases_and_eight_on_phoenix(preset):
    arms = list_directories(plan_study(find_study_file("paper"), preset).plan).values()
    assert len({arm[0] for arm in arms}) == 4
    assert len({arm[1] for arm in arms if len(arm) > 1}) == 8


@pytest.mark.parametrize("preset", ["smoke", "laptop", "paper"])
def test_coras_arms_share_the_first_of_six_games(preset):
    plan = plan_study(find_study_file(" CORA"), preset).plan
    games = ["SpaceInvaders", "Krull", "BeamRider", "Hero", "StarGunner", "MsPacman"]
    games *= 2 if preset == "paper" else 1
    for method, arm in plan.arms.items():
        assert [phase.request["tasks"] for phase in arm] == [(game,) for game in games]
        assert {phase.request["retention"] for phase in arm[1:]} == {method}
    assert len(plan.list_phases()) == 1 + 5 * (len(games) - 1)


SEQUENCE = {
    "sequence": ["Pong", ["Qbert", "Phoenix"], {"tasks": "Hero", "steps": "3k"}],
    "cycles": 2,
    "settings": {"steps": "1k"},
}


def test_a_sequence_is_the_chain_of_its_phases():
    (arm,) = plan_study(SEQUENCE).plan.arms.values()
    names = ["Pong", "Qbert + Phoenix", "Hero"]
    assert [phase.name for phase in arm] == [*names, *(f"{name} (2)" for name in names)]
    tables = [{"tasks": "Pong"}, {"tasks": ["Qbert", "Phoenix"]}, SEQUENCE["sequence"][2]] * 2
    phases = {f"{n}": table | ({"from": f"{n - 1}"} if n else {}) for n, table in enumerate(tables)}
    (explicit,) = plan_study({"phases": phases, "settings": {"steps": "1k"}}).plan.arms.values()
    assert [one.directory[-10:] for one in arm] == [one.directory[-10:] for one in explicit]


def test_lists_in_an_arm_sweep_their_product():
    arm = {"retention": "l2", "reuse": [2, 3], "retention_options": {"strength": [1, 0.5]}}
    claim = {"text": "", "metric": "retention", "arms": "l2", "above": "plain"}
    arms = {"l2": arm, "plain": {"retention": "none"}}
    plan, settings, _ = plan_study(SEQUENCE | {"arms": arms, "claims": [claim]})
    assert len(plan.arms) == 5 and plan.claims[0].arms == tuple(plan.arms)[:4]
    last = settings[plan.arms["l2 reuse=2 strength=0.5"][-1].directory]
    assert (last.reuse, last.retention_options) == (2, {"strength": 0.5})
    assert plan.sweeps["l2 reuse=3 strength=1"] == {"reuse": 3, "retention_options.strength": 1}


def test_references_have_the_budgets_of_the_sequence_and_no_method():
    settings = {"steps": "1k", "retention": "si", "plasticity": "redo"}
    study = SEQUENCE | {"references": ["Scratch", "joint"], "settings": settings}
    _, *references = plan_study(study).plan.arms.values()
    assert [phase.description for (phase,) in references] == [
        "Pong (1,000 steps)",
        "Qbert + Phoenix (1,000 steps)",
        "Hero (3,000 steps)",
        "Pong + Qbert + Phoenix + Hero (10,000 steps)",
    ]


def test_only_a_method_that_acts_in_a_first_phase_gets_its_own():
    recording = "tests.learning.test_plugins:RecordingPlugin"
    arms = {"one": {"retention": ["none", "ewc", "ugp:Retention", "si", recording]}}
    arms["redo"] = {"plasticity": "redo"}
    first = [arm[0].directory for arm in plan_study(SEQUENCE | {"arms": arms}).plan.arms.values()]
    assert [first.index(directory) for directory in first] == [0, 0, 0, 3, 4, 5]


def test_a_study_from_an_earlier_release_keeps_its_retention_defaults():
    def list_arms(arm, **pinned):
        return list_directories(plan_study(SEQUENCE | {"arms": {"a": arm}}, **pinned).plan)

    ewc, explicit = {"retention": "ewc"}, get_earlier_defaults()
    pinned = {"earlier_defaults": get_earlier_defaults()}
    del explicit["observations"]  # whose default changed only for pictures
    assert list_arms(ewc, **pinned) == list_arms(ewc | explicit) != list_arms(ewc)
    assert list_arms({"preset": "paper"}, **pinned) == list_arms(
        {"preset": "paper", "clear_states": 64}
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cycles": 100}, "more than 256 phases"),
        ({"sequence": [{"steps": 1}]}, "needs tasks"),
        ({"sequence": [], "phases": {"A": {"tasks": "Pong"}}}, "need a sequence"),
        ({"arms": {"a": {"reuse": []}}}, "1 to 256 combinations, got 0"),
        ({"arms": {"a": {"reuse": [2, 2]}}}, "repeats a value"),
        ({"arms": {"a": dict.fromkeys("abcdefgh", [0] * 50)}}, "1 to 256 combinations"),
        ({"arms": {"joint": {}}, "references": "joint"}, "both a reference and an arm"),
        ({"arms": {"a": {"heads": "shared"}}}, "set full_action_set"),
    ],
)
def test_an_invalid_shorthand_is_refused(changes, message):
    with pytest.raises(BadInputError, match=message):
        plan_study(SEQUENCE | changes)


@pytest.mark.parametrize("name", ["atari-modes", "continual-world", "minigrid"])
def test_a_benchmark_has_three_sizes(name):
    def count_steps(preset):
        plan, settings, _ = plan_study(find_study_file(name), preset)
        return sum(settings[phase.directory].steps for phase in plan.arms["clear"])

    assert count_steps("smoke") < count_steps("laptop") < count_steps("paper")
