"""Starting, monitoring and stopping the learner, the predictors and the actor pool of a run."""

import logging
import math
from typing import Any

import ray

from ugp.config.resource_plan import ResourcePlan
from ugp.config.streams import hide_schedule, hide_specs
from ugp.errors import BadInputError, DivergedError, FailedError
from ugp.runtime import ray_compat, sizing
from ugp.runtime.actor_pool import ActorPool
from ugp.runtime.capacity import Capacity
from ugp.runtime.clock import Clock, IntervalTimer, get_active_time
from ugp.runtime.cluster import get_application_error, wait_for_worker_node
from ugp.runtime.evaluation import start_recall_jobs
from ugp.runtime.failures import ActorFailure, ServiceCrashedError, ServiceLostError
from ugp.runtime.interrupts import StopEvent
from ugp.runtime.learner_service import LearnerService, SliceResult
from ugp.runtime.predictor_service import PredictorService
from ugp.runtime.run import Run
from ugp.runtime.timeouts import get_timeouts
from ugp.sampling.inference_channel import create_address
from ugp.storage.checkpoint import Checkpoint
from ugp.storage.records import LearnerReport
from ugp.storage.scale_requests import ScaleRequests
from ugp_envs import user_code
from ugp_envs.errors import InvalidEnvOutputError

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.25
_CAPACITY_POLL_SECONDS = 2
_RELEASE_TIMEOUT_SECONDS = 5
_REMINDER_SECONDS = 60


class TrainingSupervisor:
    """Owns the processes of one attempt at a run. `plan` and `actor_pool` exist after `start`."""

    plan: ResourcePlan
    actor_pool: ActorPool

    def __init__(
        self,
        run: Run,
        capacity: Capacity,
        scale_requests: ScaleRequests,
        stop: StopEvent,
        restart_count: int = 0,
        clock: Clock = get_active_time,
    ) -> None:
        self._run, self._capacity, self._scale_requests = run, capacity, scale_requests
        self._stop, self._restart_count, self._clock = stop, restart_count, clock
        self._code = user_code.build_bundle()
        self._services: list[Any] = []
        self._pings: dict[Any, tuple[Any, float]] = {}  # by predictor: object ref and deadline
        self._actor_failures: list[ActorFailure] = []
        self._predictor_error: str | None = None
        self._capacity_poll = IntervalTimer(_CAPACITY_POLL_SECONDS, clock)
        self._reminder = IntervalTimer(_REMINDER_SECONDS, clock, delay=_REMINDER_SECONDS)

    def start(self) -> Checkpoint:
        """Start every process. Return the first checkpoint, whose settings have no `auto`."""
        run, settings = self._run, self._run.settings
        predictors = self._start_services()
        while not self.actor_pool.specs:
            self._poll_startup(self.actor_pool.get_startup_refs(), "an actor")
        specs, plan, timeouts = self.actor_pool.specs, self.plan, self._timeouts
        learner_ref = self._learner.prepare.remote(
            settings, plan, specs, run.resumed, run.source, timeouts.rollout
        )
        acting = (
            (hide_schedule(settings), hide_specs(specs))
            if settings.is_stream
            else (settings, specs)
        )
        predictor_refs = [
            predictor.prepare.remote(*acting, (settings.seed, run.step, index), plan.device)
            for index, predictor in enumerate(predictors)
        ]
        self._wait_for_result(learner_ref)
        for object_ref in predictor_refs:
            self._wait_for_result(object_ref, "a predictor")
        if run.source:
            self._consolidate(run.source)
        checkpoint = self._wait_for_result(self._learner.start.remote(predictors, self._address))
        for predictor in predictors:
            self._ping_predictor(predictor)
        return checkpoint

    def request_slice(self, seconds: float, *, checkpoint: bool) -> None:
        """Make the learner train for about `seconds`, without waiting for it."""
        update = self.actor_pool.take_membership_update()
        self._slice_ref = self._learner.train.remote(seconds, checkpoint, update)

    def wait_for_report(self) -> LearnerReport:
        """Return the report of the last requested slice."""
        deadline = self._clock() + (timeout := self._timeouts.training_slice)
        while not ray.wait([self._slice_ref], timeout=1)[0]:
            if self._clock() > deadline:
                raise ServiceLostError(f"the learner timed out after {timeout:g} s")
        result: SliceResult = _get_result(self._slice_ref, "the learner")
        self._actor_failures += result.actor_failures
        self._predictor_error = result.predictor_error
        return result.report

    def check_processes(self) -> None:
        """Check the predictors, and reconcile the actor pool with the current capacity."""
        if self._predictor_error:
            raise ServiceCrashedError(self._predictor_error)
        for predictor, (ping, deadline) in self._pings.items():
            if ray.wait([ping], timeout=0)[0]:
                _get_result(ping, "a predictor")
                self._ping_predictor(predictor)
            elif self._clock() > deadline:
                timeout = self._timeouts.predictor_ping
                raise ServiceLostError(f"a predictor timed out after {timeout:g} s")
        if self._actor_failures or self._capacity_poll.poll():
            previous_cores, self._capacity = self._capacity.cores, self._capacity.get_current()
            if self._capacity.cores != previous_cores:
                logger.info(f"The cluster now has {self._capacity.cores} cores.")
        failures, self._actor_failures = self._actor_failures, []
        self.actor_pool.reconcile_actors(self._capacity, failures)

    def find_replan_reason(self) -> str | None:
        """Return why the learner should move, if the capacity has improved since `start`."""
        settings, planned, current = self._run.settings, self._planned_capacity, self._capacity
        if settings.device != "cpu" and current.gpus:
            if planned.gpus and min(1, planned.gpus) != min(1, current.gpus):
                return "the run's GPU share has changed"
            if not planned.gpus and ray.available_resources().get("GPU", 0) >= min(1, current.gpus):
                return "a GPU has joined the cluster"
        if self.plan.device == "cuda":
            return None
        if current.has_labelled_learner_node and not planned.has_labelled_learner_node:
            return "a learner node has joined the cluster"
        threads = sizing.get_thread_count(settings, current, gpu=False)
        cores = min(threads, current.learner_node_cores)
        if cores >= 2 * sizing.get_learner_cores(self.plan, planned):
            return f"the learner can now use {cores} cores"
        return None

    def close(self) -> None:
        for service in self._services:  # first, so that no closed actor receives a request
            ray.kill(service)
        if hasattr(self, "actor_pool"):
            self.actor_pool.close()

    def _start_services(self) -> list[Any]:
        """Start the learner, the predictors and the actor pool. Return the predictors."""
        run, settings = self._run, self._run.settings
        capacity = wait_for_worker_node(self._capacity, self._stop)
        self._capacity = self._planned_capacity = capacity
        if settings.device == "cuda" and not capacity.gpus and capacity.is_private:
            raise BadInputError("device is cuda, but the cluster has no GPU")
        gpus = 0 if settings.device == "cpu" else capacity.gpus or float(settings.device == "cuda")
        self._set_plan(gpu=gpus > 0)
        gpu_share = (
            math.floor(100 * min(1, gpus) / (1 + sizing.get_predictor_count(self.plan))) / 100
        )
        if capacity.is_private and not gpus:  # nothing to verify, so the actors start in parallel
            node_id = capacity.learner_node
            self._spawn_learner(sizing.get_learner_cores(self.plan, capacity), 0)
        else:  # the actors start afterwards, so that they cannot take the learner's cores
            node_id, device_ref = self._place_learner(gpu_share)
            device, memory_bytes = self._wait_for_result(device_ref)
            if gpus and device != "cuda":
                if settings.device == "cuda":
                    raise BadInputError("device is cuda, but the cluster's PyTorch finds no GPU")
                logger.warning("The cluster has a GPU that its PyTorch cannot use; using the CPU.")
                self._set_plan(gpu=False)
                gpu_share = 0
            sizing.check_replay_fits(settings, run.known_specs, device, memory_bytes)
        predictors = [
            self._spawn_service(PredictorService, node_id, 0, gpu_share, self._code)
            for _ in range(sizing.get_predictor_count(self.plan))
        ]
        self._address = create_address() if self.plan.predictor == "shared" else None
        self.actor_pool = ActorPool(
            run,
            self.plan,
            predictors=predictors,
            inference_address=self._address,
            learner_node=node_id,
            scale_requests=self._scale_requests,
            timeouts=self._timeouts,
            clock=self._clock,
        )
        self.check_processes()
        return predictors

    def _set_plan(self, *, gpu: bool) -> None:
        run = self._run
        self.plan = sizing.plan_resources(run.settings, self._capacity, gpu=gpu)
        self._timeouts = get_timeouts(
            run.settings, self.plan, run.env_construction_seconds, self._restart_count
        )

    def _spawn_learner(self, cores: int, gpus: float) -> tuple[Any, Any]:
        """Return the object refs of the learner's node id and of its device."""
        learner = self._spawn_service(LearnerService, self._capacity.learner_node, cores, gpus)
        self._learner = learner
        return learner.get_node_id.remote(), learner.initialize.remote(self._code, use_gpu=gpus > 0)

    def _place_learner(self, gpus: float) -> tuple[str, Any]:
        """Wait until the cluster has room for the learner. Return its node id and device ref."""
        node_ref, device_ref = self._spawn_learner(self._wait_for_learner_cores(), gpus)
        deadline = self._clock() + self._timeouts.service_startup
        while not self._poll_startup([node_ref], "room for the learner"):
            current = self._capacity.get_current()
            if self._run.settings.device == "cuda" and not current.gpus:
                if current.is_infeasible("GPU"):
                    raise BadInputError("device is cuda, but the cluster cannot get a GPU")
            elif (gpus and not current.gpus) or (
                current.learner_node_cores < sizing.get_learner_cores(self.plan, self._capacity)
            ):
                raise ServiceLostError("the learner's node left the cluster")
            if self._clock() > deadline:  # its worker process may have hung: request it again
                ray.kill(self._services.pop())
                node_ref, device_ref = self._spawn_learner(self._wait_for_learner_cores(), gpus)
                deadline = self._clock() + self._timeouts.service_startup
        return _get_result(node_ref, "the learner"), device_ref

    def _wait_for_learner_cores(self) -> int:
        """Wait briefly for a previous attempt to release cores. Return how many to reserve."""
        capacity, deadline = self._capacity, self._clock() + _RELEASE_TIMEOUT_SECONDS
        cores = sizing.get_learner_cores(self.plan, capacity)
        while True:
            resources = ray_compat.get_free_resources_by_node()
            free = {node_id: int(node.get("CPU", 0)) for node_id, node in resources.items()}
            most_free = max(free.values(), default=0)
            if free.get(capacity.learner_node or "", most_free) >= cores:
                return cores
            if self._clock() > deadline:
                # A run that has been admitted does not queue because free cores are fragmented.
                is_admitted = capacity.is_share or self._run.resumed
                return max(1, min(cores, most_free)) if is_admitted else cores
            self._stop.wait(_POLL_SECONDS)
            self._stop.raise_if_set()

    def _spawn_service(
        self, service_class: type, node_id: str | None, cpus: int, gpus: float, *arguments: Any
    ) -> Any:
        actor_class: Any = ray.remote(service_class)
        strategy = ray_compat.create_node_preference(node_id)
        options = {"num_cpus": cpus, "num_gpus": gpus, "scheduling_strategy": strategy}
        options["label_selector"] = None if cpus else self._capacity.worker_selector
        self._services.append(actor_class.options(**options).remote(*arguments))
        return self._services[-1]

    def _ping_predictor(self, predictor: Any) -> None:
        deadline = self._clock() + self._timeouts.predictor_ping
        self._pings[predictor] = ray_compat.ping_actor(predictor), deadline

    def _consolidate(self, source: Checkpoint) -> None:
        settings = self._run.settings
        logger.info(f"Continuing {settings.source} from step {source.counters.steps:,}.")
        if quotas := self._wait_for_result(self._learner.get_recall_quotas.remote()):
            logger.info(f"Collecting observations of {', '.join(quotas)} for {settings.retention}.")
        steps, cores = settings.recall_steps, self._capacity.cores
        pool = start_recall_jobs(source, quotas, steps=steps, seed=settings.seed, cores=cores)
        results = pool.finish(self._stop)
        for task, error in pool.errors.items():
            if isinstance(error, InvalidEnvOutputError):
                raise FailedError(str(error))
            raise ServiceCrashedError(f"collecting observations of {task} failed: {error!r}")
        recalled = {task: reservoirs[0] for task, reservoirs in results.items()}
        timeout = self._timeouts.consolidation_per_task * max(1, len(quotas))
        self._wait_for_result(self._learner.consolidate.remote(recalled), "consolidation", timeout)

    def _wait_for_result(
        self, object_ref: Any, name: str = "the learner", timeout: float | None = None
    ) -> Any:
        deadline = self._clock() + (timeout := timeout or self._timeouts.service_startup)
        while not self._poll_startup([object_ref], name):
            if self._clock() > deadline:
                raise ServiceLostError(f"{name} timed out after {timeout:g} s during start-up")
        return _get_result(object_ref, name)

    def _poll_startup(self, object_refs: list[Any], name: str) -> bool:
        """Wait up to 0.25 s for any of `object_refs`, and return whether one is ready."""
        self._stop.raise_if_set()
        if self._reminder.poll():
            logger.warning(f"Still waiting for {name}. Free resources: {ray.available_resources()}")
        is_ready = bool(ray.wait(object_refs, timeout=_POLL_SECONDS)[0])
        if hasattr(self, "actor_pool"):
            self.check_processes()
        return is_ready


def _get_result(object_ref: Any, name: str) -> Any:
    try:
        return ray.get(object_ref)
    except ray.exceptions.RayError as error:
        cause = get_application_error(error)
        if isinstance(cause, DivergedError | BadInputError):
            raise cause from None
        if cause:
            raise ServiceCrashedError(f"{name} raised {type(cause).__name__}.\n{error}") from None
        raise ServiceLostError(f"{name} died.\n{error}") from None
