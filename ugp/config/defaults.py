"""The defaults that follow from the tasks' spaces, and the spaces that each setting supports."""

from collections.abc import Collection, Mapping
from typing import Any

from ugp.config.schema import Settings
from ugp.errors import BadInputError
from ugp_envs.atari import RomSpec, get_protocol
from ugp_envs.registry import is_built_in
from ugp_envs.spec import TaskSpec, get_padded_spec

Specs = Mapping[str, TaskSpec]

_MAX_REPLAY_BYTES = 2**31  # of flat frames, by default
_ALL_ACTIONS = ("Discrete", "MultiDiscrete", "Box", "unbounded Box")
_ACTION_SPACES = {"advantage": ("Discrete",), "sac": ("Box",)}  # the other losses take all

# Applied in this order over the schema's defaults, which are Atari's. A preset or an explicit
# setting overrides them.
DEFAULTS_BY_CONDITION: dict[str, dict[str, Any]] = {
    "flat frames": {"trunk": "mlp"},
    "advantage on images": {"evaluation_actions": "sharpened", "balance_tasks": True},
    "vectors": {
        "steps": 300_000,
        "learning_rate": 5e-4,
        "cooldown": 0.7,
        "trace_decay": 0.95,
        "batch_size": 512,
        "reuse": 8,
        "replay_steps": 300_000,
    },
    "ppo": {
        "steps": 1_000_000,
        "learning_rate": 1.5e-3,
        "cooldown": 0.7,
        "trace_decay": 0.8,
        "rollout_length": 16,
        "batch_size": 256,
        "reuse": 4,
        "replay_steps": 2048,
    },
    "symbols": {"steps": 2_000_000, "novelty_weight": 0.1},
    "sac": {
        "steps": 2_000_000,
        "learning_rate": 1.5e-3,
        "cooldown": 0.3,
        "trace_decay": 0.9,
        "max_gradient_norm": 0.0,
        "batch_size": 256,
        "reuse": 8,
        "replay_steps": 100_000,
    },
}

# Applied last. A stored run is found by its recipe's values, so new values need a new name.
RECIPES: dict[str, dict[str, Any]] = {
    "small": {},
    "large": {
        "trunk": "impala",
        "learning_rate": 3e-4,
        "batch_size": 256,
        "reuse": 4,
        "replay_steps": 1_000_000,
    },
}


def _select_loss(specs: Collection[TaskSpec], core: str) -> str:
    if all(spec.action_kind == "Box" and spec.is_vector for spec in specs) and core == "none":
        return "sac"
    is_discrete = all(spec.action_kind == "Discrete" for spec in specs)
    return "advantage" if is_discrete and not all(spec.is_symbolic for spec in specs) else "ppo"


def select_defaults(
    specs: Collection[TaskSpec], explicit: Mapping[str, Any], related: Collection[TaskSpec]
) -> dict[str, Any]:
    """Return the defaults for tasks of `specs`, given the `explicit` settings.

    The loss also suits those of the `related` tasks that one agent could learn with them.
    """
    kinds = {spec.is_continuous for spec in specs}
    all_specs = [*specs, *(spec for spec in related if spec.is_continuous in kinds)]
    loss = explicit.get("loss") or _select_loss(all_specs, explicit.get("core", "none"))
    is_flat = not any(spec.uses_image_trunk for spec in specs)
    encodings = {planes.encoding for spec in specs for planes in spec.planes}
    has_pictures = not is_flat or "picture" in encodings
    conditions = {
        "flat frames": is_flat,
        "advantage on images": loss == "advantage" and not is_flat,
        "vectors": not has_pictures,
        "symbols": all(spec.is_symbolic for spec in all_specs) and loss == "ppo",
        loss: True,
    }
    defaults = {"loss": loss, "replay_steps": Settings.model_fields["replay_steps"].default}
    for name, values in DEFAULTS_BY_CONDITION.items():
        defaults |= values if conditions.get(name) else {}
    recipe = explicit.get("recipe", "small")
    if recipe == "large" and (is_flat or loss == "ppo" or explicit.get("preset") == "paper"):
        raise BadInputError(
            "the large recipe needs a task with 84×84 images, a loss other than ppo, and the "
            "default preset; set trunk and the other settings individually"
        )
    defaults |= RECIPES[recipe]
    if (padded := get_padded_spec(list(specs))).vector_size > 4096:
        max_steps = _MAX_REPLAY_BYTES // padded.allocate_observations()[0].nbytes
        defaults["replay_steps"] = min(defaults["replay_steps"], max_steps)
    return defaults


def describe_agent(settings: Settings) -> str:
    """Return the choices that the defaults most often make, on one line."""
    return (
        f"the {settings.recipe} recipe, the {settings.trunk} trunk, the {settings.loss} loss and "
        f"replay_steps={settings.replay_steps:,}"
    )


def check_spaces(settings: Settings, specs: Specs) -> None:
    """Raise for a task whose spaces the trunk or the loss of `settings` cannot handle."""
    kinds = {spec.is_continuous: task for task, spec in specs.items()}
    if len(kinds) > 1:
        raise BadInputError(
            f"{kinds[True]} has Box actions and {kinds[False]} discrete ones, and one agent's "
            "policies are all of one of those kinds; train an agent for each kind"
        )
    check_action_spaces(settings, _ACTION_SPACES.get(settings.loss, _ALL_ACTIONS), specs)
    if settings.heads == "shared" and not settings.is_stream:
        check_shared_head(settings, specs)
    for task, spec in specs.items() if settings.loss == "sac" else ():
        if not spec.is_vector:
            raise BadInputError(
                f"the sac loss reads vectors, and {task} gives {spec.describe_observations()}; "
                "use --loss ppo"
            )
    if settings.loss == "sac" and settings.state_size:
        raise BadInputError(f"the sac loss has no {settings.core} core; use --loss ppo")
    examples = {bool(spec.vector_size): task for task, spec in specs.items()}
    if ":" in settings.trunk and len(examples) > 1:
        raise BadInputError(
            f"{examples[True]} gives vectors and {examples[False]} images, and the trunk "
            f"{settings.trunk} reads one kind; use a built-in trunk"
        )
    is_readable = any(spec.uses_image_trunk != (settings.trunk == "mlp") for spec in specs.values())
    if ":" not in settings.trunk and not is_readable:
        task, spec = next(iter(specs.items()))
        kind = "images" if spec.uses_image_trunk else "planes" if spec.planes else "vectors"
        raise BadInputError(f"{task} gives {kind}, which the {settings.trunk} trunk cannot read")


def check_shared_head(settings: Settings, specs: Specs) -> None:
    """Raise unless one head can act in all tasks. A built-in task's spec may be a placeholder."""
    if settings.retention == "packnet":
        raise BadInputError("packnet needs a head for each task, and heads is shared")
    has_all_actions = get_protocol(settings.protocol_id).has_full_action_set
    examples: dict[object, str] = {}
    for task, spec in specs.items():
        if rom := RomSpec.from_task(task):
            examples["full action set" if has_all_actions else rom.rom] = task
        else:
            examples["built in" if is_built_in(task) else spec] = task
    if len(examples) > 1:
        first, second, *_ = examples.values()
        is_atari = RomSpec.from_task(first) and RomSpec.from_task(second)
        raise BadInputError(
            f"a shared head needs tasks with equal spaces, and {first} and {second} differ"
            + ("; set full_action_set" if is_atari else "")
        )


def check_action_spaces(settings: Settings, supported: Collection[str], specs: Specs) -> None:
    for task, spec in specs.items():
        if spec.action_kind not in supported:
            hint = " from the agent's first run on" if settings.source else ""
            raise BadInputError(
                f"the {settings.loss} loss needs {' or '.join(supported)} actions, and those of "
                f"{task} are {spec.action_kind}; use --loss ppo{hint}"
            )
