"""Supplying the evaluations and baselines that a report needs and that its runs did not record.

They are measured once, and stored in the report's directory.
"""

import json
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from ugp.config.fingerprint import collect_code_digests, hash_json, list_changed_modules
from ugp.config.loading import add_error_context
from ugp.config.task_selection import check_task_specs
from ugp.errors import BadInputError
from ugp.reporting.evaluations import list_scores
from ugp.runtime.cluster import connect_cluster
from ugp.runtime.evaluation import EvaluationJobs
from ugp.runtime.interrupts import StopEvent, defer_interrupts
from ugp.sampling.episodes import EpisodeResult, EvaluationSetup
from ugp.storage.atomic_io import write_atomically
from ugp.storage.run_directory import load_agent_checkpoint
from ugp.study.baselines import BaselineKey, BaselineRequest, measure_baselines, read_baselines
from ugp.study.results import Arm, RunResult
from ugp_envs.definitions import define_tasks

logger = logging.getLogger(__name__)

_CACHE_NAME = "report-evaluations.json"


class _Evaluation(NamedTuple):
    """The final agent of `agent_run` on `task`, under the evaluation settings of `run`."""

    agent_run: RunResult
    run: RunResult
    task: str

    @property
    def cache_key(self) -> str:
        conditions = _get_conditions(self.run, self.task)
        episodes = self.run.settings.final_episodes
        return hash_json({self.task: [self.agent_run.agent.digest, episodes, *conditions]})[:16]


def complete_results(arms: Sequence[Arm], directories: list[Path], out: Path) -> list[str]:
    """Fill in each run's final evaluations, `before` and `baselines`. Return what went wrong."""
    runs = list({run: None for arm in arms for stage in arm.stages for run in stage.runs.values()})
    with add_error_context(cache_path := out / _CACHE_NAME):
        rows = json.loads(cache_path.read_bytes()) if cache_path.exists() else {}
        cache = {key: [EpisodeResult(*row) for row in value] for key, value in rows.items()}
    problems: list[str] = []
    for arm in arms:
        later_tasks = {task for stage in arm.stages if stage.runs for task in stage.sample.specs}
        for run in (run for stage in arm.stages for run in stage.runs.values()):
            if run.settings.heads == "shared":
                run.unseen_tasks = sorted({*run.unseen_tasks, *later_tasks} - run.specs.keys())
    for run in runs:  # where runs disagree on a name, `_check_code` excludes all but the last
        define_tasks(run.settings.define)

    def is_runnable(run: RunResult, task: str) -> bool:
        try:
            _check_code(run, task)
        except BadInputError as error:
            logger.warning(f"Cannot evaluate {task}: {error}")
            problems.append(f"further evaluations of {task}: {error}")
            return False
        return True

    evaluations = [
        one for one in _assign_evaluations(runs, cache) if is_runnable(one.run, one.task)
    ]
    baselines = _assign_baselines(runs, [*directories, out], is_runnable)
    if evaluations or baselines:
        out.mkdir(parents=True, exist_ok=True)
        stop = StopEvent()
        with connect_cluster(), defer_interrupts(stop):
            if baselines:
                tasks = ", ".join(key.task for key in baselines)
                logger.info(f"Measuring the baseline policies of {tasks}.")
                problems += measure_baselines(out, baselines, stop)
            for evaluation in evaluations:
                if evaluation.cache_key not in cache:
                    cache[evaluation.cache_key] = _run_evaluation(evaluation, stop)
                    usable = {key: value for key, value in cache.items() if list_scores(value)}
                    write_atomically(cache_path, json.dumps(usable).encode())
        _assign_evaluations(runs, cache)
        _assign_baselines(runs, [*directories, out], lambda *_: False)
    return problems


def _assign_evaluations(
    runs: Sequence[RunResult], cache: dict[str, list[EpisodeResult]]
) -> list[_Evaluation]:
    """Set the final and `before` episodes that are recorded or cached. Return the missing ones."""
    missing = []

    def look_up(evaluation: _Evaluation) -> list[EpisodeResult]:
        if evaluation.cache_key not in cache:
            missing.append(evaluation)
        return cache.get(evaluation.cache_key, [])

    for run in (run for run in runs if run.finished):
        for task in (*run.specs, *run.unseen_tasks):
            if not (final := run.get_episodes(task, run.counters.steps)):
                final = look_up(_Evaluation(run, run, task))
                run.evaluations.setdefault(task, {})[run.counters.steps] = final
            if task not in run.old_tasks or not (first := _find_first_run_without(run, task)):
                continue
            before = first.get_episodes(task, 0)
            is_comparable = _get_conditions(first, task) == _get_conditions(run, task)
            if not is_legacy(final):
                is_comparable &= not (is_legacy(before) and first.source)
            elif first.settings.evaluation_actions == run.settings.evaluation_actions:
                is_comparable = True  # those episodes were never paired by seed
            if before and is_comparable:
                run.before[task] = before
            elif first.source:
                run.before[task] = look_up(_Evaluation(first.source, run, task))
    return missing


def _assign_baselines(
    runs: Sequence[RunResult],
    directories: list[Path],
    is_runnable: Callable[[RunResult, str], bool],
) -> dict[BaselineKey, BaselineRequest]:
    """Set each run's `baselines` from `directories`. Return the missing ones that can be run."""
    stored = {key: one for path in directories for key, one in read_baselines(path).items()}
    missing = {}
    for run in runs:
        for task, spec in run.specs.items():
            key = BaselineKey.create(task, run.settings, run.identity.code)
            # Scores of an earlier release go with its baselines, which had the same episode limit.
            legacy_key = BaselineKey(task, run.settings.protocol, None)
            if run.identity.is_legacy and legacy_key in stored and _has_legacy_scores(run, task):
                key = legacy_key
            if key in stored:
                run.baselines[task] = stored[key]
            elif key not in missing and is_runnable(run, task):
                missing[key] = BaselineRequest(run.settings, spec.unpadded)
    return missing


def is_legacy(episodes: Sequence[EpisodeResult]) -> bool:
    """Return whether `episodes` come from a release that neither seeded nor flagged each one."""
    return any(one.episode < 0 for one in episodes)


def _has_legacy_scores(run: RunResult, task: str) -> bool:
    return not run.finished or is_legacy(run.get_episodes(task, run.counters.steps))


def _find_first_run_without(run: RunResult, task: str) -> RunResult | None:
    """Return the run whose source last trained on `task`, or None if the lineage is incomplete."""
    while run.source and task in run.source.old_tasks:
        run = run.source
    is_only_task = run.origin is not None and run.origin.tasks == [task]
    is_known = run.source or is_only_task or task in (run.identity.source_tasks or ())
    return run if is_known else None


def _get_conditions(run: RunResult, task: str) -> list[object]:
    """Return what determines an evaluation episode of `task`, besides the agent and its index."""
    settings, code = run.settings, run.identity.code.get(task, {})
    return [settings.seed, settings.evaluation_actions, settings.protocol_id, code]


def _check_code(run: RunResult, task: str) -> None:
    check_task_specs({task: run.get_spec(task)})
    settings = run.settings.model_copy(update={"retention": "none", "plasticity": "none"})
    code = collect_code_digests(settings, (task,))
    if modules := list_changed_modules(run.identity.code, code):
        raise BadInputError(f"the code of {', '.join(modules)} has changed since {run.path} ran")


def _run_evaluation(evaluation: _Evaluation, stop: StopEvent) -> list[EpisodeResult]:
    agent_run, run, task = evaluation
    logger.info(f"Evaluating {agent_run.path} on {task}.")
    settings = run.settings
    checkpoint = load_agent_checkpoint(agent_run.path).extend_shared_head([task])
    checkpoint = checkpoint.for_inference(evaluation_actions=settings.evaluation_actions)
    setup = EvaluationSetup.create(
        task, run.get_spec(task), protocol=settings.protocol_id, seed=settings.seed
    )
    jobs = EvaluationJobs(checkpoint, [setup], settings.final_episodes, cpus=0)
    jobs.pool.finish(stop)
    return jobs.get_results()[task]
