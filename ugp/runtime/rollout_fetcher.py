"""The learner's thread that requests rollouts from actors, and detects actor failures."""

import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import ray

from ugp.data.rollout import Rollout
from ugp.runtime.clock import Clock, IntervalTimer, get_active_time
from ugp.runtime.failures import ActorFailure

_POLL_SECONDS, _PAUSED_POLL_SECONDS = 0.2, 0.01
_MAX_SLOWDOWN = 5  # an actor never times out within this multiple of its longest rollout


@dataclass
class RolloutSource:
    """The learner's record of an actor."""

    actor_id: int
    handle: Any
    node_id: str
    has_local_predictor: bool = True
    weights_version: int = -1
    request_time: float = 0.0
    max_rollout_seconds: float = 0.0


class PublishedWeights(NamedTuple):
    version: int
    object_ref: Any


class Stream(Protocol):
    """Dates each request, and pauses the actors until they can act with the right head."""

    @property
    def required_version(self) -> float: ...

    def announce_rollout(self, in_flight_count: int) -> int: ...


class RolloutFetcher:
    """Requests an actor's next rollout once its last is queued, so a full queue is backpressure."""

    allows_stale_weights = True

    def __init__(
        self,
        prepare_rollout: Callable[[Rollout], Any],
        timeout: float,
        clock: Clock = get_active_time,
    ) -> None:
        self._prepare_rollout = prepare_rollout
        self.rollouts: queue.Queue[Any] = queue.Queue()  # prepared rollouts, or an exception
        self.new_sources: queue.SimpleQueue[RolloutSource] = queue.SimpleQueue()
        self.failures: queue.SimpleQueue[ActorFailure] = queue.SimpleQueue()
        self.latest_weights: PublishedWeights | None = None  # for local predictors
        self.stream: Stream | None = None
        self.acting_version = -1  # in a stream, a version that every predictor has or will get
        self._paused: list[RolloutSource] = []
        self._timeout, self._clock, self._timeout_check = timeout, clock, IntervalTimer(1, clock)
        self._node_id = ray.get_runtime_context().get_node_id()
        self._pending: dict[Any, RolloutSource] = {}
        self._weights_by_node: dict[str, PublishedWeights] = {}

    def start(self) -> None:
        threading.Thread(target=self._poll_forever, daemon=True).start()

    def poll_actors(self) -> None:
        """Queue the rollouts that are ready within 0.2 s. Blocks while there is no actor."""
        while not ((self._pending or self._paused) and self.new_sources.empty()):
            self._request_rollout(self.new_sources.get())
        paused, self._paused = self._paused, []
        for source in paused:
            self._request_rollout(source)
        if self._pending:
            self._wait_for_rollouts()
        else:
            time.sleep(_PAUSED_POLL_SECONDS)

    def take_rollout(self, timeout: float) -> Any:
        """Return the next rollout. Raises `queue.Empty` if none arrives within `timeout`."""
        if isinstance(rollout := self.rollouts.get(timeout=timeout), Exception):
            raise rollout
        return rollout

    def count_busy_actors(self) -> int:
        """Return how many actors of this node are collecting a rollout. Any thread may call it."""
        pending = self._pending.copy()
        refs = [ref for ref, source in pending.items() if source.node_id == self._node_id]
        return len(ray.wait(refs, num_returns=len(refs), timeout=0)[1]) if refs else 0

    def _wait_for_rollouts(self) -> None:
        object_refs = list(self._pending)
        ray.wait(object_refs, timeout=_POLL_SECONDS)
        # Taking all that are ready keeps the cost per rollout independent of the actor count.
        now = self._clock()
        ready, unready = ray.wait(object_refs, num_returns=len(object_refs), timeout=0)
        if self._timeout_check.poll():
            self._drop_hung_actors(unready, now)
        for object_ref in ready:
            self._receive_rollout(object_ref, now)

    def _poll_forever(self) -> None:
        try:
            while True:
                self.poll_actors()
        except Exception as error:
            self.rollouts.put(error)

    def _receive_rollout(self, object_ref: Any, now: float) -> None:
        source = self._pending.pop(object_ref)
        try:
            rollout = ray.get(object_ref)
        except ray.exceptions.RayError as error:
            self.failures.put(ActorFailure.from_error(source.actor_id, error))
            return
        source.max_rollout_seconds = max(source.max_rollout_seconds, now - source.request_time)
        self._accept_rollout(source, rollout)

    def _accept_rollout(self, source: RolloutSource, rollout: Rollout) -> None:
        # Then the actor need not wait for decompression. In a stream it may reveal a new task.
        if is_early := not (self.rollouts.full() or self.stream):
            self._request_rollout(source)
        self.rollouts.put(self._prepare_rollout(rollout))
        if not is_early:
            self._request_rollout(source)

    def _request_rollout(self, source: RolloutSource) -> None:
        if (arguments := self._announce_rollout()) is None:
            self._paused.append(source)
        else:
            self._send_request(source, *arguments)

    def _announce_rollout(self) -> tuple[int, ...] | None:
        """Return the further arguments of `Actor.collect`, or None if actors must pause."""
        if self.stream is None:
            return ()
        step = self.stream.announce_rollout(len(self._pending))
        return (step,) if self.acting_version >= self.stream.required_version else None

    def _send_request(self, source: RolloutSource, *arguments: int) -> None:
        weights = None
        if source.has_local_predictor and (latest := self.latest_weights):
            cached = self._weights_by_node.get(source.node_id)
            is_local = source.node_id == self._node_id or not self.allows_stale_weights
            # A remote node fetches new weights only once an actor there has used the cached ones.
            is_needed = cached and cached.version < self.acting_version
            if cached is None or is_needed or is_local or source.weights_version >= cached.version:
                cached = self._weights_by_node[source.node_id] = latest
            if cached.version != source.weights_version:
                source.weights_version, weights = cached
        source.request_time = self._clock()
        self._pending[source.handle.collect.remote(weights, *arguments)] = source

    def _drop_hung_actors(self, object_refs: list[Any], now: float) -> None:
        for object_ref in object_refs:
            source = self._pending[object_ref]
            elapsed = now - source.request_time
            if elapsed > max(self._timeout, _MAX_SLOWDOWN * source.max_rollout_seconds):
                del self._pending[object_ref]
                cause = f"no rollout in {elapsed:.0f} s"
                self.failures.put(ActorFailure(source.actor_id, "hung", cause))
        node_ids = {source.node_id for source in self._pending.values()}
        for node_id in self._weights_by_node.keys() - node_ids:
            del self._weights_by_node[node_id]
