"""From task names as users type them to one canonical name for each task."""

import difflib
import re
from collections.abc import Mapping, Sequence

from ugp_envs import user_code
from ugp_envs.atari import RomSpec, format_variant_name, get_atari_roms
from ugp_envs.catch import MOVES
from ugp_envs.definitions import TABLES
from ugp_envs.gym import get_registered_ids
from ugp_envs.packages import register_package_of

_BUILT_IN_PATTERN = re.compile(
    r"(?:ale_py:)?(?:ale/)?(?P<game>.*?)(?:-v5|(?P<suffix>deterministic-v4|noframeskip-v[04]))?"
    r"(?:[\s_@-]m(?:ode)?(?P<mode>\d{1,3}))?"
    r"(?:(?(mode)[\s_-]?|[\s_@-])d(?:ifficulty)?(?P<difficulty>\d{1,3}))?",
    re.DOTALL,
)
_MAX_NAME_LENGTH = 200
# The protocols that each suffix of a Gym id stands for. The first is its default.
_PROTOCOLS_BY_SUFFIX = {
    "deterministic-v4": ("deterministic",),
    "noframeskip-v4": ("noop", "cora"),
    "noframeskip-v0": ("sticky", "machado"),
}


def resolve_tasks(names: Sequence[str], protocol: str | None) -> tuple[list[str], str | None]:
    """Return the canonical names, and the protocol that `protocol` or the names select."""
    tasks, suffixes = zip(*map(_parse_name, names), strict=True)
    for task in tasks:
        if tasks.count(task) > 1:
            raise ValueError(f"{task} is named twice")
    implied = {
        name: _PROTOCOLS_BY_SUFFIX[suffix]
        for name, suffix in zip(names, suffixes, strict=True)
        if suffix
    }
    plain_games = [n for n, t in zip(names, tasks, strict=True) if RomSpec.from_task(t)]
    plain_games = [name for name in plain_games if name not in implied]
    for name, protocols in implied.items():
        if protocol is None and plain_games and protocols[0] != "sticky":
            conflict = f"{plain_games[0]} does not"
        elif (protocol := protocol or protocols[0]) not in protocols:
            conflict = f"the protocol is {protocol}"
        else:
            continue
        raise ValueError(
            f"{name} means the {protocols[0]} protocol but {conflict}; "
            "all tasks of a run share one protocol"
        )
    return list(tasks), protocol


def check_definition_name(name: str) -> None:
    """Raise if `name` would be read as another task, and not as its `[define]` table."""
    try:
        is_taken = _parse_name(name)[0] not in TABLES
    except ValueError:
        is_taken = False
    if is_taken or name.lower() in get_registered_ids():
        raise ValueError(f"define.{name}: {name} is already the name of a task")


def _parse_name(name: str) -> tuple[str, str | None]:
    """Return the canonical name, and the suffix of `name` that selects a protocol, if any."""
    if len(name := name.strip()) > _MAX_NAME_LENGTH:
        raise ValueError(f"a task name has at most {_MAX_NAME_LENGTH} characters, got {len(name)}")
    match = _BUILT_IN_PATTERN.fullmatch(name.lower())
    assert match is not None
    spelling = re.sub(r"[\s_*.'-]", "", match["game"])
    built_in = {task.lower(): task for task in [*get_atari_roms(), *MOVES]}
    variant = [None if n is None else int(n) for n in (match["mode"], match["difficulty"])]
    if (task := built_in.get(spelling)) and variant != [None, None]:
        if not RomSpec.from_task(task):
            raise ValueError(f"{task} has no modes or difficulties")
        task = format_variant_name(task, *variant)
    if task:
        return task, match["suffix"]
    if defined := {task.lower(): task for task in TABLES}.get(name.lower()):
        return defined, None
    register_package_of(name)
    if ":" in name and not name.lower().startswith("ale_py:"):
        return _resolve_in_module(name), None
    if name.lower() in (ids := get_registered_ids()):
        register_package_of(ids[name.lower()])  # Gymnasium registers MuJoCo's ids without it
        return ids[name.lower()], None
    unversioned = re.sub(r"(deterministic)?v\d$", "", spelling)
    hint = f"the nearest is {_find_nearest(unversioned, ids | built_in)}"
    if unversioned not in built_in and re.search(r"-v\d+$", name):
        hint += f", and one that a module registers is named MODULE:{name}"
    raise ValueError(f"unknown task {name!r}; {hint}")


def _resolve_in_module(name: str) -> str:
    module, _, attribute = user_code.canonicalize_name(name).partition(":")
    if hasattr(user_code.import_module(module), attribute):
        return f"{module}:{attribute}"
    if attribute.lower() not in (ids := get_registered_ids()):
        raise ValueError(
            f"{user_code.get_module_path(module)} neither defines nor registers {attribute}; "
            f"the nearest id is {_find_nearest(attribute.lower(), ids)}"
        )
    return f"{module}:{ids[attribute.lower()]}"


def _find_nearest(spelling: str, names: Mapping[str, str]) -> str:
    return names[difflib.get_close_matches(spelling[:50], names, n=1, cutoff=0)[0]]
