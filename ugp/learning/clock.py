"""The clock that measures training time, for `counters.seconds` and the `minutes` budget."""

import threading
import time

_HEARTBEAT_SECONDS = 1.0
_SUSPENSION_SECONDS = 10.0


class TrainingClock:
    """Accumulates the wall time between `resume` and `pause`, less any process suspension.

    A heartbeat thread samples the time every second, also during a slow update or a wait for a
    slow env. An interval of over 10 s with no sample and under 10 s of CPU time is a suspension
    (SIGSTOP). The CPU time tells it from a long computation that holds the GIL.
    """

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._lock = threading.Lock()
        self._stop_heartbeat: threading.Event | None = None  # None while paused
        self._wall_time = self._cpu_time = 0.0

    def resume(self) -> None:
        if self._stop_heartbeat is None:
            self.read_seconds()
            self._stop_heartbeat = stop = threading.Event()
            threading.Thread(target=self._run_heartbeat, args=(stop,), daemon=True).start()

    def pause(self) -> None:
        if self._stop_heartbeat is not None:
            self.read_seconds()
            self._stop_heartbeat.set()
            self._stop_heartbeat = None

    def read_seconds(self) -> float:
        """Sample the time, and return the total that has been charged."""
        with self._lock:
            wall_time, cpu_time = time.monotonic(), time.process_time()
            elapsed, cpu_elapsed = wall_time - self._wall_time, cpu_time - self._cpu_time
            was_suspended = elapsed > _SUSPENSION_SECONDS and cpu_elapsed < _SUSPENSION_SECONDS
            if self._stop_heartbeat is not None and not was_suspended:
                self._seconds += elapsed
            self._wall_time, self._cpu_time = wall_time, cpu_time
            return self._seconds

    def _run_heartbeat(self, stop: threading.Event) -> None:
        while not stop.wait(_HEARTBEAT_SECONDS):
            self.read_seconds()
