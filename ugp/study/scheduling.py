"""Running a study's work items concurrently, each after its dependency has succeeded."""

import logging
import queue
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from copy import copy
from dataclasses import dataclass, field, replace

from ugp.errors import BadInputError, FailedError
from ugp.reporting.progress import Display
from ugp.runtime.capacity import Capacity
from ugp.runtime.interrupts import StopEvent

logger = logging.getLogger(__name__)

_current_work_name: ContextVar[str | None] = ContextVar("current_work_name", default=None)


@dataclass(eq=False, kw_only=True)
class WorkItem:
    """A work item. It is also the `Display` that receives its own progress."""

    name: str
    function: Callable[[Capacity, Display], object]
    cost: float  # in any unit that all items share
    memory: int = 0
    max_cores: int = 2**31
    dependency: "WorkItem | None" = None
    progress: float = 0.0
    error: str | None = field(default=None, init=False)

    def show(self, progress: float, status: str, scores: Mapping[str, float]) -> None:
        self.progress = progress


def run_work_items(
    work_items: Sequence[WorkItem], capacity: Capacity, display: Display, stop: StopEvent
) -> None:
    """Run `work_items` in order on shares of `capacity`, and set the `error` of those that fail.

    The shares are recomputed when nodes join or leave. Nothing starts once `stop` is set.
    """
    pending, shares = list(work_items), dict[WorkItem, Capacity]()
    finished: queue.Queue[WorkItem] = queue.Queue()
    run_memory, total_cost = (
        max(work.memory for work in work_items),
        sum(work.cost for work in work_items),
    )
    with _filter_work_logs():
        while shares or (pending and not stop.is_set()):
            previous, capacity = capacity, capacity.get_current()
            slot_count = capacity.get_max_concurrent_runs(run_memory)
            unfinished = {*pending, *shares}
            ready = [
                work for work in pending if work.dependency not in unfinished and not stop.is_set()
            ]
            ready = ready[: max(0, slot_count - len(shares))]
            if capacity != previous and shares:
                shares.update(_resize_shares(shares, capacity, len(ready), slot_count))
            free_cores = max(0, capacity.cores - sum(share.cores for share in shares.values()))
            for work in ready[:free_cores]:
                pending.remove(work)
                cores = min(max(1, free_cores // len(ready)), work.max_cores)
                shares[work] = capacity.create_share(cores, run_count=slot_count)
                threading.Thread(
                    target=_run_work, args=(work, shares, finished), daemon=True
                ).start()
            try:
                del shares[work := finished.get(timeout=0.5)]
                if work.error:
                    logger.warning(f"Failed: {work.name}: {work.error}")
                elif not stop.is_set():
                    logger.info(f"Done: {work.name}")
            except queue.Empty:
                pass
            finished_count = len(work_items) - len(pending) - len(shares)
            status = ", ".join(f"{work.name} {work.progress:.0%}" for work in list(shares)[:3])
            progress = sum(work.cost * work.progress for work in work_items) / total_cost
            display.show(progress, f"{finished_count} of {len(work_items)} done  {status}", {})


def _resize_shares(
    shares: Mapping[WorkItem, Capacity], capacity: Capacity, ready_count: int, slot_count: int
) -> dict[WorkItem, Capacity]:
    """Divide `capacity` evenly among the running items and `ready_count` new ones."""
    cores, resized = max(1, capacity.cores // (len(shares) + ready_count)), {}
    for index, work in enumerate(shares):
        share = capacity.create_share(min(cores, work.max_cores), run_count=slot_count)
        resized[work] = share if index < slot_count else replace(share, gpus=0)
    return resized


def _run_work(
    work: WorkItem, shares: Mapping[WorkItem, Capacity], finished: queue.Queue[WorkItem]
) -> None:
    _current_work_name.set(work.name)
    try:
        if work.dependency and work.dependency.error:
            raise FailedError(f"its dependency {work.dependency.name} failed")
        work.function(replace(shares[work], read_current=lambda: shares[work]), work)
    except (BadInputError, FailedError, OSError) as error:
        work.error = str(error)
    except Exception as error:
        work.error = f"{type(error).__name__}: {error}"
    except KeyboardInterrupt:
        pass  # the main thread has received the signal too
    finally:
        work.progress = 1
        finished.put(work)


@contextmanager
def _filter_work_logs() -> Iterator[None]:
    """Filter the handlers, because a logger's filters skip the records of its descendants."""
    handlers = [*logging.getLogger("ugp").handlers, *logging.getLogger().handlers]
    for handler in handlers:
        handler.addFilter(_label_record)
    try:
        yield
    finally:
        for handler in handlers:
            handler.removeFilter(_label_record)


def _label_record(record: logging.LogRecord) -> logging.LogRecord | bool:
    """Prefix a work item's warnings with its name, and drop its records below WARNING."""
    if (name := _current_work_name.get()) is None:
        return True
    labelled = copy(record)
    labelled.msg, labelled.args = f"{name}: {record.getMessage()}", None
    return record.levelno >= logging.WARNING and labelled
