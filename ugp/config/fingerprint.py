"""The fingerprint that names a run, for plain runs and studies alike."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from ugp.config.migrations import VALUES_BEFORE_ADDITION
from ugp.config.schema import Continuation, Experiment, Settings
from ugp.errors import convert_value_errors
from ugp_envs import user_code
from ugp_envs.code_digest import compute_code_digests
from ugp_envs.errors import wrap_user_errors
from ugp_envs.registry import find_definition, is_built_in

# By task or class name: the digest of each module behind it.
CodeDigests = dict[str, dict[str, str]]

# The resource settings that change what is learned.
LEARNING_RESOURCES = ("envs", "precision", "max_lag")


def select_learning_settings(settings: Settings) -> dict[str, Any]:
    """Return the settings that affect learning, without the budget and the source's path."""
    names = {*Experiment.model_fields, *LEARNING_RESOURCES}
    names |= Continuation.model_fields.keys() - {"source"} if settings.has_retention else set()
    tasks = list(settings.tasks) if settings.is_stream else sorted(settings.tasks)
    values = settings.model_dump(include=names) | {"tasks": tasks}
    if settings.protocol != "deterministic":
        del values["protocol_version"]
    return values


def compute_fingerprint(values: Mapping[str, Any], code: CodeDigests, parent: str | None) -> str:
    """Hash the settings `values`, the user's `code`, and the identity of the `parent` agent.

    A setting at the value that it had before it was added is omitted, so that adding a setting
    changes no fingerprint.
    """
    settings = {
        name: value
        for name, value in values.items()
        if (name, value) not in VALUES_BEFORE_ADDITION.items()
    }
    return hash_json({"settings": settings, "code": code, "parent": parent})


def collect_code_digests(
    settings: Settings, tasks: tuple[str, ...], cache: CodeDigests | None = None
) -> CodeDigests:
    """Import `tasks` and the user's trunk, loss and plug-ins, and return their digests.

    A name that is in `cache` is not read again, and the others are added to it.
    """
    classes = [settings.trunk, settings.loss, settings.retention, settings.plasticity]
    names = [name for name in classes if ":" in name] + [t for t in tasks if not is_built_in(t)]
    digests = {} if cache is None else cache
    for name in (name for name in names if name not in digests):
        with convert_value_errors(), wrap_user_errors(name):
            definition = find_definition(name) if name in tasks else user_code.find(name)
            digests[name] = compute_code_digests(name, definition)
    return {name: digests[name] for name in names}


def list_changed_modules(stored: CodeDigests, current: CodeDigests) -> list[str]:
    """Return the modules whose digests differ, among the names that both sides have."""
    pairs = (stored[name].items() ^ current[name].items() for name in stored.keys() & current)
    return sorted({module for difference in pairs for module, _ in difference})


def hash_json(values: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()
