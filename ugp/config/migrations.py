"""The values that settings had before they were added.

A stored run is always read through this table and never through the schema's defaults, so a new
setting or a changed default cannot reinterpret it. Add an entry with each new setting, and never
change an entry.
"""

from collections import ChainMap
from collections.abc import Mapping
from typing import Any

VALUES_BEFORE_ADDITION: dict[str, Any] = {
    # Checkpoint format 2
    "source": None,
    "retention": "clear",
    "recall_steps": 30_000,
    "ewc_lambda": 1.0,
    "fisher_states": 2000,
    "fisher_decay": 0.95,
    "lwf_weight": 1.0,
    "policy_cloning": 0.1,
    "value_cloning": 0.05,
    "clear_states": 64,
    "clear_megabytes": 64.0,
    "evaluated": "old",
    "evaluations": 10,
    "evaluation_episodes": 5,
    "final_episodes": 30,
    "stall_steps": 2000,
    # Checkpoint format 3
    "retention_options": {},
    "hang_seconds": 60.0,
    # Checkpoint format 4
    "protocol_version": 1,
    "observations": "image",
    "full_action_set": False,
    "define": {},
    # Checkpoint format 5
    "core": "none",
    "burn_in": 4,
    "novelty_weight": 0.0,
    "clip_range": 0.2,
    "target_rate": 0.1,
    "synchronous": False,
    # Checkpoint format 6
    "recipe": "small",
    # Checkpoint format 7
    "heads": "separate",
    "plasticity": "none",
    "plasticity_options": {},
    # Checkpoint format 8
    "schedule": "joint",
    "task_steps": 100_000,
    "task_labels": "given",
    "max_heads": 16,
    "update_rule": "gradient",
    "inner_steps": 4,
    "inner_rate": 0.02,
    "meta_rate": 1.0,
    "sigma": 0.01,
    "sigma_rate": 0.1,
    # Checkpoint format 9
    "balance_tasks": False,
}

# By the last study format that had them. Runs of that time are found by these values.
EARLIER_DEFAULTS: dict[int, dict[str, Any]] = {
    3: {"ewc_lambda": 1.0, "clear_states": 64, "evaluation_actions": "sample"},
    4: {"observations": "detect"},  # for a picture beside Atari
    5: {"balance_tasks": False},
    6: {"evaluation_actions": "epsilon-greedy"},
}


def get_earlier_defaults(study_format: int = 1) -> dict[str, Any]:
    """Return the defaults under `study_format` that have changed since."""
    tables = (table for last, table in EARLIER_DEFAULTS.items() if study_format <= last)
    return dict(ChainMap(*tables))


def migrate_settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return `stored` with a value for each setting that was added after it was written."""
    return VALUES_BEFORE_ADDITION | dict(stored)
