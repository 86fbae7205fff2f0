"""The plug-ins by name, and what each one needs. Importing this does not import torch."""

import pkgutil
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

from ugp.config.schema import FIRST_PHASE_METHODS, Settings
from ugp.continual.options import convert_options, format_option
from ugp.storage.checkpoint import Checkpoint
from ugp_envs import user_code

if TYPE_CHECKING:
    from ugp.continual.context import TrainingContext
    from ugp.continual.retention import Retention

PluginKind = Literal["retention", "plasticity"]


class MethodSpec(NamedTuple):
    """What the driver must know of a method without importing its class."""

    class_path: str  # within `ugp.continual`
    # The old tasks whose envs it runs at the start of a phase.
    required_tasks: Literal["none", "unconsolidated", "all"] = "none"


METHODS = {
    "none": MethodSpec("retention:Retention"),
    "clear": MethodSpec("clear:Clear", "unconsolidated"),
    "clear-original": MethodSpec("clear_original:OriginalClear"),
    "ewc": MethodSpec("ewc:EWC", "all"),
    "online-ewc": MethodSpec("ewc:OnlineEWC", "unconsolidated"),
    "l2": MethodSpec("l2:L2"),
    "lwf": MethodSpec("lwf:LwF"),
    "mas": MethodSpec("mas:MAS", "unconsolidated"),
    "packnet": MethodSpec("packnet:PackNet"),
    "progress-compress": MethodSpec("progress_compress:ProgressCompress", "unconsolidated"),
    "si": MethodSpec("si:SynapticIntelligence"),
    "redo": MethodSpec("redo:ReDo"),
    "continual-backprop": MethodSpec("continual_backprop:ContinualBackprop"),
    "shrink-perturb": MethodSpec("shrink_perturb:ShrinkPerturb"),
    "l2-init": MethodSpec("l2_init:L2Init"),
}


def list_required_tasks(settings: Settings, source: Checkpoint) -> list[str]:
    """Return the old tasks whose envs a new phase that continues `source` must be able to run."""
    old_tasks = [task for task in source.specs if task not in settings.tasks]
    spec = METHODS.get(settings.retention, MethodSpec("", "unconsolidated"))
    unconsolidated = _list_unconsolidated_tasks("retention", settings, old_tasks, source)
    return {"none": [], "all": old_tasks}.get(spec.required_tasks, unconsolidated)


def needs_observations(retention: str) -> bool:
    """Return whether the method may ask for observations of old tasks."""
    return retention not in METHODS or METHODS[retention].required_tasks != "none"


def describe_method(settings: Settings, kind: PluginKind = "retention") -> str:
    """Return the method's name with its strength and options, such as "ewc at λ = 1"."""
    name = getattr(settings, kind)
    if kind == "retention" and settings.uses_ewc_lambda:
        name += f" at λ = {settings.ewc_lambda:g}"
    options = getattr(settings, f"{kind}_options").items()
    return name + "".join(f", {key} = {format_option(value)}" for key, value in options)


def runs_in_first_phase(retention: str) -> bool:
    """Return whether a study's first phase needs the method. A user's class is imported."""
    if ":" not in retention:
        return retention in FIRST_PHASE_METHODS
    method = user_code.find(retention)
    base = pkgutil.resolve_name("ugp.continual.retention:Retention")
    hooks = ("after_update", "on_phase_end")
    return any(getattr(method, hook, None) is not getattr(base, hook) for hook in hooks)


def load_plugin_class(settings: Settings, kind: PluginKind) -> "type[Retention]":
    """Return a subclass of the method's class, whose attributes the options override."""
    from ugp.continual.retention import Retention

    name = getattr(settings, kind)
    method = name in METHODS and pkgutil.resolve_name(f"ugp.continual.{METHODS[name].class_path}")
    method = method or user_code.find(name)
    if not (isinstance(method, type) and issubclass(method, Retention)):
        raise ValueError(f"a {kind} method must be a subclass of ugp.Retention")
    options = convert_options(method, getattr(settings, f"{kind}_options"))
    if kind == "retention" and settings.uses_ewc_lambda and "strength" in options:
        raise ValueError("give ewc_lambda or the option strength, not both")
    return type(method.__name__, (method,), options)


def build_plugin(
    kind: PluginKind,
    context: "TrainingContext",
    old_tasks: Sequence[str],
    previous: Checkpoint | None,
) -> "Retention":
    """Return the run's method, with its state from `previous`, a resumed or source checkpoint."""
    from ugp.continual.retention import Retention

    agent, settings = context.objective.agent, context.objective.settings
    if kind == "retention" and not old_tasks:
        is_needed = runs_in_first_phase(settings.retention) if settings.source else True
        if not (settings.has_retention and is_needed):
            return Retention(agent, settings, old_tasks)
    method_class = load_plugin_class(settings, kind)
    method_class.context = context
    method = method_class(agent, settings, old_tasks)
    if previous and _has_method_state(kind, settings, previous):
        method.load(getattr(previous, kind))
        unconsolidated = _list_unconsolidated_tasks(kind, settings, old_tasks, previous)
        method.unconsolidated_tasks = tuple(unconsolidated)
    return method


def _has_method_state(kind: PluginKind, settings: Settings, previous: Checkpoint) -> bool:
    is_same_method = getattr(previous.settings, kind) == getattr(settings, kind)
    return is_same_method and bool(getattr(previous, kind))


def _list_unconsolidated_tasks(
    kind: PluginKind, settings: Settings, old_tasks: Sequence[str], previous: Checkpoint
) -> list[str]:
    consolidated = previous.old_tasks if _has_method_state(kind, settings, previous) else ()
    return [task for task in old_tasks if task not in consolidated]
