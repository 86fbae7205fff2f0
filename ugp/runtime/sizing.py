"""Resolving the settings left at `auto` against a cluster, and estimating memory."""

import math
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from ugp.config.resolution import probe_specs
from ugp.config.resource_plan import ResourcePlan
from ugp.config.schema import Settings
from ugp.errors import BadInputError
from ugp.runtime.capacity import Capacity
from ugp.runtime.cluster import has_existing_cluster
from ugp.runtime.limits import get_memory_limit
from ugp_envs.spec import TaskSpec, get_padded_spec

_ACTORS_PER_PREDICTOR = 8
_MAX_LEARNER_THREADS = 8
_ENVS_PER_ACTOR = {"cpu": 16, "cuda": 32}
_MIN_STEPS_PER_ENV, _MIN_ENV_COUNT = 4000, 32
_BASE_PROCESS_BYTES = 1200 * 2**20
_ACTOR_BYTES, _ENV_BYTES = 250 * 2**20, 2**20
_REPLAY_BYTES_PER_STEP = 24  # besides frames
_MIN_GPU_BYTES = 4 * 2**30


class ActorTargets(NamedTuple):
    """How many actors should reserve a core, reserve none, and be collecting rollouts."""

    reserved: int
    unreserved: int
    active: int


def plan_resources(settings: Settings, capacity: Capacity, *, gpu: bool) -> ResourcePlan:
    """Resolve every `auto` of `settings`, for a learner with or without a GPU."""
    device = "cuda" if gpu else "cpu"
    threads = get_thread_count(settings, capacity, gpu=gpu)
    default_actors = 1 if settings.synchronous else _get_default_actor_count(capacity, threads)
    actors = _resolve_auto(settings.actors, default_actors)
    steps = settings.task_steps if settings.is_stream else settings.steps
    default_envs = _get_default_env_count(actors, steps, device)
    if settings.detects_changes:
        max_envs = settings.task_steps // settings.min_visit_length
        actors = _resolve_auto(settings.actors, min(actors, max(1, max_envs)))
        default_envs = max(1, min(default_envs, max_envs) // actors) * actors
    env_count = _resolve_auto(settings.envs, default_envs)
    envs_per_task = math.ceil(env_count / (actors * settings.concurrent_task_count))
    queue_size, max_lag = get_flow_limits(settings, envs_per_task, actors)
    # A vector's small network costs less than the round trip to a GPU.
    can_share = gpu and settings.trunk != "mlp" and not settings.synchronous
    can_share &= sys.platform == "linux"
    is_balanced = settings.threads == "auto" and not (gpu or settings.synchronous)
    plan = ResourcePlan(
        actors=actors,
        envs_per_task=envs_per_task,
        predictor=_resolve_auto(settings.predictor, "shared" if can_share else "local"),
        device=device,
        threads=threads,
        queue_size=queue_size,
        max_lag=max_lag,
        max_threads=is_balanced * min(capacity.learner_node_cores, _MAX_LEARNER_THREADS),
    )
    plan.apply_to(settings).check_layout()
    return plan


def get_thread_count(settings: Settings, capacity: Capacity, *, gpu: bool) -> int:
    half_of_node = max(1, capacity.learner_node_cores // 2)
    # The order of a sum, and so its rounding, depends on the thread count.
    default = 1 if gpu or settings.synchronous else min(half_of_node, _MAX_LEARNER_THREADS)
    return _resolve_auto(settings.threads, default)


def get_flow_limits(settings: Settings, envs_per_task: int, actor_count: int) -> tuple[int, int]:
    """Return `queue_size` and `max_lag` for `actor_count` active actors."""
    queue_size = _resolve_auto(settings.queue_size, max(1, math.ceil(actor_count / 4)))
    rollout_steps = envs_per_task * settings.concurrent_task_count * settings.rollout_length
    steps_in_flight = (actor_count + queue_size + 1) * rollout_steps
    steps_in_flight += settings.replay_steps * settings.has_epochs
    updates_in_flight = math.ceil(steps_in_flight / settings.new_step_count)
    return queue_size, _resolve_auto(settings.max_lag, 4 * updates_in_flight)


def get_actor_targets(
    requested: int | str, settings: Settings, plan: ResourcePlan, capacity: Capacity
) -> ActorTargets:
    """Return the targets for `requested` actors. An explicit count also reserves future cores."""
    default = _get_default_actor_count(capacity, plan.threads)
    desired = plan.actors if settings.synchronous else _resolve_auto(requested, default)
    placeable = min(desired, max(0, capacity.cores - get_learner_cores(plan, capacity)))
    actor_bytes = _ACTOR_BYTES + plan.envs_per_task * settings.concurrent_task_count * _ENV_BYTES
    memory_limit = (capacity.memory - _BASE_PROCESS_BYTES) / actor_bytes
    # While an autoscaler adds nodes, oversubscribing the first ones would starve the learner.
    expects_nodes = capacity.is_autoscaled and capacity.can_request_nodes
    active = max(1, placeable, int(min(desired, default if expects_nodes else memory_limit)))
    if settings.synchronous:  # fixed from the start, since an actor's id seeds its envs
        return ActorTargets(0, desired, desired)
    reserved = desired if capacity.can_request_nodes and requested != "auto" else placeable
    return ActorTargets(reserved, active - placeable, active)


def get_learner_cores(plan: ResourcePlan, capacity: Capacity) -> int:
    return min(plan.threads, capacity.learner_node_cores)


def get_predictor_count(plan: ResourcePlan) -> int:
    return math.ceil(plan.actors / _ACTORS_PER_PREDICTOR) if plan.predictor == "central" else 0


def estimate_run_memory(settings: Settings) -> int:
    """Return the bytes that a run on one core needs: its replay buffer and its processes."""
    return _estimate_replay_bytes(settings, probe_specs(settings)) + _BASE_PROCESS_BYTES


def check_replay_memory(settings: Settings, specs: Mapping[str, TaskSpec]) -> None:
    """Refuse a replay buffer that this machine cannot hold, if the run gets a private cluster.

    `specs` may omit the built-in tasks. On an existing cluster, the supervisor checks the
    learner's node instead.
    """
    if has_existing_cluster():
        return
    device, memory_bytes = "cpu", get_memory_limit()
    # Importing torch takes seconds, so a buffer that fits on either device skips it.
    fits_anywhere = _has_room_for_replay(settings, specs, min(memory_bytes, _MIN_GPU_BYTES))
    if settings.device != "cpu" and not fits_anywhere:
        device, memory_bytes = detect_device(use_gpu=True)
    check_replay_fits(settings, specs, device, memory_bytes)


def check_replay_fits(
    settings: Settings, specs: Mapping[str, TaskSpec], device: str, memory_bytes: int
) -> None:
    """Refuse a replay buffer that does not fit on a `device` that has `memory_bytes`."""
    if not _has_room_for_replay(settings, specs, memory_bytes):
        raise BadInputError(
            f"replay_steps={settings.replay_steps} at rollout_length={settings.rollout_length} "
            f"needs {_estimate_replay_bytes(settings, specs) / 1e9:.1f} GB, which does not fit "
            f"beside the learner in {memory_bytes / 1e9:.1f} GB of {device} memory; "
            "lower replay_steps or raise rollout_length"
        )


def detect_device(*, use_gpu: bool) -> tuple[str, int]:
    """Return the device that a learner in this process would use, and its bytes of memory."""
    import torch

    if use_gpu and torch.cuda.is_available():
        return "cuda", torch.cuda.get_device_properties(0).total_memory
    return "cpu", get_memory_limit()


def _has_room_for_replay(settings: Settings, specs: Mapping[str, TaskSpec], memory: int) -> bool:
    return _estimate_replay_bytes(settings, specs) <= max(memory - _BASE_PROCESS_BYTES, memory / 2)


def _estimate_replay_bytes(settings: Settings, specs: Mapping[str, TaskSpec]) -> int:
    """A segment stores `rollout_length` new frames, plus the frames of its first observation."""
    padded = get_padded_spec([specs.get(task, TaskSpec(1)) for task in settings.tasks])
    observation = padded.allocate_observations()
    frames_per_step = 1 + (len(observation) + settings.burn_in_steps) / settings.rollout_length
    step_bytes = frames_per_step * observation[0].nbytes + _REPLAY_BYTES_PER_STEP
    step_bytes += 4 * (settings.state_size / settings.rollout_length + sum(padded.action_shape))
    return int(settings.replay_steps * step_bytes) if settings.reuse > 1 else 0


def _resolve_auto[Value](requested: Any, default: Value) -> Value:
    return default if requested == "auto" else requested


def _get_default_actor_count(capacity: Capacity, threads: int) -> int:
    """Return one more than the cores that the learner leaves, to use the learner's idle time."""
    return max(1, capacity.cores - threads + 1)


def _get_default_env_count(actors: int, steps: int | None, device: str) -> int:
    """Cap the count at max(32, `steps` // 4000), so that episodes complete within the budget."""
    env_count = actors * _ENVS_PER_ACTOR[device]
    return min(env_count, max(_MIN_ENV_COUNT, steps // _MIN_STEPS_PER_ENV)) if steps else env_count
