"""Optional packages whose Gymnasium ids exist only once they are imported."""

import importlib
import importlib.util
import warnings
from typing import NamedTuple

import gymnasium


class EnvPackage(NamedTuple):
    """`name` is the import name and the extra. `registrar` is `module` or `module:function`."""

    name: str
    id_prefixes: tuple[str, ...]  # in lower case
    registrar: str


PACKAGES = (
    EnvPackage("minatar", ("minatar/",), "minatar.gym:register_envs"),
    EnvPackage("minigrid", ("minigrid-", "babyai-"), "minigrid"),
    EnvPackage("popgym", ("popgym-",), "popgym"),
    EnvPackage("metaworld", ("meta-world/",), "ugp_envs.metaworld_tasks:register_tasks"),
    EnvPackage("vizdoom", ("vizdoom",), "vizdoom.gymnasium_wrapper"),
)


_registered: set[str] = set()


def register_package_of(env_id: str) -> None:
    """Register the ids of the package that `env_id` belongs to. Raises if it is not installed."""
    if "envs.mujoco" in str(getattr(gymnasium.registry.get(env_id), "entry_point", "")):
        _require_extra("mujoco", env_id)
    for name, prefixes, registrar in PACKAGES:
        if env_id.lower().startswith(prefixes) and name not in _registered:
            _require_extra(name, env_id)
            module_name, _, function = registrar.partition(":")
            module = importlib.import_module(module_name)
            if function:
                with warnings.catch_warnings(action="ignore"):  # the user may have registered them
                    getattr(module, function)()
            _registered.add(name)


def _require_extra(name: str, env_id: str) -> None:
    if importlib.util.find_spec(name) is None:
        raise ValueError(
            f"{env_id} needs the {name} extra: in ugp's checkout, run pip install '.[{name}]'"
        )
