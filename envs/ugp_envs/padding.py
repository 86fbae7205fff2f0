"""Giving several tasks the same spaces, so that the spaces do not tell which task is running."""

from collections.abc import Mapping
from typing import Any

from ugp_envs.spec import TaskSpec


def pad_specs(specs: Mapping[str, TaskSpec]) -> dict[str, TaskSpec]:
    """Return specs that differ only in `own_sizes`. Raises `ValueError` if there are none.

    Vectors are padded with zeros. An added discrete action is action 0, and an added continuous
    value is ignored.
    """
    specs = {task: spec.unpadded for task, spec in specs.items()}
    action_count = max(spec.action_count for spec in specs.values())
    vector_size = max(spec.vector_size for spec in specs.values())
    is_symbolic = all(spec.is_symbolic for spec in specs.values())
    padded, examples = {}, dict[TaskSpec, str]()
    for task, spec in specs.items():
        common = spec._replace(is_symbolic=is_symbolic)
        if not (spec.has_mask or spec.action_sizes):
            common = common._replace(action_count=action_count)
        if spec.is_vector and not spec.has_mask:
            common = common._replace(vector_size=vector_size)
        examples.setdefault(common, task)
        is_padded = common[:2] != spec[:2]
        padded[task] = common._replace(own_sizes=spec[:2] if is_padded else ())
    if len(examples) > 1:
        first, second, *_ = examples.values()
        raise ValueError(
            f"the tasks of a schedule need spaces of one kind, but {first} has "
            f"{_describe_spaces(specs[first])} and {second} has {_describe_spaces(specs[second])}"
        )
    return padded


def unpad_action(spec: TaskSpec, action: Any) -> Any:
    """Map an action of the padded `spec` to one that its env takes."""
    own_count = spec.unpadded.action_count
    if spec.action_shape:
        return action[:own_count] if spec.is_continuous else action
    return action if action < own_count else 0


def _describe_spaces(spec: TaskSpec) -> str:
    return f"{spec.action_kind} actions and {spec.describe_observations()}" + (
        " with action masks" * spec.has_mask
    )
