"""`TaskPool` on a real Ray cluster."""

import os
import signal
import time

import pytest

from ugp.runtime.cluster import connect_cluster
from ugp.runtime.interrupts import StopEvent
from ugp.runtime.task_pool import MAX_ATTEMPTS, JobLostError, TaskPool


@pytest.fixture(scope="module")
def capacity():
    with connect_cluster() as capacity:
        yield capacity


def yield_with_heartbeats(items, interval=0.0):
    for item in items:
        time.sleep(interval)
        yield None
        yield item


def raise_key_error():
    raise KeyError("no such level")


def fail_first_attempts(counter_path, failure_count, signal_number):
    with counter_path.open("a") as file:
        file.write("x")
    attempt = len(counter_path.read_text())
    yield attempt
    if attempt <= failure_count:
        time.sleep(0.2)  # so that the driver receives the item
        os.kill(os.getpid(), signal_number)
    yield "done"


def test_items_are_in_job_order_and_an_exception_affects_only_its_key(capacity):
    jobs = {
        "a": [(yield_with_heartbeats, [0, 1], 0.3), (yield_with_heartbeats, [2])],
        "b": [(raise_key_error,)],
        "c": [],
    }
    pool = TaskPool(jobs, cpus=0, timeout=60, max_concurrency=2)
    assert pool.finish(StopEvent()) == {"a": [0, 1, 2], "b": [], "c": []}
    assert list(pool.errors) == ["b"] and type(pool.errors["b"]) is KeyError


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_dead_or_hung_job_is_retried_without_its_earlier_items(capacity, tmp_path, signal_number):
    job = fail_first_attempts, tmp_path / "attempts", 1, signal_number
    pool = TaskPool({"a": [job]}, cpus=capacity.cores, timeout=3)
    assert pool.finish(StopEvent()) == {"a": [2, "done"]} and not pool.errors


def test_a_persistent_failure_ends_in_errors(capacity, tmp_path):
    job = fail_first_attempts, tmp_path / "attempts", 100, signal.SIGKILL
    pool = TaskPool({"a": [job]}, cpus=1, timeout=60)
    assert pool.finish(StopEvent()) == {"a": []}
    assert isinstance(pool.errors["a"], JobLostError)
    assert len((tmp_path / "attempts").read_text()) == MAX_ATTEMPTS


def test_neither_queueing_nor_a_long_job_with_heartbeats_times_out(capacity, monkeypatch):
    monkeypatch.setattr("ugp.runtime.task_pool.MAX_ATTEMPTS", 1)
    job = yield_with_heartbeats, range(8), 0.5
    pool = TaskPool({"a": [job], "b": [job]}, cpus=capacity.cores, timeout=3, max_concurrency=2)
    assert pool.finish(StopEvent()) == {"a": list(range(8)), "b": list(range(8))}
    assert not pool.errors
