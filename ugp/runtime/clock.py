"""The clock that every timeout of the runtime is measured on."""

import threading
import time
from collections.abc import Callable

Clock = Callable[[], float]

MAX_TICK_SECONDS = 2.0


class ActiveClock:
    """A monotonic clock that advances by at most `MAX_TICK_SECONDS` between two readings.

    Every wait loop reads it at least once a second. A longer gap means that the process was
    suspended (Ctrl-Z) or blocked, and is no evidence that the awaited peer hangs.
    """

    def __init__(self, source: Clock = time.monotonic) -> None:
        self._source, self._lock = source, threading.Lock()
        self._last_reading, self._seconds = source(), 0.0

    def __call__(self) -> float:
        with self._lock:
            previous, self._last_reading = self._last_reading, self._source()
            self._seconds += min(self._last_reading - previous, MAX_TICK_SECONDS)
            return self._seconds


get_active_time: Clock = ActiveClock()


class IntervalTimer:
    """Rate-limits a periodic action. The first period ends after `delay` seconds."""

    def __init__(self, seconds: float, clock: Clock = get_active_time, delay: float = 0) -> None:
        self._seconds, self._clock, self._due_time = seconds, clock, clock() + delay

    def poll(self) -> bool:
        """Return whether a period has ended, and if so start the next."""
        if is_due := (now := self._clock()) >= self._due_time:
            self._due_time = now + self._seconds
        return is_due
