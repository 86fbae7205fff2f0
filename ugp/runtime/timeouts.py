"""The timeouts of a run, all derived from `hang_seconds`."""

from dataclasses import dataclass

from ugp.config.resource_plan import ResourcePlan
from ugp.config.schema import Settings

_SECONDS_PER_ENV_STEP = 0.02
_SECONDS_PER_FISHER_OBSERVATION = 0.02
_SECONDS_PER_RECALLED_OBSERVATION = 0.001
_MIN_STARTUP_SECONDS = 30  # for starting a process and importing torch


@dataclass(frozen=True, kw_only=True)
class Timeouts:
    """Seconds after which each operation counts as hung."""

    rollout: float
    actor_startup: float
    predictor_ping: float
    service_startup: float
    training_slice: float
    consolidation_per_task: float


def get_timeouts(
    settings: Settings, plan: ResourcePlan, env_construction_seconds: float, restart_count: int = 0
) -> Timeouts:
    """Return the timeouts, given the seconds that constructing one env of each task takes.

    The services' timeouts grow with `restart_count`, so that a slow learner gets to finish.
    """
    rollout_steps = plan.envs_per_task * settings.concurrent_task_count * settings.rollout_length
    stepping = settings.hang_seconds + rollout_steps * _SECONDS_PER_ENV_STEP
    # A rollout includes this too, because an env that raises is constructed again.
    construction = 2 * plan.envs_per_task * env_construction_seconds
    consolidation = (
        settings.fisher_states * _SECONDS_PER_FISHER_OBSERVATION
        + settings.recall_steps * _SECONDS_PER_RECALLED_OBSERVATION
    )
    service, scale = 3 * settings.hang_seconds, 1 + restart_count
    return Timeouts(
        rollout=stepping + construction,
        actor_startup=max(3 * stepping, _MIN_STARTUP_SECONDS) + construction,
        predictor_ping=scale * settings.hang_seconds,
        service_startup=scale * max(service, _MIN_STARTUP_SECONDS),
        training_slice=scale * service,
        consolidation_per_task=scale * (service + consolidation),
    )
