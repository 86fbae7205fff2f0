"""Running the part of a study's plan that is not done yet."""

import logging
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from ugp.config.loading import Layer
from ugp.config.resolution import probe_specs
from ugp.config.schema import Settings
from ugp.errors import BadInputError, FailedError
from ugp.reporting.progress import Display, ProgressDisplay
from ugp.runtime.capacity import Capacity
from ugp.runtime.checks import check_run, check_wrappers
from ugp.runtime.cluster import check_cluster_address, connect_cluster
from ugp.runtime.driver import execute_run
from ugp.runtime.interrupts import StopEvent, defer_interrupts
from ugp.runtime.run import open_run
from ugp.runtime.sizing import check_replay_memory, estimate_run_memory
from ugp.storage.checkpoint import Checkpoint, Origin
from ugp.storage.run_directory import RunDirectory
from ugp.study.baselines import BaselineKey, BaselineRequest, measure_baselines, read_baselines
from ugp.study.directory import StudyDirectory
from ugp.study.planning import PlannedStudy
from ugp.study.scheduling import WorkItem, run_work_items
from ugp.study.study_file import match_name
from ugp_envs.registry import describe_input

logger = logging.getLogger(__name__)

# These only weigh budgets in different units against each other, to estimate the time left.
_STEPS_PER_EPISODE, _STEPS_PER_MINUTE = 1500, 80_000
_MIN_ENVS_PER_CORE = 4


def run_study(planned: PlannedStudy, directory: StudyDirectory, redo: Sequence[str]) -> list[str]:
    """Train what is missing, and the arms in `redo` again. Return the names of the failed runs."""
    redo = [match_name("arm", name, planned.plan.arms) for name in redo]
    directory.check_usable()
    check_cluster_address()
    for settings in planned.settings.values():
        specs = probe_specs(settings)
        check_run(settings, specs)
        check_replay_memory(settings, specs)
        if not directory.is_initialized:
            check_wrappers(settings.tasks, settings.observations)
    with directory.hold_lock():
        if redo:
            _supersede_arms(directory.bind_runs(planned), directory, redo)
        planned, stop = directory.bind_runs(planned), StopEvent()
        directory.write_plan(planned.plan)
        logger.info(f"Results: {directory.path}")
        work_items = _list_training_work(planned, directory, stop)
        _log_plan(planned, directory, len(work_items))
        if work_items:
            work_items = [*_list_baseline_work(planned, directory, stop, work_items), *work_items]
            with (
                connect_cluster() as capacity,
                ProgressDisplay() as display,
                defer_interrupts(stop),
            ):
                run_work_items(work_items, capacity, display, stop)
    return [work.name for work in work_items if work.error]


def _supersede_arms(planned: PlannedStudy, directory: StudyDirectory, names: list[str]) -> None:
    """Supersede the last phase of each arm in `names`, and the phases that no other arm has."""
    arms = planned.plan.arms
    shared = {phase.directory for name in arms if name not in names for phase in arms[name]}
    for arm in (arms[name] for name in names):
        for phase in arm:
            path = directory.path / "runs" / phase.directory
            if path.exists() and (phase is arm[-1] or phase.directory not in shared):
                directory.supersede(path)


def _list_training_work(
    planned: PlannedStudy, directory: StudyDirectory, stop: StopEvent
) -> list[WorkItem]:
    """Order by seed, so that early reports are complete, and then by how many arms need a phase."""
    plan = planned.plan
    dependent_arms = Counter(phase.directory for arm in plan.arms.values() for phase in arm[:-1])
    # The sort is stable, and a phase has no more dependents than its parent, so parents stay first.
    links = sorted(plan.list_phases(), key=lambda link: -dependent_arms[link[0].directory])
    labels = {phase.directory: plan.get_label(phase) for phase, _ in links}
    work_items: dict[Path, WorkItem] = {}
    # The final agent of each run that is readable. None for one that will train further.
    agents: dict[Path | None, Origin | None] = {}
    for seed in plan.seeds:
        for phase, parent in links:
            path, settings = directory.get_run_path(phase, seed), planned.settings[phase.directory]
            source = parent and directory.get_run_path(parent, seed)
            checkpoint: Checkpoint | None = None
            try:
                checkpoint = RunDirectory(path).load_latest_checkpoint()
            except BadInputError:  # a damaged run fails when it starts, and the others continue
                pass
            else:
                if checkpoint and source in agents and agents[source] != checkpoint.origin:
                    directory.supersede(path)
                    checkpoint = None
                agents[path] = (
                    checkpoint.to_origin() if checkpoint and checkpoint.finished else None
                )
            if agents.get(path) and not RunDirectory(path).has_pending_evaluation:
                continue
            request = phase.request | {"seed": seed} | ({"source": str(source)} if source else {})
            work = work_items[path] = WorkItem(
                name=f"{labels[phase.directory]} (seed {seed})",
                function=partial(_train_phase, request, path, stop),
                cost=_estimate_steps(settings),
                memory=estimate_run_memory(settings),
                dependency=work_items.get(source) if source else None,
                progress=min(1, settings.compute_progress(checkpoint.counters))
                if checkpoint
                else 0,
            )
            if settings.envs != "auto" and settings.actors == "auto":
                work.max_cores = max(2, settings.envs // _MIN_ENVS_PER_CORE)
    return list(work_items.values())


def _list_baseline_work(
    planned: PlannedStudy, directory: StudyDirectory, stop: StopEvent, training: list[WorkItem]
) -> list[WorkItem]:
    stored, requests = read_baselines(directory.path), {}
    for name, settings in sorted(planned.settings.items(), key=lambda item: item[1].final_episodes):
        for task in settings.tasks:
            key = BaselineKey.create(task, settings, planned.code[name])
            if key not in stored or stored[key].episodes < settings.final_episodes:
                requests[key] = BaselineRequest(settings)

    def measure(*_: object) -> None:
        if errors := measure_baselines(directory.path, requests, stop):
            raise FailedError("; ".join(errors))

    cost = min(work.cost for work in training)
    return [WorkItem(name="baseline policies", function=measure, cost=cost)] if requests else []


def _train_phase(
    request: Layer, run_dir: Path, stop: StopEvent, share: Capacity, display: Display
) -> None:
    with open_run(request, run_dir) as run:
        execute_run(run, share, display, stop)


def _estimate_steps(settings: Settings) -> float:
    episodes, minutes = settings.episodes or 0, settings.minutes or 0
    return settings.steps or episodes * _STEPS_PER_EPISODE + minutes * _STEPS_PER_MINUTE


def _log_plan(planned: PlannedStudy, directory: StudyDirectory, unfinished_count: int) -> None:
    plan, all_settings = planned.plan, planned.settings.values()
    logger.info(f"Curves:  tensorboard --logdir {directory.path / 'runs'}")
    inputs = (
        describe_input(task, one.protocol_id, probe_specs(one).get(task))
        for one in all_settings
        for task in one.tasks
    )
    for line in dict.fromkeys(inputs):
        logger.info(f"Input:   {line}")
    for name, arm in plan.arms.items():
        logger.info(f"  {name}: {', then '.join(phase.description for phase in arm)}")
    run_count, seeds = len(plan.list_phases()) * len(plan.seeds), ", ".join(map(str, plan.seeds))
    logger.info(f"{run_count} runs on seeds {seeds}; {unfinished_count} left to do.")
