"""Parsing, validating and merging settings."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ugp.config.resolution import (
    merge_request,
    read_config,
    resolve,
    resolve_continuation,
    resolve_resumption,
)
from ugp.errors import BadInputError
from ugp_envs.atari import get_atari_roms
from ugp_envs.reference_scores import RANDOM_AND_HUMAN, normalize_score
from ugp_envs.spec import TaskSpec


def resolve_layers(*layers, resumed=None):
    request = merge_request(*layers)
    return resolve_resumption(request, resumed) if resumed else resolve(request)


@pytest.mark.parametrize(
    "name", ["SpaceInvaders", "space_invaders", "ALE/SpaceInvaders-v5", " SPACE INVADERS "]
)
def test_spellings_of_a_game_are_one_experiment(name):
    assert resolve_layers({"tasks": [name]}) == resolve_layers({"tasks": ["SpaceInvaders"]})


@pytest.mark.parametrize(
    ("layer", "protocol"),
    [
        ({"tasks": "PongDeterministic-v4"}, "deterministic"),
        ({"tasks": "PongNoFrameskip-v4"}, "noop"),
        ({"tasks": "PongNoFrameskip-v0"}, "sticky"),
        ({"tasks": "PongNoFrameskip-v4", "protocol": "CORA"}, "cora"),
    ],
)
def test_a_gym_id_selects_its_protocol(layer, protocol):
    settings = resolve_layers(layer)
    assert (settings.tasks, settings.protocol) == (("Pong",), protocol)


@pytest.mark.parametrize(
    "steps", ["2M", "2m", "2e6", "2E+06", "2_000_000", "2,000,000", "2000k", "0.002B", 2e6, " 2 M"]
)
def test_spellings_of_a_budget_agree(steps):
    assert resolve_layers({"steps": steps}).steps == 2_000_000


@given(st.integers(1, 10**9))
def test_suffixes_are_exact(count):
    assert resolve_layers({"steps": f"{count // 1000}.{count % 1000:03d}k"}).steps == count


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        ({"tasks": ["SpaceInvader"]}, "nearest is SpaceInvaders"),
        ({"tasks": ["Pong-v4"]}, "nearest is Pong"),
        ({"tasks": ["PongNoFrameskip-v4", "QbertNoFrameskip-v0"]}, "share one protocol"),
        ({"tasks": ["Pong", "pong"]}, "twice"),
        ({"tasks": ["Pong", "PhoenixDeterministic-v4"]}, "share one protocol"),
        ({"tasks": ["PongDeterministic-v4"], "protocol": "sticky"}, "share one protocol"),
        ({"tasks": []}, "tasks"),
        ({"tasks": 3}, "list of names"),
        ({"learning_rat": 1}, "nearest is learning_rate"),
        ({"learning_rate": "nan"}, "learning_rate"),
        ({"learning_rate": True}, "should be a number"),
        ({"discount": 1.5}, "discount"),
        ({"steps": "0"}, "steps"),
        ({"steps": "2.5"}, "whole number"),
        ({"steps": "2.000"}, "thousands or decimals"),
        ({"steps": "1e99"}, "steps"),
        ({"steps": "1M", "minutes": 3}, "one budget"),
        ({"actors": "0"}, "actors"),
        ({"trunk": "resnet"}, "trunk"),
    ],
)
def test_bad_values_name_their_cause(layer, cause):
    with pytest.raises(BadInputError, match=cause):
        resolve_layers(layer)


def test_flags_override_the_file_which_overrides_the_preset():
    settings = resolve_layers(
        {"preset": "Paper", "discount": 0.9, "seed": 1, "minutes": 5}, {"seed": "2", "steps": "1k"}
    )
    assert (settings.loss, settings.discount, settings.seed) == ("ga3c", 0.9, 2)
    assert (settings.steps, settings.episodes, settings.minutes) == (1000, None, None)


@pytest.mark.parametrize("preset", ["default", "paper"])
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_a_written_config_reads_back(tmp_path, preset, encoding, newline):
    settings = resolve_layers({"preset": preset, "tasks": "Pong,Phoenix", "minutes": "1.5"})
    (tmp_path / "config.toml").write_text(settings.to_toml(), encoding, newline=newline)
    assert resolve_layers(read_config(tmp_path / "config.toml")) == settings


def test_resuming_keeps_the_experiment_and_resets_the_actor_count():
    stored = resolve_layers({"tasks": ["Pong", "Phoenix"], "seed": 7, "steps": 100, "actors": 9})
    resumed = resolve_layers({"tasks": ["phoenix", "pong"], "episodes": 5}, resumed=stored)
    assert (resumed.tasks, resumed.seed, resumed.actors) == (("Pong", "Phoenix"), 7, "auto")
    assert (resumed.steps, resumed.episodes) == (None, 5)
    with pytest.raises(BadInputError, match="seed is 7, not 8"):
        resolve_layers({"seed": 8}, resumed=stored)


def test_human_normalised_scores():
    assert len(RANDOM_AND_HUMAN) == 57 and set(RANDOM_AND_HUMAN) <= set(get_atari_roms())
    assert normalize_score("SpaceInvaders", 908.35) == pytest.approx(0.5)
    assert normalize_score("Catch", 1) is None


def test_a_continued_run_inherits_the_experiment_and_its_presets_retention():
    source = resolve_layers({"preset": "paper", "seed": 4, "discount": 0.9, "actors": 9})
    request = merge_request({"source": "run", "tasks": "Phoenix", "steps": 5})
    settings = resolve_continuation(request, source, dict.fromkeys(source.tasks, TaskSpec(3)))
    assert (settings.tasks, settings.trunk, settings.seed) == (("Phoenix",), "paper", 4)
    assert (settings.discount, settings.steps, settings.actors) == (0.9, 5, "auto")
    assert (settings.retention, settings.ewc_lambda) == ("ewc", 100)


def test_a_continued_runs_config_reads_back_and_its_method_is_fixed(tmp_path):
    settings = resolve_layers({"source": "/runs/a", "retention": "Online_EWC", "evaluations": 2})
    (tmp_path / "config.toml").write_text(settings.to_toml())
    assert 'from = "/runs/a"' in settings.to_toml() and settings.retention == "online-ewc"
    assert resolve_layers(read_config(tmp_path / "config.toml")) == settings
    assert resolve_layers({}, resumed=settings) == settings
    with pytest.raises(BadInputError, match="retention is online-ewc, not lwf"):
        resolve_layers({"retention": "lwf"}, resumed=settings)


@pytest.mark.parametrize("text", ["5.000", "+5.000", "120.500"])
def test_an_ambiguous_count_in_a_file_is_refused_as_the_flag_is(tmp_path, text):
    (tmp_path / "mine.toml").write_text(f"steps = {text}")
    with pytest.raises(BadInputError, match="thousands or decimals"):
        read_config(tmp_path / "mine.toml")


def test_floats_in_a_file_are_otherwise_read_as_numbers(tmp_path):
    (tmp_path / "mine.toml").write_text("steps = 2.5e3\newc_lambda = 5.000\nenvs = 8.0")
    values = read_config(tmp_path / "mine.toml")
    assert values == {"steps": 2500, "ewc_lambda": 5, "envs": 8}
    assert type(values["ewc_lambda"]) is float


def test_vectors_keep_a_presets_recipe_but_not_its_trunk():
    request = {"tasks": "CartPole-v1", "preset": "paper"}
    settings = resolve_layers(request)
    assert (settings.trunk, settings.loss, settings.batch_size) == ("mlp", "ga3c", 128)
    assert resolve_layers(request, resumed=settings) == settings
