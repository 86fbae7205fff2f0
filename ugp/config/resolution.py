"""Combining defaults, a preset, a file, flags and a stored run into one validated `Settings`."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from ugp.config.defaults import Specs, check_spaces, select_defaults
from ugp.config.loading import Layer, add_error_context, normalize_keys, read_toml, validate
from ugp.config.schema import (
    FIRST_PHASE_METHODS,
    MAX_TASKS,
    PRESETS,
    SPELLINGS,
    Budget,
    Continuation,
    Experiment,
    Settings,
    needs_no_source,
)
from ugp.config.streams import SCHEDULE_SETTINGS, check_stream, select_stream_defaults
from ugp.errors import BadInputError, convert_value_errors
from ugp_envs.definitions import TABLES, define_tasks
from ugp_envs.names import check_definition_name, resolve_tasks
from ugp_envs.registry import inspect_task, is_built_in
from ugp_envs.spec import TaskSpec

# The settings that an agent's weights depend on, and the part of the agent that each determines.
_ARCHITECTURE_SETTINGS = {
    "recipe": "trunk",
    "trunk": "trunk",
    "layers": "trunk",
    "protocol": "observations",
    "full_action_set": "heads",
    "loss": "heads",
    "core": "heads",
    "heads": "heads",
}
# These describe the hardware of one invocation, so a resumed run does not inherit them.
HARDWARE_SETTINGS = ("actors", "threads", "device", "queue_size")


def read_config(path: Path) -> Layer:
    """Return the validated settings of a TOML file."""
    with add_error_context(path):
        return validate_layer(normalize_keys(read_toml(path)))


def merge_request(*layers: Mapping[str, Any]) -> Layer:
    """Validate and merge the user's explicit settings. Later layers take precedence."""
    return merge_layers(*map(validate_layer, layers))


def resolve(
    request: Layer, stored_specs: Specs | None = None, related: Collection[TaskSpec] = ()
) -> Settings:
    """Return the settings of a new run: `request`, then its preset, then the defaults.

    `stored_specs` has the tasks of a stored agent. Other tasks are probed. The default loss and
    preprocessing also suit the tasks of `related`, so that a study's arms are comparable.
    """
    tasks = request.get("tasks", Settings.model_fields["tasks"].default)
    specs = dict(stored_specs or {})
    explicit = PRESETS[request.get("preset", "default")] | request
    new_tasks = [task for task in tasks if task not in specs]
    observations = request.get("observations")
    observations = observations or _select_observations(
        explicit, new_tasks, [*specs.values(), *related]
    )
    specs |= {task: probe_spec(task, observations) for task in new_tasks}
    defaults = select_defaults(specs.values(), explicit, related) | {"observations": observations}
    request = _drop_unused_retention(request)
    defaults |= select_stream_defaults(explicit | {"tasks": tasks})
    request = request | {"define": {task: TABLES[task] for task in specs if task in TABLES}}
    settings = validate(Settings, merge_layers(defaults, _expand_preset(request, specs)))
    check_stream(settings, specs)
    check_spaces(settings, specs)
    return settings


def resolve_resumption(request: Layer, stored: Settings) -> Settings:
    """Return `stored` updated by `request`. Raises if that would change the experiment."""
    fixed = [
        *Experiment.model_fields,
        *(Continuation.model_fields if stored.has_retention else ["source", "retention"]),
    ]
    if not stored.has_retention:
        request = _drop_unused_retention(request)
    tables = request.get("define", {})
    request = request | {"define": {k: tables.get(k, v) for k, v in stored.define.items()}}
    preset = PRESETS[request.get("preset", "default")]
    preset_budget = {name: preset[name] for name in Budget.model_fields if name in preset}
    inherited = stored.model_dump(exclude=set(HARDWARE_SETTINGS))
    settings = validate(Settings, merge_layers(inherited, preset_budget, request))
    if sorted(settings.tasks) == sorted(stored.tasks) and not stored.is_stream:
        settings = settings.model_copy(update={"tasks": stored.tasks})
    differences = [
        f"{SPELLINGS.get(name, name)} is {inherited[name]}, not {getattr(settings, name)}"
        for name in fixed
        if getattr(settings, name) != inherited[name]
    ]
    if differences:
        raise BadInputError(
            f"the run directory contains a different experiment ({'; '.join(differences)}); "
            "choose another --run-dir"
        )
    return settings


def resolve_continuation(request: Layer, source: Settings, specs: Specs) -> Settings:
    """Return the settings of a new run that starts from an agent and inherits its experiment.

    `specs` has that agent's tasks.
    """
    excluded = {"observations", *SCHEDULE_SETTINGS, *(["cooldown"] if source.is_stream else [])}
    inherited = source.model_dump(include=Experiment.model_fields.keys() - excluded)
    if request.get("preset", source.preset) != source.preset:
        inherited = {"protocol_version": source.protocol_version}
    if request.get("plasticity", source.plasticity) != source.plasticity:
        inherited.pop("plasticity_options", None)
    for name, table in source.define.items():
        if request.get("define", {}).get(name, table) != table:
            raise BadInputError(f"{request['source']} defines {name} differently; use a new name")
    if "preset" in request:
        request = _expand_preset(request, specs)
    settings = resolve(merge_layers(inherited, request), specs)
    for name, part in _ARCHITECTURE_SETTINGS.items():
        if (requested := getattr(settings, name)) != (actual := getattr(source, name)):
            raise BadInputError(
                f"the {part} of {request['source']} would not fit: "
                f"its {name} is {actual}, not {requested}"
            )
    if settings.retention in FIRST_PHASE_METHODS and (
        settings.retention != source.retention or source.is_stream
    ):
        raise BadInputError(
            f"{settings.retention} records each task while it is trained, and {request['source']} "
            f"was trained without it; give --retention {settings.retention} from the first phase on"
        )
    if settings.protocol_id != source.protocol_id:
        raise BadInputError(f"{request['source']} has protocol_version {source.protocol_version}")
    if len({*specs, *settings.tasks}) > MAX_TASKS:
        raise BadInputError(f"an agent has at most {MAX_TASKS} tasks, the old ones included")
    return settings


def canonicalize_tasks(names: tuple[str, ...], protocol: str | None) -> Layer:
    """Return the `tasks` setting for `names`, and `protocol` if one is given or implied."""
    with convert_value_errors():
        tasks, protocol = resolve_tasks(names, protocol)
    return {"tasks": tuple(tasks)} | ({"protocol": protocol} if protocol else {})


def probe_spec(task: str, observations: str) -> TaskSpec:
    """Return the spec of a new task under the `observations` setting.

    A built-in task is not constructed, so its `action_count` is a placeholder.
    """
    with convert_value_errors():
        return TaskSpec(1) if is_built_in(task) else inspect_task(task, observations).spec


def probe_specs(settings: Settings) -> dict[str, TaskSpec]:
    tasks = (task for task in settings.tasks if not is_built_in(task))
    return {task: probe_spec(task, settings.observations) for task in tasks}


def validate_layer(layer: Mapping[str, Any]) -> Layer:
    """Return `layer` with parsed values and canonical task names."""
    values = validate(Settings, layer).model_dump(include=set(layer))
    with convert_value_errors():
        for name in values.get("define", {}):
            check_definition_name(name)
    define_tasks(values.get("define", {}))
    if "tasks" in values:
        values |= canonicalize_tasks(values["tasks"], values.get("protocol"))
    return values


def merge_layers(*layers: Mapping[str, Any]) -> Layer:
    """Merge from left to right. A budget replaces any earlier one, whatever its unit."""
    merged: Layer = {}
    for layer in layers:
        if any(layer.get(unit) for unit in Budget.model_fields):
            merged = {key: value for key, value in merged.items() if key not in Budget.model_fields}
        merged |= layer
    return merged


def _select_observations(request: Layer, tasks: Sequence[str], others: Sequence[TaskSpec]) -> str:
    """A picture keeps its colour, unless the user's choice of trunk reads only grey images."""
    new_specs = [probe_spec(task, "native") for task in tasks]
    has_images = any(spec.uses_image_trunk for spec in [*others, *new_specs])
    trunk = request.get("trunk", "columns" if has_images else "mlp")
    if trunk == "mlp" or not any(spec.is_picture for spec in new_specs):
        return "native"
    allows_encoders = ":" not in trunk and request.get("preset") != "paper"
    return "both" if has_images and allows_encoders else "detect"


def _expand_preset(request: Layer, specs: Specs) -> Layer:
    is_flat = not any(spec.uses_image_trunk for spec in specs.values())
    excluded = {"trunk"} if is_flat else set()  # a preset's trunk reads images
    if not request.get("source") and request.get("schedule", "joint") == "joint":
        excluded |= Continuation.model_fields.keys()
    preset = PRESETS[request.get("preset", "default")]
    return merge_layers({k: v for k, v in preset.items() if k not in excluded}, request)


def _drop_unused_retention(request: Layer) -> Layer:
    """Remove the retention settings of a run that has no use for them. Raises for explicit ones."""
    is_stream = request.get("schedule", "joint") != "joint"
    if request.get("source") or is_stream or needs_no_source(request.get("retention", "none")):
        return request
    ignorable = [("retention", "none"), *PRESETS[request.get("preset", "default")].items()]
    for name in Continuation.model_fields:
        if name in request and (name, request[name]) not in ignorable:
            raise BadInputError(
                f"{name} applies only to a run that continues another, with --from, or to a stream"
            )
    return {name: value for name, value in request.items() if name not in Continuation.model_fields}
