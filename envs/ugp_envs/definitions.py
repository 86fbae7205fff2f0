"""Tasks that a `[define.NAME]` table derives from a Gymnasium env.

The tables are process-wide, because tasks are passed around by name. Storing one imports nothing.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from ugp_envs import user_code
from ugp_envs.episode_info import ScoreFromInfo

TABLES: dict[str, Mapping[str, Any]] = {}
_built: dict[str, tuple[tuple[Any, ...], EnvSpec]] = {}  # by name: the arguments, and their spec


def define_tasks(tables: Mapping[str, Mapping[str, Any]]) -> None:
    TABLES.update(tables)


def build_defined_spec(name: str, base: EnvSpec) -> EnvSpec:
    """Return the spec of the task `name` on `base`: the same object while nothing has changed."""
    table = TABLES[name]
    wrappers = [user_code.find(wrapper) for wrapper in table["wrappers"]]
    for wrapper_name, wrapper in zip(table["wrappers"], wrappers, strict=True):
        if not (isinstance(wrapper, type) and issubclass(wrapper, gymnasium.Wrapper)):
            raise ValueError(f"{wrapper_name} is not a subclass of gymnasium.Wrapper")
    arguments = base, table["kwargs"], table["attributes"], wrappers, table["score"]
    if name not in _built or _built[name][0] != arguments:
        _built[name] = arguments, EnvSpec("Defined", partial(_make_defined_env, *arguments))
    return _built[name][1]


def _make_defined_env(
    base: EnvSpec,
    kwargs: Mapping[str, Any],
    attributes: Mapping[str, Any],
    wrappers: Sequence[type[gymnasium.Wrapper]],
    score_key: str,
    **render_kwargs: Any,
) -> gymnasium.Env:
    env = gymnasium.make(base, **{"disable_env_checker": True, **kwargs, **render_kwargs})
    for attribute, value in attributes.items():
        if not hasattr(env.unwrapped, attribute):
            raise ValueError(f"{type(env.unwrapped).__name__} has no attribute {attribute!r}")
        setattr(env.unwrapped, attribute, value)
    for wrapper in wrappers:
        env = wrapper(env)
    return ScoreFromInfo(env, score_key) if score_key else env
