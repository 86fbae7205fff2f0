"""Measuring baseline policies on Ray, and storing their scores in `blind.json`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from ugp.config.fingerprint import CodeDigests, hash_json
from ugp.config.loading import add_error_context
from ugp.config.schema import Settings
from ugp.runtime.evaluation import compute_job_timeout
from ugp.runtime.interrupts import StopEvent
from ugp.runtime.task_pool import TaskPool
from ugp.sampling.baselines import BaselineScores, run_baselines
from ugp.sampling.episodes import EvaluationSetup
from ugp.storage.atomic_io import write_atomically
from ugp_envs.spec import TaskSpec

_FILE_NAME = "blind.json"
_SCORE_KEYS = ("random", "best", "games", "random_std", "truncated")  # as in BaselineScores


class BaselineKey(NamedTuple):
    """`code` is a hash of the task's code, and None in the rows of earlier releases."""

    task: str
    protocol: str
    code: str | None

    @classmethod
    def create(cls, task: str, settings: Settings, code: CodeDigests) -> "BaselineKey":
        return cls(task, settings.protocol_id, hash_json(code.get(task, {}))[:16])


class BaselineRequest(NamedTuple):
    settings: Settings
    spec: TaskSpec | None = None


def read_baselines(directory: Path) -> dict[BaselineKey, BaselineScores]:
    with add_error_context(path := directory / _FILE_NAME):
        return {
            BaselineKey(row["task"], row["protocol"], row.get("code")): BaselineScores(
                *(row[key] for key in _SCORE_KEYS if key in row)
            )
            for row in (json.loads(path.read_bytes()) if path.exists() else [])
        }


def measure_baselines(
    directory: Path, requests: Mapping[BaselineKey, BaselineRequest], stop: StopEvent
) -> list[str]:
    """Measure `requests` on Ray, add the scores to the file, and return the errors."""
    setups = {
        key: EvaluationSetup.create(key.task, request.spec, protocol=key.protocol, seed=0)
        for key, request in requests.items()
    }
    jobs = {
        key: [(run_baselines, setup, requests[key].settings.final_episodes)]
        for key, setup in setups.items()
    }
    hang_seconds = max(request.settings.hang_seconds for request in requests.values())
    pool = TaskPool(jobs, cpus=0, timeout=compute_job_timeout(hang_seconds, [*setups.values()]))
    measured = {key: items[0] for key, items in pool.finish(stop).items() if items}
    rows = [
        dict(zip(("task", "protocol", "code", *_SCORE_KEYS), (*key, *scores), strict=True))
        for key, scores in (read_baselines(directory) | measured).items()
    ]
    write_atomically(directory / _FILE_NAME, json.dumps(rows, indent=2).encode())
    return [f"the baseline policies of {key.task}: {error}" for key, error in pool.errors.items()]
