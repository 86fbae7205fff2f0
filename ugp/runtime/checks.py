"""Validating the user's code on the driver, so that errors are reported before Ray starts."""

from collections.abc import Iterable, Mapping
from typing import get_args

from ugp.config.defaults import check_action_spaces
from ugp.config.resolution import probe_spec
from ugp.config.schema import Settings
from ugp.continual.registry import PluginKind, load_plugin_class
from ugp.errors import BadInputError, convert_value_errors
from ugp.runtime.cluster import check_device
from ugp_envs.errors import wrap_user_errors
from ugp_envs.registry import inspect_task, is_built_in
from ugp_envs.spec import TaskSpec


def check_agent(settings: Settings, specs: Mapping[str, TaskSpec]) -> None:
    """Load a user's trunk and loss. Built-in ones are skipped, which avoids importing torch."""
    if ":" in settings.trunk:
        from ugp.models.encoders import build_trunk

        vectors = any(spec.vector_size for spec in specs.values())
        build_trunk(settings.trunk, ga3c=settings.layers == "ga3c", vectors=vectors)
    if ":" in settings.loss:
        from ugp.objectives.registry import load_objective_class

        supported = load_objective_class(settings.loss).action_spaces
        all_specs = {task: TaskSpec(1) for task in settings.tasks} | dict(specs)
        check_action_spaces(settings, supported, all_specs)


def check_run(settings: Settings, specs: Mapping[str, TaskSpec]) -> None:
    """Validate the device and the user's classes. `specs` may omit the built-in tasks."""
    check_device(settings.device)
    check_agent(settings, specs)
    for kind in get_args(PluginKind):
        if ":" in (name := getattr(settings, kind)) or getattr(settings, f"{kind}_options"):
            with convert_value_errors(), wrap_user_errors(name):
                load_plugin_class(settings, kind)


def check_wrappers(tasks: Iterable[str], observations: str) -> None:
    """Raise for a task to be learned whose wrapper carries state from one episode to the next."""
    for task in (task for task in tasks if not is_built_in(task)):
        if wrapper := inspect_task(task, probe_spec(task, observations)).stateful_wrapper:
            raise BadInputError(
                f"{task}: the wrapper {wrapper} keeps state across episodes, which evaluation "
                "would not share with training; remove it or freeze its state "
                "(ugp normalises observations and rewards itself)"
            )
