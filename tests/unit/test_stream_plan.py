"""The settings, schedule, spaces and metrics of streams."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.learners import make_settings
from ugp.config.fingerprint import select_learning_settings
from ugp.config.resolution import resolve_continuation
from ugp.config.streams import TaskSchedule
from ugp.storage.records import EpisodeRecord, StreamRecord
from ugp.study.stream_metrics import StreamHistory
from ugp_envs.padding import pad_specs, unpad_action
from ugp_envs.spec import TaskSpec

GAMES = ["Pong", "Breakout", "Qbert"]


def test_a_stream_visits_each_task_twice_at_a_constant_learning_rate():
    settings = make_settings(tasks=GAMES, schedule="Sequential", task_steps="50k")
    assert (settings.steps, settings.cooldown, settings.has_retention) == (300_000, 0, True)
    schedule = TaskSchedule(settings)
    visits = map(schedule.get_visit, (0, 49_999, 50_000, 150_000, 300_016))
    assert [schedule.get_task(visit) for visit in visits] == [GAMES[i] for i in (0, 0, 1, 0, 2)]


@given(seed=st.integers(0, 1000))
def test_a_random_schedule_always_switches_and_does_not_depend_on_how_it_is_read(seed):
    settings = make_settings(tasks=GAMES, schedule="random", seed=seed)
    forward, backward = TaskSchedule(settings), TaskSchedule(settings)
    tasks = [forward.get_task(visit) for visit in range(60)]
    assert tasks[::-1] == [backward.get_task(visit) for visit in reversed(range(60))]
    assert set(tasks) == set(GAMES) and all(a != b for a, b in pairwise(tasks))


def test_the_order_of_tasks_identifies_a_stream_and_is_not_inherited():
    first, second = (make_settings(tasks=t, schedule="random") for t in (GAMES, GAMES[::-1]))
    assert select_learning_settings(first) != select_learning_settings(second)
    specs = dict.fromkeys(GAMES, TaskSpec(6))
    continued = resolve_continuation({"source": "run", "tasks": ("Hero",)}, first, specs)
    assert (continued.schedule, continued.cooldown) == ("joint", 0.3)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--task-labels hidden", "task_labels needs --schedule"),
        ("--task-steps 5k", "task_steps needs --schedule"),
        ("--schedule sequential --task-steps 10", "task_steps"),
        ("--schedule random --task-labels hidden --task-steps 4k --envs 32", "at least 8,192"),
        ("--schedule random --tasks Taxi-v3 --task-steps 3k", "lower replay_steps"),
        ("--schedule random --retention packnet", "must know in advance"),
        ("--schedule random --tasks Pong CartPole-v1", "spaces of one kind"),
        ("--schedule random --update-rule what_how", "needs hidden task labels"),
        ("--update-rule reptile --tasks Pendulum-v1", "a loss other than sac"),
    ],
)
def test_unsupported_streams_are_refused(refusal, flags, expected):
    assert expected in refusal(f"train {flags}")


def test_padding_gives_equal_spaces_and_valid_actions():
    padded = pad_specs({"small": TaskSpec(2, 6), "large": TaskSpec(3, 4)})
    assert [spec[:2] for spec in padded.values()] == [(3, 6)] * 2
    assert padded["small"].unpadded == TaskSpec(2, 6)
    assert [unpad_action(padded["small"], action) for action in range(3)] == [0, 1, 0]
    assert pad_specs(padded) == padded


def test_metrics_of_a_worked_example():
    """Two envs. B is detected after 40 steps, with a false alarm, and A is missed at its return."""
    rows = [("A", 0, 0, 0), ("B", 1000, 1, 0), ("B", 1080, 1, 1), ("B", 1900, 1, 2)]
    rows += [("A", 2000, 2, 2)]
    scores = [("A", 10)] * 100 + [("B", 3)] * 100 + [("A", 0)] * 30 + [("A", 10)] * 70
    episodes = [EpisodeRecord(t, 10 * i, 0, score, 5) for i, (t, score) in enumerate(scores, 1)]
    history = StreamHistory([StreamRecord(*row) for row in rows], episodes, 3000, 2)
    assert history.compute_final_scores() == {"A": 10, "B": 3}
    assert history.measure() == {
        "inferred_fraction": pytest.approx(1820 / 3000),
        "head_count": 3,
        "false_alarms": 1,
        "missed_switches": 1,
        "detection_delay": 40,
        "max_detection_delay": 40,
        # Episodes 28 to 47 of the return average 9, and episode 38 starts after 380 steps.
        "recovery_steps": 380,
        "unrecovered_visits": 0,
    }
