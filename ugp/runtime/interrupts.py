"""Converting SIGINT and SIGTERM into a request to stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Interrupted(KeyboardInterrupt):
    """A signal ended the command."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal.Signals(signal_number).name)
        self.exit_status = 128 + signal_number


class StopEvent(threading.Event):
    """Set when the command must stop. `signals` lists the signal numbers received so far."""

    def __init__(self) -> None:
        super().__init__()
        self.signals: list[int] = []

    def raise_if_set(self) -> None:
        if self.is_set():
            raise Interrupted(self.signals[0] if self.signals else signal.SIGINT)


def wait_or_stop(advance: Callable[[float], bool], stop: StopEvent) -> None:
    """Call `advance(seconds)` until it returns true. Raise `Interrupted` once `stop` is set."""
    while not advance(0.5):
        stop.raise_if_set()


@contextmanager
def defer_interrupts(stop: StopEvent) -> Iterator[None]:
    """Set `stop` on a signal during the block, and raise `Interrupted` after the block.

    Only the main thread receives signals, so other threads pass the main thread's `stop`.
    """

    def handle_signal(signal_number: int, frame: FrameType | None) -> None:
        stop.signals.append(signal_number)
        stop.set()
        # `timeout` and `make` deliver one signal twice, so only a third forces an exit.
        if len(stop.signals) > 2:
            raise Interrupted(signal_number)

    signals = _SIGNALS if threading.current_thread() is threading.main_thread() else ()
    previous_handlers = {signum: signal.signal(signum, handle_signal) for signum in signals}
    try:
        yield
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
    stop.raise_if_set()
