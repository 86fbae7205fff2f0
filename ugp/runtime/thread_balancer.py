"""Raising the thread count of a learner on a CPU while actors are blocked."""

from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ugp.runtime.clock import Clock

_WINDOW = 3  # the first two updates at a thread count also initialise kernels
_PROBE_INTERVAL = 32


class ThreadBalancer:
    """Sets each update's thread count to at least `min_threads`.

    More threads are slower for a small network, or when another process takes the idle cores. So
    both choices are timed, and the slower one is retried only every `_PROBE_INTERVAL` updates.
    """

    def __init__(self, min_threads: int, clock: Clock) -> None:
        self._min_threads, self._clock = min_threads, clock
        self._durations: dict[int, deque[float]] = defaultdict(lambda: deque(maxlen=_WINDOW))
        self._choice_count = 0

    @contextmanager
    def use_idle_cores(self, available_cores: int) -> Iterator[int]:
        """Time the update in the block. Yields its thread count."""
        threads = self._select_thread_count(available_cores)
        if threads != torch.get_num_threads():
            torch.set_num_threads(threads)
        start = self._clock()
        yield threads
        self._durations[threads].append(self._clock() - start)

    def _estimate_seconds(self, threads: int) -> float:
        """Return 0 for a thread count that needs more timings."""
        durations = self._durations[threads]
        return min(durations) if len(durations) == _WINDOW else 0

    def _select_thread_count(self, available_cores: int) -> int:
        if available_cores <= self._min_threads:
            return self._min_threads
        self._choice_count += 1
        candidates = available_cores, self._min_threads
        faster, slower = sorted(candidates, key=self._estimate_seconds)
        return faster if self._choice_count % _PROBE_INTERVAL else slower
