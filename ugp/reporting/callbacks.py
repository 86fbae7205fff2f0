"""Passing a run's metrics to the user's callbacks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np


@dataclass(frozen=True)
class MetricsEvent:
    """One TensorBoard point: `metrics` by tag, at `step` of the run in `run_dir`."""

    run_dir: Path
    step: int
    metrics: Mapping[str, float]


Callback = Callable[[MetricsEvent], object]  # returns True to stop the run
MetricsListener = Callable[[int, Mapping[str, float]], None]


class CallbackDispatcher:
    """A `MetricsListener`. It calls `request_stop` when a callback returns True or raises.

    The exception is kept in `error`, so that the run can save before it is raised.
    """

    def __init__(
        self, callbacks: Sequence[Callback], run_dir: Path, request_stop: Callable[[], None]
    ) -> None:
        self._callbacks, self._run_dir, self._request_stop = callbacks, run_dir, request_stop
        self.error: Exception | None = None

    def __call__(self, step: int, metrics: Mapping[str, float]) -> None:
        for callback in () if self.error else self._callbacks:
            try:
                # Logging clients return other truthy objects, such as futures.
                result = callback(MetricsEvent(self._run_dir, step, dict(metrics)))
                should_stop = isinstance(result, bool | np.bool_) and bool(result)
            except Exception as error:
                self.error, should_stop = error, True
            if should_stop:
                self._request_stop()
