"""The one owner of actor membership: it starts, replaces, adds and removes a run's actors.

An actor reserves a core if the cluster has one or could get one, because Ray's autoscaler adds
nodes for pending reservations. Unreserved actors share the existing cores in the meantime.
"""

import itertools
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ugp.config.resource_plan import ResourcePlan
from ugp.errors import FailedError
from ugp.runtime.actor import Actor
from ugp.runtime.capacity import Capacity
from ugp.runtime.clock import Clock
from ugp.runtime.failures import ActorFailure
from ugp.runtime.learner_service import MembershipUpdate
from ugp.runtime.rollout_fetcher import RolloutSource
from ugp.runtime.run import Run
from ugp.runtime.sizing import ActorTargets, get_actor_targets, get_flow_limits
from ugp.runtime.timeouts import Timeouts
from ugp.storage.scale_requests import ScaleRequests
from ugp_envs import user_code
from ugp_envs.spec import TaskSpec

logger = logging.getLogger(__name__)

_HEALTHY_UPTIME_SECONDS = 60
# The uptime below which a failure counts as persistent. Clusters also kill healthy actors.
_EARLY_FAILURE_SECONDS = {"died": 5, "crashed": _HEALTHY_UPTIME_SECONDS, "hung": math.inf}
_MIN_FAILURE_LIMIT = 5
_CLOSE_TIMEOUT_SECONDS = 10
_AUTOSCALER_LATENCY_SECONDS = 10


@dataclass
class _Member:
    """An actor. It is pending until it has a `node_id`, then starting, then ready."""

    handle: Any
    reserves_core: bool
    object_ref: Any  # of the start-up call in flight
    transition_time: float
    node_id: str | None = None

    @property
    def is_ready(self) -> bool:
        return self.object_ref is None


class ActorPool:
    """`specs` is empty until the first actor is ready."""

    def __init__(
        self,
        run: Run,
        plan: ResourcePlan,
        *,
        predictors: Sequence[Any],
        inference_address: str | None,
        learner_node: str | None,
        scale_requests: ScaleRequests,
        timeouts: Timeouts,
        clock: Clock,
    ) -> None:
        self._run, self._plan, self._predictors = run, plan, predictors
        self._learner_node, self._scale_requests = learner_node, scale_requests
        self._timeouts, self._clock, self._inference_address = timeouts, clock, inference_address
        padded = {task: spec for task, spec in run.stored_specs.items() if spec.own_sizes}
        self._known_specs, self._code = run.known_specs | padded, user_code.build_bundle()
        self._actor_class: Any = ray.remote(Actor)
        self._members: dict[int, _Member] = {}
        self._actor_ids, self._node_indices = itertools.count(), itertools.count()
        self._joined: list[RolloutSource] = []
        self._consecutive_failures, self._last_failure_time = 0, -math.inf
        self._limit_warning_time = clock()  # infinite once the warning is logged
        self.specs: dict[str, TaskSpec] = {}

    @property
    def ready_count(self) -> int:
        return sum(member.is_ready for member in self._members.values())

    def get_startup_refs(self) -> list[Any]:
        return [member.object_ref for member in self._members.values() if not member.is_ready]

    def format_status(self) -> str:
        """Return text for the progress line, while fewer actors are ready than requested."""
        requested, ready = self._scale_requests.actors, self.ready_count
        is_short = requested != "auto" and ready < int(requested)
        return f"  {ready} of {requested} actors" if is_short else ""

    def take_membership_update(self) -> MembershipUpdate:
        joined, self._joined, count = self._joined, [], self.ready_count
        queue_size, max_lag = get_flow_limits(self._run.settings, self._plan.envs_per_task, count)
        return MembershipUpdate(
            joined=joined, actor_count=count, queue_size=queue_size, max_lag=max_lag
        )

    def reconcile_actors(self, capacity: Capacity, failures: Sequence[ActorFailure] = ()) -> None:
        """Remove failed actors, and move towards the requested count within `capacity`.

        Raises `FailedError` for an env's invalid output, or when new actors keep failing.
        """
        self._handle_failures([*failures, *self._poll_startups()], capacity)
        has_request = self._scale_requests.poll()
        requested = self._scale_requests.actors
        targets = get_actor_targets(requested, self._run.settings, self._plan, capacity)
        if has_request:
            self._limit_warning_time = self._clock()
            response = _describe_scaling(requested, targets, capacity)
            if self._run.settings.synchronous:
                response = f"A synchronous run keeps its {targets.active} actors."
            self._scale_requests.respond(response)
            logger.info(response)
        if requested != "auto":
            self._warn_if_infeasible(int(requested), targets, capacity)
        for reserves_core, count in ((True, targets.reserved), (False, targets.unreserved)):
            ids = [
                i for i, member in self._members.items() if member.reserves_core == reserves_core
            ]
            for _ in range(count - len(ids)):
                self._spawn_actor(reserves_core, targets, capacity)
            # Ready actors are removed last, and an unreserved one only once it has a replacement.
            ids.sort(key=lambda actor_id: not self._members[actor_id].is_ready)
            for actor_id in reversed(ids[count:]):
                is_ready = self._members[actor_id].is_ready
                if reserves_core or not is_ready or self.ready_count > targets.active:
                    self._kill_actor(actor_id)

    def close(self) -> None:
        """Kill the actors, after users' envs have released their processes and files."""
        ready = [member.handle for member in self._members.values() if member.is_ready]
        if self._known_specs and ready:
            object_refs = [handle.close.remote() for handle in ready]
            ray.wait(object_refs, num_returns=len(ready), timeout=_CLOSE_TIMEOUT_SECONDS)
        for actor_id in list(self._members):
            self._kill_actor(actor_id)

    def _spawn_actor(self, reserves_core: bool, targets: ActorTargets, capacity: Capacity) -> None:
        # One unreserved actor uses the learner's idle time. More are spread over all cores.
        node_ids = [self._learner_node]
        if targets.unreserved > 1 and not capacity.is_share and capacity.cores_by_node:
            node_ids = [
                node for node, cores in capacity.cores_by_node.items() for _ in range(cores)
            ]
        node_id = None if reserves_core else node_ids[next(self._node_indices) % len(node_ids)]
        strategy = node_id and NodeAffinitySchedulingStrategy(node_id, soft=True)
        handle = self._actor_class.options(
            num_cpus=int(reserves_core),
            scheduling_strategy=strategy,
            label_selector=None if reserves_core else capacity.worker_selector,
        ).remote()
        member = _Member(handle, reserves_core, handle.get_node_id.remote(), self._clock())
        self._members[next(self._actor_ids)] = member

    def _kill_actor(self, actor_id: int) -> None:
        ray.kill(self._members.pop(actor_id).handle)

    def _poll_startups(self) -> Iterator[ActorFailure]:
        refs, now = self.get_startup_refs(), self._clock()
        ready_refs = set(ray.wait(refs, num_returns=len(refs), timeout=0)[0] if refs else ())
        healthy_before = now - _HEALTHY_UPTIME_SECONDS - self._timeouts.rollout
        for actor_id, member in list(self._members.items()):
            if member.is_ready:
                if self._last_failure_time < member.transition_time < healthy_before:
                    self._consecutive_failures = 0
            elif member.object_ref in ready_refs:
                try:
                    self._advance_startup(actor_id, ray.get(member.object_ref))
                except ray.exceptions.RayError as error:
                    yield ActorFailure.from_error(actor_id, error)
            elif (elapsed := now - member.transition_time) > self._timeouts.actor_startup:
                if member.node_id:
                    yield ActorFailure(actor_id, "hung", f"not ready after {elapsed:.0f} s")
                else:  # waiting for a core, or for a worker process that hung: request it again
                    self._kill_actor(actor_id)

    def _advance_startup(self, actor_id: int, result: Any) -> None:
        member, run = self._members[actor_id], self._run
        member.transition_time = self._clock()
        if member.node_id is None:
            # The step is part of the seed, so that a resumed run collects new episodes.
            seed = run.settings.seed, run.step, actor_id
            member.node_id, predictor = result, self._select_predictor(actor_id, result)
            member.object_ref = member.handle.prepare.remote(
                run.settings, self._plan, self._known_specs, seed, predictor, self._code, run.step
            )
        else:
            member.object_ref, self.specs = None, result
            is_local = self._select_predictor(actor_id, member.node_id) is None
            self._joined.append(RolloutSource(actor_id, member.handle, member.node_id, is_local))

    def _select_predictor(self, actor_id: int, node_id: str) -> Any:
        """Return a central predictor's handle, the shared one's address, or None if local."""
        if self._predictors:
            return self._predictors[actor_id % len(self._predictors)]
        # The learner's node is unknown only in a private cluster, which has one node.
        return self._inference_address if self._learner_node in (None, node_id) else None

    def _handle_failures(self, failures: list[ActorFailure], capacity: Capacity) -> None:
        if not (failures := [failure for failure in failures if failure.actor_id in self._members]):
            return
        live_nodes, now = {None, *capacity.get_current().cores_by_node}, self._clock()
        placed_count = sum(bool(member.node_id) for member in self._members.values())
        for actor_id, kind, cause in failures:
            if kind == "invalid_output":
                raise FailedError(cause)
            member = self._members[actor_id]
            self._kill_actor(actor_id)
            uptime = now - member.transition_time if member.is_ready else 0
            if member.node_id in live_nodes and uptime < _EARLY_FAILURE_SECONDS[kind]:
                self._consecutive_failures += 1
                self._last_failure_time = now
            elif member.transition_time > self._last_failure_time:
                self._consecutive_failures = 0
            if (count := self._consecutive_failures) >= max(_MIN_FAILURE_LIMIT, 2 * placed_count):
                raise FailedError(f"{count} new actors failed in a row. The last {kind}:\n{cause}")
            detail = "" if kind == "died" else f" ({cause.strip().splitlines()[-1]})"
            logger.warning(f"Actor {actor_id} {kind}{detail}; replacing it.")

    def _warn_if_infeasible(
        self, requested: int, targets: ActorTargets, capacity: Capacity
    ) -> None:
        if capacity.can_request_nodes:
            is_due = self._clock() > self._limit_warning_time + _AUTOSCALER_LATENCY_SECONDS
            if not is_due or requested <= capacity.cores:
                return
            self._limit_warning_time = self._clock()  # rate-limits queries to the autoscaler
            if not capacity.is_infeasible("CPU"):
                return
        elif targets.active >= requested or self._limit_warning_time == math.inf:
            return
        self._limit_warning_time = math.inf
        logger.warning(
            f"The cluster cannot give {requested} actors a core each, unless nodes are added "
            f"manually. {targets.active} share {capacity.cores} cores with the learner."
        )


def _describe_scaling(requested: int | str, targets: ActorTargets, capacity: Capacity) -> str:
    text = f"Scaling to {targets.active} actors, on {capacity.cores} cores with the learner."
    if requested == "auto" or (int(requested) < capacity.cores and targets.active == requested):
        return text
    if capacity.can_request_nodes:
        return f"{text} Requested {requested} from the autoscaler; the run logs it if it cannot."
    return text if targets.active == requested else f"{text} Memory is too small for {requested}."
