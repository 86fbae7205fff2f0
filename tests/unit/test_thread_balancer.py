"""The learner's thread count, under a simulated clock."""

import pytest
import torch

from ugp.runtime.thread_balancer import ThreadBalancer


def run_updates(seconds_by_threads, available_cores, warm_up_count=0):
    now, counts = [0.0], []
    balancer = ThreadBalancer(1, lambda: now[0])
    for cores in available_cores:
        with balancer.use_idle_cores(cores) as threads:
            assert torch.get_num_threads() == threads
            now[0] += seconds_by_threads[threads] + 5 * (counts.count(threads) < warm_up_count)
        counts.append(threads)
    torch.set_num_threads(1)
    return counts


def test_the_learner_returns_the_cores_that_actors_need():
    assert run_updates({1: 1.0, 2: 0.6}, [1, 2, 2, 0, 1, 2]) == [1, 2, 2, 1, 1, 2]


@pytest.mark.parametrize(("parallel_seconds", "faster"), [(0.6, 2), (3.0, 1)])
def test_the_slower_thread_count_is_only_probed(parallel_seconds, faster):
    counts = run_updates({1: 1.0, 2: parallel_seconds}, [2] * 320)
    assert 300 < counts.count(faster) < 315


def test_slow_first_updates_do_not_rule_out_a_thread_count():
    assert run_updates({1: 1.0, 2: 0.6}, [2] * 20, warm_up_count=2)[-10:] == [2] * 10
