"""Streams of tasks, learned in one process."""

import functools
import gc
from statistics import fmean
from types import FunctionType, ModuleType

import numpy as np
import pytest

import ugp
from tests.learners import make_continued_pair, make_stream, run_agent, train, train_stream
from tests.runs import STORED
from tests.space_envs import CueEnv
from tests.stream_tasks import CUE, CUE_STREAM, DEFINITIONS
from ugp.errors import DivergedError
from ugp.storage.checkpoint import Checkpoint
from ugp.storage.run_directory import load_agent_checkpoint
from ugp.study.stream_metrics import StreamHistory

CONTRADICTORY = (CUE, "ReversedCue", "NegatedCue")


def run_stream(resumed=None, **changes):
    report = train_stream(*make_stream(resumed, **changes))
    steps, env_count = report.counters.steps, report.checkpoint.settings.envs
    return StreamHistory(
        report.stream_records, report.episodes, steps, env_count
    ), report.checkpoint


@functools.cache
def run_contradictory_stream():
    return run_stream(tasks=CONTRADICTORY, **CUE_STREAM)


def list_heads(history):
    return [[head for _, head in visit.heads] for visit in history.visits]


def test_contradictory_tasks_get_a_head_each_and_are_recognised():
    history, _ = run_contradictory_stream()
    assert list_heads(history) == [[0], [0, 1], [1, 2], [2, 0], [0, 1], [1, 2]]
    assert [visit.start for visit in history.visits] == list(range(0, 6 * 3072, 3072))
    scores = history.compute_final_scores()
    assert min(scores[CUE], scores["ReversedCue"], 4 + scores["NegatedCue"]) > 3.5, "chance is 2"


def test_a_returning_task_is_recovered_sooner_than_by_fine_tuning():
    options = CUE_STREAM | {"tasks": CONTRADICTORY[:2], "steps": 3 * 3072}
    hidden, _ = run_stream(**options)
    fine_tuned, _ = run_stream(**options, max_heads=1, retention="none")
    assert 4 * hidden.measure()["recovery_steps"] < fine_tuned.measure()["recovery_steps"]


def test_a_switch_to_an_equal_task_allocates_no_head():
    history, _ = run_stream(tasks=[CUE, "SameCue"], steps=3 * 3072, **CUE_STREAM)
    assert list_heads(history) == [[0]] * 3


@pytest.mark.parametrize(
    ("task", "steps"),
    [
        ("Blackjack-v1", 4000),
        ("Taxi-v3", 4000),
        ("MiniGrid-Dynamic-Obstacles-Random-5x5-v0", 10_000),
    ],
)
def test_a_stationary_task_with_rare_or_random_transitions_keeps_one_head(task, steps):
    history, _ = run_stream(tasks=[task], steps=steps, reuse=1)
    assert list_heads(history) == [[0]]


@pytest.mark.parametrize(
    ("task", "steps"),
    [
        ("tests.space_envs:NightfallEnv", 7000),
        pytest.param("Enduro", 20_000, marks=pytest.mark.slow),
    ],
)
def test_a_scene_that_follows_the_episodes_clock_allocates_no_head(task, steps):
    history, _ = run_stream(tasks=[task], steps=steps, reuse=1, batch_size=256)
    assert list_heads(history) == [[0]]


def test_heads_stay_within_their_limit():
    _, checkpoint = run_stream(tasks=CONTRADICTORY, max_heads=2, steps=3 * 3072, **CUE_STREAM)
    assert list(checkpoint.stream.specs) == ["head-0", "head-1"]


def test_a_told_agent_never_acts_with_another_tasks_head():
    options = {"task_labels": "given", "schedule": "random", "task_steps": 1024}
    history, _ = run_stream(tasks=CONTRADICTORY, **CUE_STREAM | options)
    assert list_heads(history) == [[CONTRADICTORY.index(visit.task)] for visit in history.visits]
    assert len(history.visits) == 6


def test_gravity_is_inferred_in_training_and_in_evaluation():
    tasks = ["CartPole-v1", "HeavyPole"]
    history, checkpoint = run_stream(tasks=tasks, define=DEFINITIONS, task_steps=4096)
    assert list_heads(history) == [[0], [0, 1], [1, 0], [0, 1]]
    for task in tasks:
        episodes = run_agent(checkpoint, task, 4)
        assert sum(one.inferred_steps for one in episodes) > 0.95 * sum(e.length for e in episodes)


def test_atari_games_are_detected_within_one_rollout():
    options = {"task_steps": 3072, "envs": 12, "reuse": 1, "batch_size": 192, "recall_steps": 400}
    history, checkpoint = run_stream(tasks=["Pong", "Freeway"], steps=6600, **options)
    assert list_heads(history) == [[0], [0, 1], [1, 0]]
    assert history.measure()["max_detection_delay"] == 16
    assert checkpoint.specs["Freeway"].action_count == 6 and len(checkpoint.stream.retention) == 3


def iterate_strings(root):
    """Yield every string that is reachable from `root` other than through code."""
    pending, seen = [root], set()
    while pending:
        one = pending.pop()
        if id(one) not in seen and not isinstance(one, type | ModuleType | FunctionType):
            seen.add(id(one))
            yield from [one] if isinstance(one, str) else []
            pending += [*gc.get_referents(one), *(one if isinstance(one, dict) else ())]


def test_no_name_of_a_task_reaches_the_learner_or_the_predictor():
    collector, trainer = make_stream(tasks=CONTRADICTORY[:2], steps=4096, **CUE_STREAM)
    train_stream(collector, trainer)
    assert any("Cue" in text for text in iterate_strings(trainer)), "the logs have them"
    for part in (trainer._stream, collector._client):
        assert not [text for text in iterate_strings(part) if "Cue" in text or "sequential" in text]


def test_the_learner_cannot_depend_on_the_tasks_to_come_or_the_time_of_a_switch():
    streams = (CONTRADICTORY[:2], 2048), (CONTRADICTORY, 5000)
    first, second = (
        run_stream(tasks=tasks, **CUE_STREAM | {"task_steps": steps, "steps": 2048})[1].stream
        for tasks, steps in streams
    )
    assert (first.settings, first.specs) == (second.settings, second.specs)
    np.testing.assert_equal((first.agent, first.statistics), (second.agent, second.statistics))


def test_a_switch_sets_no_flag_and_changes_no_space():
    collector, trainer = make_stream(tasks=["Acrobot-v1", "CartPole-v1"], task_steps=1024)
    before, after = (collector.collect(trainer.get_weights(), step) for step in (896, 1024))
    assert not before.is_reset.any() and (before.rewards == -1).all() and (after.rewards == 1).all()
    frames = after.frames.decompress()
    assert frames.shape == before.frames.decompress().shape and not frames[..., 4:].any()
    assert after.actions.max() == 2, "CartPole has two actions"


def test_a_stored_stream_resumes_with_its_beliefs_and_heads(tmp_path):
    options = CUE_STREAM | {"tasks": CONTRADICTORY[:2]}
    run_stream(steps=5120, **options)[1].save(tmp_path / "agent")
    stored = Checkpoint.load(tmp_path / "agent")
    restored = make_stream(stored, **options)[1].create_checkpoint().stream
    for part in ("agent", "optimiser", "retention", "statistics"):
        np.testing.assert_equal(getattr(restored, part), getattr(stored.stream, part))
    history, _ = run_stream(stored, **options)
    assert list_heads(history) == [[1], [1, 0], [0, 1]]


def test_a_run_that_stops_between_a_switch_and_its_first_update_resumes():
    options = CUE_STREAM | {"tasks": CONTRADICTORY[:2], "task_labels": "given", "task_steps": 1024}
    collector, trainer = make_stream(**options | {"steps": 2048})
    trainer.store_rollout(trainer.prepare_rollout(collector.collect(trainer.get_weights())))
    assert trainer.prepare_batch()
    trainer.update()
    trainer.announce_rollout(in_flight_count=8)
    trainer.prepare_batch()
    assert list(trainer.learner.agent.specs) == ["head-0", "head-1"]
    history, _ = run_stream(trainer.create_checkpoint(), **options | {"steps": 2048})
    assert list_heads(history) == [[0], [1]]


def test_a_stream_of_format_8_resumes():
    stored = load_agent_checkpoint(STORED / "format-8")
    options = stored.settings.model_dump(include={"tasks", "define", "task_steps", "recall_steps"})
    history, _ = run_stream(stored, steps=stored.counters.steps + 1024, **options)
    assert list_heads(history) == [[1, 0]]


@pytest.mark.parametrize(
    "options",
    [
        {"retention": "ewc", "fisher_states": 20},
        {"retention": "clear-original", "plasticity": "l2-init"},
        {"retention": "si", "loss": "ppo", "replay_steps": 256},
        {"core": "gru", "rollout_length": 8},
        {"heads": "shared"},
    ],
    ids=str,
)
def test_a_method_retains_the_other_head_without_its_env(options):
    changes = {"task_labels": "given", "task_steps": 1024, "steps": 3072}
    _, checkpoint = run_stream(tasks=CONTRADICTORY[:2], **CUE_STREAM | changes | options)
    assert any(array.any() for array in checkpoint.stream.retention.values())


def test_a_head_keeps_its_critics_while_it_is_idle():
    tasks = ["tests.space_envs:BoxEnv", "tests.space_envs:NarrowBoxEnv"]
    _, checkpoint = run_stream(tasks=tasks, task_labels="given", task_steps=1000, steps=1200)
    assert checkpoint.stream.objective["critic.tasks.head-0.output"].any()


@pytest.mark.parametrize("rule", ["what-how", "reptile"])
def test_algorithm_1_learns_and_only_what_how_changes_sigma(rule):
    options = {"update_rule": rule, "steps": 2048, "inner_steps": 2, "batch_size": 256}
    history, checkpoint = run_stream(tasks=[CUE], **CUE_STREAM | options)
    assert history.compute_final_scores()[CUE] > 3.2, "chance is 2"
    state = checkpoint.stream.optimiser
    assert (state["sigma"].std() > 1e-8) == (rule == "what-how")
    assert not np.array_equal(state["trunk.0.weight/meta_mean"], checkpoint.agent["trunk.0.weight"])


def test_reptile_clips_its_gradients():
    options = CUE_STREAM | {"update_rule": "reptile", "steps": 2048, "inner_rate": 30.0}
    with pytest.raises(DivergedError):
        run_stream(tasks=[CUE], max_gradient_norm=0, **options)
    history, _ = run_stream(tasks=[CUE], max_gradient_norm=1e-3, **options)
    assert history.compute_final_scores()[CUE] > 2.5, "chance is 2"


def test_act_tells_tasks_apart_by_the_reward(tmp_path):
    run_contradictory_stream()[1].save(tmp_path / "agent")
    agent, env, reward = ugp.load(tmp_path / "agent", seed=0), CueEnv(), None
    for task, flip, sign in (("ReversedCue", 1, 1), (CUE, 0, 1), ("NegatedCue", 0, -1)):
        for seed in range(8):
            observation, _ = env.reset(seed=seed)
            agent.reset(keep_belief=True)
            for _ in range(env.length):
                observation, reward, *_ = env.step(agent.act(observation, reward=reward) ^ flip)
                reward *= sign
        assert agent.task == task
    with pytest.raises(ugp.BadInputError, match="reward must be a finite number, got nan"):
        agent.act(observation, reward=float("nan"))


def test_an_agent_of_padded_tasks_acts_is_evaluated_and_is_continued(tmp_path):
    tasks = ["CartPole-v1", "Acrobot-v1"]
    _, checkpoint = run_stream(tasks=tasks, task_labels="given", task_steps=1000, steps=2000)
    checkpoint.save(tmp_path / "agent")
    agent = ugp.load(tmp_path / "agent", seed=0)
    assert {agent.act(np.float32(row)) for row in np.eye(4).repeat(20, 0)} <= {0, 1}
    assert fmean(one.score for one in run_agent(checkpoint, tasks[0], 2)) > 8
    continued = train(*make_continued_pair(checkpoint, tasks=tasks[:1], steps=256)).checkpoint
    assert continued.specs == checkpoint.specs and continued.stream is None
