"""Running jobs as Ray tasks, with timeouts and retries, and collecting the items they yield."""

import logging
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from ugp.errors import FailedError
from ugp.runtime.capacity import create_worker_selector
from ugp.runtime.clock import get_active_time
from ugp.runtime.cluster import get_application_error
from ugp.runtime.interrupts import StopEvent, wait_or_stop
from ugp.runtime.process import prepare_process
from ugp_envs import user_code

logger = logging.getLogger(__name__)

Job = tuple[Any, ...]  # a function that returns an iterable, then its arguments

MAX_ATTEMPTS = 5
_REQUEUE_SECONDS = 120
_POLL_SECONDS = 1


class JobLostError(FailedError):
    """A job timed out or lost its worker, and is not retried again."""


@dataclass(eq=False)
class _Task[Key]:
    key: Key
    job: Job
    timeout: float
    node_id: str | None = None
    items: list[Any] = field(default_factory=list)
    failure_count: int = 0
    has_started: bool = False
    deadline: float = 0.0


class TaskPool[Key: Hashable]:
    """Runs each key's jobs, reserving `cpus` for each job.

    A job that loses its worker, or yields nothing for `timeout` seconds once it has started, is
    restarted without its earlier items. A job may yield None as a heartbeat. `errors` maps a key to
    the first exception of its jobs, or to a `JobLostError` after `MAX_ATTEMPTS` attempts.
    With `max_concurrency=None`, the number of concurrent jobs follows the cluster's core count.
    """

    def __init__(
        self,
        jobs: Mapping[Key, Iterable[Job]],
        *,
        cpus: int,
        timeout: float,
        max_concurrency: int | None = None,
    ) -> None:
        import ray

        # Ray's own retry would resume the stream after the items that were already read.
        self._remote_function: Any = ray.remote(num_cpus=cpus, max_retries=0)(_run_job)
        self._worker_selector = create_worker_selector(ray.nodes())
        self._cpus, self._max_concurrency = cpus, max_concurrency
        self._code = user_code.build_bundle()
        self._tasks = {key: [_Task(key, job, timeout) for job in jobs[key]] for key in jobs}
        self._pending = deque(task for tasks in self._tasks.values() for task in tasks)
        self._running: dict[Any, _Task[Key]] = {}
        self.errors: dict[Key, Exception] = {}

    @property
    def results(self) -> dict[Key, list[Any]]:
        """The items received so far for each key, in the order of its jobs."""
        return {
            key: [item for task in tasks for item in task.items]
            for key, tasks in self._tasks.items()
        }

    def share_argument(self, value: Any) -> Any:
        """Return a job argument that stands for `value`, and that each node fetches once."""
        import ray

        return ray.put(value)

    def submit_to_node(self, key: Key, job: Job, node_id: str, timeout: float) -> None:
        """Start `job` on `node_id` now. It is not retried, because its node may be the fault."""
        self._tasks[key] = [task := _Task(key, job, timeout, node_id)]
        self._launch_task(task)

    def pop_ended(self) -> list[tuple[Key, list[Any], Exception | None]]:
        """Remove the keys whose jobs have all ended. Return them with their items and error."""
        active_keys = {task.key for task in (*self._pending, *self._running.values())}
        ended = {key: items for key, items in self.results.items() if key not in active_keys}
        for key in ended:
            del self._tasks[key]
        return [(key, items, self.errors.pop(key, None)) for key, items in ended.items()]

    def advance(self, seconds: float) -> bool:
        """Collect items, waiting up to `seconds` for the first. Return whether all jobs ended."""
        import ray

        end_time = get_active_time() + seconds
        self._launch_pending()
        while self._running:
            wait_seconds = min(max(0, end_time - get_active_time()), _POLL_SECONDS)
            ready: list[Any] = ray.wait(list(self._running), timeout=wait_seconds)[0]
            if ready:
                self._receive_item(ready[0])
                end_time = 0
            self._cancel_expired()
            if not ready or ready[0] not in self._running:
                self._launch_pending()
            if not ready and get_active_time() >= end_time:
                break
        return not self._running

    def finish(self, stop: StopEvent) -> dict[Key, list[Any]]:
        """Wait for every job and return `results`, or raise `Interrupted` once `stop` is set."""
        with closing(self):
            wait_or_stop(self.advance, stop)
        return self.results

    def close(self) -> None:
        """Cancel the jobs that have not ended."""
        import ray

        self._pending.clear()
        while self._running:
            ray.cancel(self._running.popitem()[0], force=True)

    def _launch_pending(self) -> None:
        import ray

        if not self._pending:
            return
        limit = self._max_concurrency or ray.cluster_resources().get("CPU", 0) // max(1, self._cpus)
        while self._pending and len(self._running) < max(1, limit):
            self._launch_task(self._pending.popleft())

    def _launch_task(self, task: _Task[Key]) -> None:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        function = self._remote_function.options(
            scheduling_strategy=(
                NodeAffinitySchedulingStrategy(task.node_id, False) if task.node_id else "SPREAD"
            ),
            label_selector=None if task.node_id else self._worker_selector,
        )
        task.has_started, task.deadline = False, get_active_time() + _REQUEUE_SECONDS
        self._running[function.remote(self._code, *task.job)] = task

    def _receive_item(self, stream: Any) -> None:
        import ray

        task = self._running[stream]
        try:
            item = ray.get(next(stream))
        except StopIteration:
            del self._running[stream]
        except ray.exceptions.RayError as error:
            del self._running[stream]
            if isinstance(cause := get_application_error(error), Exception):
                self.errors.setdefault(task.key, cause)
            else:
                self._retry_task(task, f"lost its worker ({type(error).__name__})")
        else:
            task.has_started, task.deadline = True, get_active_time() + task.timeout
            if item is not None:
                task.items.append(item)

    def _cancel_expired(self) -> None:
        import ray

        now = get_active_time()
        for stream, task in list(self._running.items()):
            if now > task.deadline and not ray.wait([stream], timeout=0)[0]:
                del self._running[stream]
                ray.cancel(stream, force=True)
                if task.has_started:
                    self._retry_task(task, f"timed out after {task.timeout:g} s")
                else:  # still queued, or assigned to a worker that hung before the job began
                    self._launch_task(task)

    def _retry_task(self, task: _Task[Key], reason: str) -> None:
        task.items.clear()
        task.failure_count += 1
        if task.node_id:
            self.errors[task.key] = JobLostError(reason)
        elif task.failure_count < MAX_ATTEMPTS:
            logger.warning(f"A job for {task.key} {reason}; retrying it.")
            self._pending.appendleft(task)
        else:
            message = f"a job for {task.key} failed {MAX_ATTEMPTS} times; the last attempt {reason}"
            self.errors.setdefault(task.key, JobLostError(message))


def _run_job(
    code: user_code.CodeBundle, function: Callable[..., Iterable[Any]], *arguments: Any
) -> Iterator[Any]:
    prepare_process(code)
    yield None  # starts the timeout
    for item in function(*arguments):  # noqa: UP028 (`yield from` would forward Ray's `send`)
        yield item
