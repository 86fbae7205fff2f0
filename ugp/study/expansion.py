"""Expanding a study file's shorthands: `sequence`, `cycles`, `references` and sweeps."""

import itertools
import math
from collections import Counter
from typing import Any

from ugp.config.loading import Layer, normalize_keys
from ugp.continual.options import format_option
from ugp.errors import BadInputError
from ugp.study.schema import MAX_ARMS, MAX_PHASES, StudyFile, Table


def expand_sequence(study: StudyFile) -> dict[str, Table]:
    """Return a phase for each entry of each cycle, in order. A repeated name gets a number."""
    if len(study.sequence) * study.cycles > MAX_PHASES:
        raise BadInputError(f"sequence and cycles give more than {MAX_PHASES} phases")
    phases, counts, previous = dict[str, Table](), Counter[str](), dict[str, str]()
    for entry in study.sequence * study.cycles:
        layer = normalize_keys(entry) if isinstance(entry, dict) else {"tasks": entry}
        if "tasks" not in layer or "source" in layer:
            raise BadInputError(f"a table in sequence needs tasks and no from, got {entry!r:.80}")
        tasks = layer["tasks"] if isinstance(layer["tasks"], list | tuple) else [layer["tasks"]]
        counts[name := " + ".join(str(task).strip() for task in tasks)] += 1
        name += f" ({counts[name]})" * (counts[name] > 1)
        phases[name], previous = layer | previous, {"source": name}
    return phases


def expand_sweep(name: str, arm: Layer) -> dict[str, tuple[Layer, Table]]:
    """Return an arm for each combination of the lists in `arm`, by name, with its swept values."""
    axes: dict[tuple[str, ...], Any] = {
        (key,): values for key, values in arm.items() if _is_sweep(key, values)
    }
    for key, options in arm.items():
        if key.endswith("_options") and isinstance(options, dict):
            axes |= {(key, k): values for k, values in options.items() if _is_sweep(k, values)}
    if not 1 <= (count := math.prod(map(len, axes.values()))) <= MAX_ARMS:
        raise BadInputError(f"its lists must give 1 to {MAX_ARMS} combinations, got {count:,}")
    variants = {}
    for values in itertools.product(*axes.values()):
        layer, labels = dict(arm), []
        for (key, *option), value in zip(axes, values, strict=True):
            layer[key] = layer[key] | {option[0]: value} if option else value
            labels.append(f"{(option or [key])[0]}={format_option(value)}")
        swept = dict(zip(map(".".join, axes), values, strict=True))
        variants[" ".join([name, *labels])] = layer, swept
    if len(variants) < count:
        raise BadInputError("one of its lists repeats a value")
    return variants


def _is_sweep(key: str, value: Any) -> bool:
    """A list for `retention_options` itself is the NAME=VALUE spelling of that table."""
    is_spelling = key.endswith("_options") and isinstance(value, list | tuple)
    is_spelling = is_spelling and all(isinstance(one, str) for one in value)
    return isinstance(value, list | tuple) and key != "tasks" and not is_spelling
