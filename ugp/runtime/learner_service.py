"""The learner as a Ray actor: it consumes rollouts, trains, and publishes weights."""

import importlib
import math
import queue
import sys
import threading
import time
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

import ray

from ugp.config.resource_plan import ResourcePlan
from ugp.config.schema import Settings
from ugp.config.streams import hide_schedule, hide_specs
from ugp.data.reservoir import CompressedReservoir, Quota
from ugp.runtime.failures import ActorFailure
from ugp.runtime.lockstep_fetcher import LockstepFetcher
from ugp.runtime.process import prepare_process
from ugp.runtime.rollout_fetcher import PublishedWeights, RolloutFetcher, RolloutSource
from ugp.runtime.sizing import detect_device
from ugp.storage.checkpoint import Checkpoint
from ugp.storage.records import LearnerReport
from ugp_envs.spec import TaskSpec
from ugp_envs.user_code import CodeBundle

_MAX_ROLLOUTS_PER_PUBLICATION = 8
_MAX_LOAD_ATTEMPTS = 3
_GIL_SWITCH_SECONDS = 2e-4  # the default of 5 ms would delay the shared predictor
# The driver's normal work between two slices is training time. A longer gap is a suspended driver.
_MAX_CHARGED_IDLE_SECONDS = 2


@dataclass(frozen=True, kw_only=True)
class MembershipUpdate:
    """The actors that joined since the last update, and the limits for `actor_count` actors."""

    joined: list[RolloutSource]
    actor_count: int
    queue_size: int
    max_lag: int


class SliceResult(NamedTuple):
    report: LearnerReport
    actor_failures: list[ActorFailure]
    predictor_error: str | None  # set once a predictor has failed to load weights repeatedly


class LearnerService:
    """Trains in the slices that the driver requests, while a thread fetches rollouts."""

    def get_node_id(self) -> str:
        return ray.get_runtime_context().get_node_id()

    def initialize(self, code: CodeBundle | None, *, use_gpu: bool) -> tuple[str, int]:
        """Import torch. Return the usable device, and its bytes of memory."""
        prepare_process(code)
        importlib.import_module("ugp.learning.learner")
        return detect_device(use_gpu=use_gpu)

    def prepare(
        self,
        settings: Settings,
        plan: ResourcePlan,
        specs: dict[str, TaskSpec],
        resumed: Checkpoint | None,
        source: Checkpoint | None,
        rollout_timeout: float,
    ) -> None:
        from ugp.learning.learner import Learner
        from ugp.learning.stream_trainer import StreamTrainer
        from ugp.runtime.thread_balancer import ThreadBalancer

        # It takes the rollouts, and gives the weights. Outside a stream, it is the learner.
        self._trainer: Learner | StreamTrainer
        stream = StreamTrainer(settings, plan, specs, resumed) if settings.is_stream else None
        self._learner = (
            stream.learner if stream else Learner(settings, plan, specs, resumed, source)
        )
        self._trainer = trainer = stream or self._learner
        self._settings, self._plan = hide_schedule(settings), plan
        self._specs = hide_specs(specs) if stream else specs
        self._balancer = ThreadBalancer(plan.threads, time.perf_counter)
        self._fetcher = RolloutFetcher(trainer.prepare_rollout, rollout_timeout)
        if settings.synchronous:
            self._fetcher = LockstepFetcher(trainer.prepare_rollout, rollout_timeout, plan.actors)
        self._stream = self._fetcher.stream = stream

    def get_recall_quotas(self) -> dict[str, Quota]:
        return self._learner.get_recall_quotas()

    def consolidate(self, recalled: dict[str, CompressedReservoir]) -> None:
        self._learner.consolidate(recalled)

    def start(self, predictors: list[Any], inference_address: str | None = None) -> Checkpoint:
        """Publish the first weights, and return the checkpoint that training starts from.

        `predictors` are the central ones. A shared predictor listens at `inference_address`.
        """
        self._server = None
        if inference_address:
            from ugp.sampling.inference_server import InferenceServer

            sys.setswitchinterval(_GIL_SWITCH_SECONDS)
            self._server = InferenceServer(
                self._trainer.get_acting_state(),
                self._settings,
                self._specs,
                self._plan.envs_per_task,
                inference_address,
            )
            self._server.start(self._learner.counters.updates)
        self._has_weight_subscribers = not self._server
        self._loads: dict[Any, Any] = dict.fromkeys(predictors)  # object refs, None when idle
        self._load_failures: Counter[Any] = Counter()
        self._predictor_error: str | None = None
        self._published_version, self._rollouts_since_publication = -1, 0
        self._pause_timer: threading.Timer | None = None
        self._publish_to_all()
        if self._predictor_error:
            raise RuntimeError(self._predictor_error)
        self._fetcher.start()
        return self._trainer.create_checkpoint()

    def train(self, seconds: float, checkpoint: bool, update: MembershipUpdate) -> SliceResult:
        """Train for about `seconds`. An evaluation point ends the slice, with a checkpoint."""
        learner, fetcher = self._learner, self._fetcher
        if self._pause_timer:
            self._pause_timer.cancel()
            self._pause_timer.join()
        learner.resume_clock()
        learner.max_lag, fetcher.rollouts.maxsize = update.max_lag, update.queue_size
        if not self._has_weight_subscribers and any(s.has_local_predictor for s in update.joined):
            self._has_weight_subscribers = True
            self._publish_weights()
        if self._stream and update.joined:
            self._stream.set_actor_count(max(self._plan.actors, update.actor_count))
        for source in update.joined:
            fetcher.new_sources.put(source)
        self._train_until(time.monotonic() + seconds, update.actor_count)
        self._poll_loads()
        if self._server:
            self._server.raise_if_failed()
        learner.record_scalar("system/live_actors", update.actor_count)
        report = self._trainer.take_report(checkpoint=checkpoint or learner.is_at_evaluation_point)
        self._pause_timer = threading.Timer(_MAX_CHARGED_IDLE_SECONDS, learner.pause_clock)
        self._pause_timer.start()
        failures = [fetcher.failures.get() for _ in range(fetcher.failures.qsize())]
        return SliceResult(report, failures, self._predictor_error)

    def _train_until(self, deadline: float, actor_count: int) -> None:
        learner, rollouts = self._learner, self._fetcher.rollouts
        # A local predictor loads weights once per rollout, so more versions would go unused.
        publication_interval = 1 if self._loads else min(actor_count, _MAX_ROLLOUTS_PER_PUBLICATION)
        publication_interval *= self._fetcher.allows_stale_weights
        while (remaining := deadline - time.monotonic()) > 0 and not learner.is_at_evaluation_point:
            has_batch, stream = self._trainer.prepare_batch(), self._stream
            if stream and self._fetcher.acting_version < stream.required_version < math.inf:
                if self._server:
                    state = self._trainer.get_acting_state()
                    self._server.replace_state(state, learner.counters.updates)
                self._publish_to_all()
            if has_batch:
                self._run_update()
                continue
            if self._server:
                self._server.publish_weights(learner.counters.updates)
            if self._rollouts_since_publication >= publication_interval:
                self._publish_weights()
            learner.record_scalar("system/queue_depth", rollouts.qsize())
            try:
                rollout = self._fetcher.take_rollout(remaining)
            except queue.Empty:
                break
            self._trainer.store_rollout(rollout)
            self._rollouts_since_publication += 1

    def _run_update(self) -> None:
        cores, fetcher = self._plan.max_threads, self._fetcher
        if cores <= self._plan.threads:
            self._trainer.update()
            return
        available_cores = cores - fetcher.count_busy_actors() if fetcher.rollouts.full() else 0
        with self._balancer.use_idle_cores(available_cores) as threads:
            self._trainer.update()
        self._learner.record_scalar("system/learner_threads", threads)

    def _publish_to_all(self) -> None:
        """Publish the weights, and wait until every central predictor has loaded them."""
        self._wait_for_loads()
        self._publish_weights()
        self._wait_for_loads()
        self._fetcher.acting_version = self._learner.counters.updates

    def _wait_for_loads(self) -> None:
        while any(self._loads.values()):
            self._poll_loads(timeout=1)

    def _publish_weights(self) -> None:
        is_published = self._published_version >= self._learner.counters.updates
        if is_published or not self._has_weight_subscribers:
            return
        # A predictor that is still loading skips this version, so that no backlog builds up.
        self._poll_loads()
        idle_predictors = [predictor for predictor, load in self._loads.items() if load is None]
        if self._loads and not idle_predictors:
            return
        self._weights_ref = ray.put(self._trainer.get_weights())
        self._published_version = self._learner.counters.updates
        self._rollouts_since_publication = 0
        if not self._loads:
            published = PublishedWeights(self._published_version, self._weights_ref)
            self._fetcher.latest_weights = published
        for predictor in idle_predictors:
            self._loads[predictor] = predictor.load.remote(self._weights_ref)

    def _poll_loads(self, timeout: float = 0) -> None:
        """Mark the predictors that have loaded their weights as idle, and retry failed loads."""
        for predictor, load in self._loads.items():
            if load is None or not ray.wait([load], timeout=timeout)[0]:
                continue
            self._loads[predictor] = None
            try:
                ray.get(load)
                del self._load_failures[predictor]
            except ray.exceptions.RayTaskError as error:
                self._load_failures[predictor] += 1
                if self._load_failures[predictor] < _MAX_LOAD_ATTEMPTS:
                    self._loads[predictor] = predictor.load.remote(self._weights_ref)
                else:
                    self._predictor_error = f"a predictor failed to load weights.\n{error}"
            except ray.exceptions.RayError:
                pass  # the supervisor's ping detects a dead predictor
