"""A stream of tasks within one run: its schedule, and the settings that its learner may see."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ugp.config.schema import Budget, Settings
from ugp.errors import BadInputError, convert_value_errors
from ugp_envs.padding import pad_specs
from ugp_envs.spec import TaskSpec

ACTING_HEAD = "head"  # the only task that a stream's predictors know
SCHEDULE_SETTINGS = ("schedule", "task_steps", "task_labels", "max_heads")
_BOUNDARY_METHODS = ("packnet", "progress-compress")  # they act ahead of a phase's known end
_DEFAULT_CYCLES = 2


class TaskSchedule:
    """Visit v lasts from step v·`task_steps` to the next multiple."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._rng = settings, np.random.default_rng([settings.seed, 2**32])
        self._random_indices = [0]

    def get_visit(self, step: int) -> int:
        """Actors run slightly past the budget, which begins no further visit."""
        last_step = (self._settings.steps or step + 1) - 1
        return min(step, last_step) // self._settings.task_steps

    def get_task(self, visit: int) -> str:
        """Under "random", the first task comes first, and each visit has another than the last."""
        tasks, indices = self._settings.tasks, self._random_indices
        if self._settings.schedule == "sequential" or len(tasks) == 1:
            return tasks[visit % len(tasks)]
        while len(indices) <= visit:
            indices.append(int(indices[-1] + self._rng.integers(1, len(tasks))) % len(tasks))
        return tasks[indices[visit]]


def select_stream_defaults(explicit: Mapping[str, Any]) -> dict[str, Any]:
    """Return what a schedule and an update rule in the `explicit` settings add to the defaults."""
    values: dict[str, Any] = {}
    if is_stream := explicit.get("schedule", "joint") != "joint":
        values["cooldown"] = 0.0  # the last tasks must be learned as fast as the first
        if not any(explicit.get(unit) for unit in Budget.model_fields):
            task_steps = explicit.get("task_steps", Settings.model_fields["task_steps"].default)
            values["steps"] = _DEFAULT_CYCLES * len(explicit["tasks"]) * task_steps
    if explicit.get("update_rule", "gradient") != "gradient":
        values |= {"replay_steps": 2048} | ({"max_heads": 1} if is_stream else {})
        values |= {"retention": "none"} if is_stream or explicit.get("source") else {}
    return values


def check_stream(settings: Settings, specs: Mapping[str, TaskSpec]) -> None:
    """Raise for settings that a schedule, or its absence, or the update rule does not support."""
    if settings.update_rule != "gradient":
        _check_meta_update(settings)
    if not settings.is_stream:
        for name in SCHEDULE_SETTINGS:
            if getattr(settings, name) != Settings.model_fields[name].default:
                raise BadInputError(f"{name} needs --schedule sequential or random")
        return
    if settings.source:
        raise BadInputError("a stream starts from scratch; give --schedule or --from, not both")
    if settings.retention in _BOUNDARY_METHODS:
        raise BadInputError(
            f"{settings.retention} must know in advance when a task ends, which a stream does "
            "not tell; use a study's sequence, or another retention method"
        )
    update_steps = settings.replay_steps if settings.has_epochs else settings.new_step_count
    if settings.task_steps < 2 * update_steps:
        name = "replay_steps" if settings.has_epochs else "batch_size"
        raise BadInputError(
            f"task_steps must be at least {2 * update_steps:,}, twice the steps collected "
            f"before an update, got {settings.task_steps:,}; raise it, or lower {name}"
        )
    with convert_value_errors():
        pad_specs(specs)


def _check_meta_update(settings: Settings) -> None:
    requirements = {
        "a loss other than sac": settings.loss == "sac",
        "retention none": settings.has_retention and settings.retention != "none",
        "plasticity none": settings.plasticity != "none",
        "hidden task labels and max_heads 1 in a stream": settings.is_stream
        and (settings.task_labels == "given" or settings.max_heads > 1),
    }
    for requirement, is_violated in requirements.items():
        if is_violated:
            raise BadInputError(f"update_rule {settings.update_rule} needs {requirement}")


def get_head_name(index: int) -> str:
    return f"{ACTING_HEAD}-{index}"


def hide_schedule(settings: Settings, head: str = ACTING_HEAD) -> Settings:
    """Return the settings of a stream with `head` as their only task, and nothing of the schedule.

    To the retention method, they describe a phase that continues earlier ones.
    """
    if not settings.is_stream:
        return settings
    hidden = ("define", *SCHEDULE_SETTINGS)
    defaults = {name: Settings.model_fields[name].default for name in hidden}
    evaluated = "all" if settings.evaluated == "all" else "none"
    changes = {"tasks": (head,), "source": "stream", "evaluated": evaluated}
    return settings.model_copy(update=defaults | changes)


def hide_specs(specs: Mapping[str, TaskSpec]) -> dict[str, TaskSpec]:
    """Return the one spec that the padded `specs` of a stream share, for `ACTING_HEAD`."""
    return {ACTING_HEAD: next(iter(specs.values()))._replace(own_sizes=())}
