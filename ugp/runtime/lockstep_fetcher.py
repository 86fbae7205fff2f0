"""Requesting rollouts in an order that does not depend on timing, for `synchronous` runs."""

import queue
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from ugp.data.rollout import Rollout
from ugp.runtime.rollout_fetcher import RolloutFetcher, RolloutSource

_IDLE_SECONDS = 0.05


class LockstepFetcher(RolloutFetcher):
    """In each round, all actors collect with the same weights while the learner waits.

    The learner then takes the rollouts in the order of the actors' ids. It has no thread.
    """

    allows_stale_weights = False

    def __init__(
        self,
        prepare_rollout: Callable[[Rollout], Any],
        timeout: float,
        actor_count: int,
    ) -> None:
        super().__init__(prepare_rollout, timeout)
        self._actor_count = actor_count
        self._idle: list[RolloutSource] = []
        self._received: dict[int, Rollout] = {}  # in the current round, by actor id
        self._completed: deque[Rollout] = deque()

    def start(self) -> None:
        pass

    def take_rollout(self, timeout: float) -> Any:
        deadline = time.monotonic() + timeout
        while not self._completed:
            if time.monotonic() > deadline:
                raise queue.Empty
            self._idle += [self.new_sources.get() for _ in range(self.new_sources.qsize())]
            if self._pending:
                self._wait_for_rollouts()
                if not self._pending:
                    self._completed += (self._received.pop(i) for i in sorted(self._received))
            elif len(self._idle) >= self._actor_count:
                if (arguments := self._announce_rollout()) is None:
                    raise queue.Empty  # the learner must change its head first
                while self._idle:
                    self._send_request(self._idle.pop(), *arguments)
            else:  # an actor is starting, or being replaced
                time.sleep(_IDLE_SECONDS)
        return self._prepare_rollout(self._completed.popleft())

    def _accept_rollout(self, source: RolloutSource, rollout: Rollout) -> None:
        self._received[source.actor_id] = rollout
        self._idle.append(source)
