"""Dividing a cluster among the runs of a study."""

import logging
import threading
from dataclasses import replace
from unittest.mock import Mock

import pytest

from benchmarks.processes import wait_until
from ugp.runtime.capacity import Capacity
from ugp.runtime.interrupts import StopEvent
from ugp.study.scheduling import WorkItem, run_work_items


def run_works(work_items, capacity):
    run_work_items(work_items, capacity, Mock(), StopEvent())
    return {work.name: work.error for work in work_items if work.error}


@pytest.mark.parametrize(("cores", "memory", "concurrency"), [(1, 10, 1), (3, 10, 3), (8, 2, 2)])
def test_works_run_within_the_capacity_and_after_their_dependency(cores, memory, concurrency):
    shares, samples, order, lock = {}, [], [], threading.Lock()

    def create_work(name, dependency=None):
        def run_work(share, _):
            with lock:
                shares[name] = share.cores
                samples.append((len(shares), sum(shares.values())))
            wait_until(lambda: len(samples) >= concurrency, 10)
            with lock:
                del shares[name]
                order.append(name)
            if name == "bad":
                raise ValueError("no")

        return WorkItem(name=name, function=run_work, cost=1, memory=1, dependency=dependency)

    root, bad = create_work("root"), create_work("bad")
    work_items = [root, create_work("child", root), bad, create_work("orphan", bad)]
    capacity = Capacity(cores=cores, learner_node_cores=cores, gpus=0, memory=memory)
    errors = run_works([*work_items, create_work("a"), create_work("b")], capacity)
    assert sorted(order) == ["a", "b", "bad", "child", "root"]
    assert order.index("root") < order.index("child")
    assert tuple(map(max, zip(*samples, strict=True))) == (concurrency, cores)
    assert errors == {"bad": "ValueError: no", "orphan": "its dependency bad failed"}


@pytest.mark.parametrize(
    ("cores", "gpus", "run_count", "share"), [(16, 1, 4, 0.25), (3, 2, 3, 0.5)]
)
def test_gpu_shares_fit_on_the_devices(cores, gpus, run_count, share):
    capacity = Capacity(cores=cores, learner_node_cores=cores, gpus=gpus)
    assert capacity.get_max_concurrent_runs(run_memory=1) == run_count
    assert capacity.create_share(1, run_count=run_count).gpus == share


@pytest.mark.parametrize(
    ("first_cores", "work_count", "gpus", "expected"),
    [(1, 3, 0, [(15, 0)] * 3), (1, 3, 1, [(15, 0.25)] * 3), (5, 5, 1, [(9, 0.25)] * 4 + [(9, 0)])],
)
def test_running_and_pending_works_share_late_nodes(first_cores, work_count, gpus, expected):
    capacities = [Capacity(cores=first_cores, learner_node_cores=first_cores, gpus=0)]
    final_shares, barrier = {}, threading.Barrier(work_count, timeout=10)

    def run_work(share, work):
        capacities.append(Capacity(cores=45, learner_node_cores=15, gpus=gpus))
        wait_until(lambda: share.get_current().cores > 1, 10)
        final_shares[work] = share.get_current().cores, share.get_current().gpus
        barrier.wait()

    work_items = [
        WorkItem(name=str(index), function=run_work, cost=1) for index in range(work_count)
    ]
    assert not run_works(work_items, replace(capacities[0], read_current=lambda: capacities[-1]))
    assert [final_shares[work] for work in work_items] == expected


def test_a_runs_warnings_are_labelled_and_its_info_lines_dropped(caplog, monkeypatch):
    def run_work(share, display):
        logging.getLogger("ugp.runtime.driver").info("Training on Catch")
        logging.getLogger("ugp.runtime.actor_pool").warning("Actor %d died", 3)

    monkeypatch.setattr(logging.getLogger("ugp"), "handlers", [caplog.handler])
    monkeypatch.setattr(logging.getLogger("ugp"), "propagate", False)
    with caplog.at_level(logging.INFO, "ugp"):
        capacity = Capacity(cores=1, learner_node_cores=1, gpus=0)
        run_works([WorkItem(name="A (seed 0)", function=run_work, cost=1)], capacity)
    assert caplog.messages == ["A (seed 0): Actor 3 died", "Done: A (seed 0)"]
    assert not caplog.handler.filters
