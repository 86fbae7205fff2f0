"""The training clock, with simulated wall time and CPU time."""

import threading

import pytest

from ugp.learning import clock as clock_module
from ugp.learning.clock import TrainingClock


class FakeTime:
    def __init__(self):
        self.wall_time, self.cpu_time, self.sampled = 1000.0, 0.0, threading.Event()

    def monotonic(self):
        wall_time = self.wall_time
        self.sampled.set()
        return wall_time

    def process_time(self):
        return self.cpu_time


@pytest.fixture
def fake_time(monkeypatch):
    monkeypatch.setattr(clock_module, "time", fake := FakeTime())
    monkeypatch.setattr(clock_module, "_HEARTBEAT_SECONDS", 3600)
    return fake


@pytest.fixture
def clock(fake_time):
    yield (clock := TrainingClock(100))
    clock.pause()


def test_only_time_between_resume_and_pause_is_charged(fake_time, clock):
    for call, seconds in (
        (clock.resume, 1),
        (clock.pause, 2),
        (clock.resume, 4),
        (clock.resume, 8),
    ):
        fake_time.wall_time += seconds
        call()
    assert clock.read_seconds() == 100 + 2 + 8


@pytest.mark.parametrize(("cpu_seconds", "expected"), [(0.1, 0), (110, 120)])
def test_a_long_gap_is_charged_only_if_the_process_computed(
    fake_time, clock, cpu_seconds, expected
):
    clock.resume()
    fake_time.cpu_time += cpu_seconds
    fake_time.wall_time += 120
    assert clock.read_seconds() == 100 + expected


def test_a_long_wait_is_charged_through_the_heartbeat(fake_time, clock, monkeypatch):
    monkeypatch.setattr(clock_module, "_HEARTBEAT_SECONDS", 0.001)
    clock.resume()
    for _ in range(6):
        fake_time.wall_time += 5
        for _ in range(2):  # the first sample may predate the increment
            fake_time.sampled.clear()
            assert fake_time.sampled.wait(timeout=60)
    assert clock.read_seconds() == 130
