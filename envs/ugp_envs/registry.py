"""From a canonical task name to its envs."""

import sys
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from types import FunctionType
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator

from ugp_envs import user_code
from ugp_envs.atari import AtariEnv, RomSpec, get_protocol
from ugp_envs.catch import MOVES, CatchEnv
from ugp_envs.definitions import TABLES, build_defined_spec
from ugp_envs.env_batch import EnvBatch
from ugp_envs.errors import wrap_user_errors
from ugp_envs.gym import GymEnv
from ugp_envs.handler import MAX_ACTIONS, FrameCallback, Handler
from ugp_envs.layout import MAX_VECTOR_SIZE
from ugp_envs.names import resolve_tasks
from ugp_envs.packages import register_package_of
from ugp_envs.probe import TaskInspection, probe_gym_env
from ugp_envs.seeding import derive_seeds, preserve_global_generators, seed_global_generators
from ugp_envs.sequential import SequentialHandler
from ugp_envs.spec import TaskSpec

HandlerFactory = Callable[[list[int]], Handler]

# By task and requested reader: the definition that was probed, and the result.
_inspections: dict[tuple[str, TaskSpec | str], tuple[Any, TaskInspection]] = {}


def is_built_in(task: str) -> bool:
    return task in MOVES or RomSpec.from_task(task) is not None


def make_env_batch(
    task: str, *, protocol: str, count: int, seed: Sequence[int], spec: TaskSpec | None = None
) -> EnvBatch:
    """Build `count` envs of `task` that reset automatically, each with its own seed."""
    factory = get_handler_factory(task, protocol, spec)
    return EnvBatch(task, factory, derive_seeds(seed, task, count), spec=spec)


def get_handler_factory(
    task: str, protocol: str, spec: TaskSpec | None, on_frame: FrameCallback | None = None
) -> HandlerFactory:
    """Return a function from seeds to a handler, which passes any rendered frames to `on_frame`.

    `spec` selects the preprocessing of a Gymnasium env. Without it, the env is probed.
    """
    if task in MOVES:
        return partial(SequentialHandler, partial(CatchEnv, task))
    if rom := RomSpec.from_task(task):
        build_atari_env = partial(AtariEnv, rom, get_protocol(protocol), on_frame=on_frame)
        return partial(SequentialHandler, build_atari_env, reward_limit=1)
    if (env_spec := _get_env_spec(definition := find_definition(task))) is None:
        return partial(_build_user_handler, definition)
    spec = spec.unpadded if spec else inspect_task(task).spec
    return partial(SequentialHandler, partial(GymEnv, env_spec, spec, on_frame=on_frame))


def inspect_task(task: str, layout: TaskSpec | str | None = None) -> TaskInspection:
    """Probe a task that is not built in, once. Raises `ValueError` if ugp cannot run it.

    `layout` is a value of the `observations` setting, or the spec that a stored agent was trained
    with, whose preprocessing is then kept.
    """
    layout = layout or "native"
    if isinstance(layout, TaskSpec) and layout.own_sizes:
        return inspect_task(task, layout.unpadded).pad_to(layout)
    with wrap_user_errors(task):
        definition = find_definition(task)
        if isinstance(definition, EnvSpec) and task.rpartition(":")[0] in ("", "__main__"):
            user_code.register_object(task, _make_portable(definition))
        for (other, requested), (probed, inspection) in _inspections.items():
            if other == task and probed is definition and layout in (requested, inspection.spec):
                return inspection
        with preserve_global_generators():
            inspection = _probe(task, definition, layout)
    _inspections[task, layout] = definition, inspection
    return inspection


def describe_input(task: str, protocol: str, stored_spec: TaskSpec | None = None) -> str:
    """Return one line on what the agent receives from `task`."""
    if is_built_in(task):
        suffix = "" if task in MOVES else f", under the {protocol} protocol"
        return f"{task}: {TaskSpec(0).describe_observations()}{suffix}"
    inspection = inspect_task(task, stored_spec)
    spec, space = inspection.spec, inspection.observation_space
    if isinstance(space, gymnasium.spaces.Box):
        source = f"{space.dtype} {list(space.shape)} as "
    else:
        source = "" if space is None else f"{type(space).__name__} as "
    return f"{task}: {source}{spec.describe_observations()}; {spec.describe_actions()}"


def find_definition(task: str) -> Any:
    """Return the `EnvSpec` that `task` is registered as, or else the object that it names."""
    if (received := user_code.get_received_object(task)) is not None:
        return received
    if task in TABLES:
        return build_defined_spec(task, _find_base_spec(TABLES[task]["id"]))
    module, _, name = task.rpartition(":")
    register_package_of(name)
    is_attribute = module and hasattr(user_code.import_module(module), name)
    return user_code.find(task) if is_attribute else gymnasium.spec(name)


def _find_base_spec(name: str) -> EnvSpec:
    (task,), _ = resolve_tasks([name], None)
    spec = None if is_built_in(task) or task in TABLES else _get_env_spec(find_definition(task))
    if spec is None:
        raise ValueError(f"its id must be a Gymnasium env, got {name!r}")
    return _make_portable(spec)


def _probe(task: str, definition: Any, layout: TaskSpec | str) -> TaskInspection:
    if env_spec := _get_env_spec(definition):
        inspection = probe_gym_env(env_spec, layout)
    else:
        start = time.monotonic()
        with closing(EnvBatch(task, partial(_build_user_handler, definition), [0])) as envs:
            seconds = time.monotonic() - start
            while envs.step([0]).errors:  # raises once the failure is persistent
                pass
        inspection = TaskInspection(spec=envs.spec, construction_seconds=seconds)
    _check_spec(inspection.spec)
    return inspection


def _check_spec(spec: TaskSpec) -> None:
    if not 1 <= spec.action_count <= MAX_ACTIONS:
        raise ValueError(f"action_count must be 1 to {MAX_ACTIONS:,}, got {spec.action_count:,}")
    if not spec.planes and not 0 <= spec.vector_size <= MAX_VECTOR_SIZE:
        raise ValueError(
            f"vector_size must be at most {MAX_VECTOR_SIZE:,}, got {spec.vector_size:,}"
        )


def _build_user_handler(handler_class: Any, seeds: list[int]) -> Handler:
    seed_global_generators(seeds[0])
    handler = handler_class(seeds)
    _check_spec(TaskSpec(handler.action_count, handler.vector_size))
    return handler


def _get_env_spec(definition: Any) -> EnvSpec | None:
    """Return the spec of a Gymnasium env, or None for a `Handler` subclass."""
    if isinstance(definition, type) and issubclass(definition, Handler):
        return None
    is_env_class = isinstance(definition, type) and issubclass(definition, gymnasium.Env)
    if is_env_class or _is_user_function(definition):
        return EnvSpec("Unregistered", definition)
    if not isinstance(definition, EnvSpec):
        raise ValueError("it is neither a ugp.Handler nor a gymnasium.Env")
    return definition


def _is_user_function(value: Any) -> bool:
    """A stored run must not be able to call a function of the standard library or a package."""
    if not isinstance(value, FunctionType):
        return False
    is_standard = value.__module__.partition(".")[0] in sys.stdlib_module_names
    return not is_standard and "-packages/" not in value.__code__.co_filename


def _make_portable(spec: EnvSpec) -> EnvSpec:
    """Replace a string entry point by its object, because workers cannot import `__main__`."""
    if isinstance(spec.entry_point, str):
        creator: Any = load_env_creator(spec.entry_point)
        return replace(spec, entry_point=creator)
    return spec
