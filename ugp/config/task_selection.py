"""Matching the tasks that the user names with those of a stored agent."""

import logging
from collections.abc import Collection, Mapping

from ugp.config.resolution import canonicalize_tasks
from ugp.config.schema import EpisodeOptions, Settings
from ugp.errors import BadInputError, convert_value_errors
from ugp_envs.atari import FULL_ACTION_SET_SUFFIX, get_protocol
from ugp_envs.registry import inspect_task, is_built_in
from ugp_envs.spec import TaskSpec

logger = logging.getLogger(__name__)


def select_tasks(
    options: EpisodeOptions, trained: Settings, specs: Mapping[str, TaskSpec]
) -> tuple[tuple[str, ...], str]:
    """Return the tasks and the protocol id for a stored agent: its own, unless `options` differ."""
    selected = canonicalize_tasks(options.tasks or tuple(specs), options.protocol)
    check_task_specs({task: specs[match_task(task, specs)] for task in selected["tasks"]})
    if (name := selected.get("protocol", trained.protocol)) == trained.protocol:
        return selected["tasks"], trained.protocol_id
    is_full = get_protocol(trained.protocol_id).has_full_action_set
    if get_protocol(name).has_full_action_set and not is_full:
        raise BadInputError(f"the {name} protocol has 18 actions, and the agent the minimal sets")
    return selected["tasks"], name + FULL_ACTION_SET_SUFFIX * is_full


def match_task(name: str, tasks: Collection[str]) -> str:
    """Return the one of an agent's `tasks` that `name` spells."""
    task = name if name in tasks else canonicalize_tasks((name,), None)["tasks"][0]
    if task not in tasks:
        raise BadInputError(f"the agent has no head for {task}; its tasks are {', '.join(tasks)}")
    return task


def check_task_specs(specs: Mapping[str, TaskSpec]) -> None:
    """Raise for a task that cannot be imported, or whose spaces have changed since training."""
    for task, expected in specs.items():
        if is_built_in(task):
            continue
        with convert_value_errors():
            inspection = inspect_task(task, expected)
        if inspection.spec != expected:
            raise BadInputError(
                f"{task} now has {inspection.spec}, but the agent learned {expected}"
            )
        if wrapper := inspection.stateful_wrapper:
            logger.warning(
                f"{task}: the state of its wrapper {wrapper} was not stored with the agent, "
                "so scores differ from those of training."
            )
