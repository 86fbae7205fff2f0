"""The driver of a training run: the only writer of its run directory."""

import logging
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ugp.config.defaults import describe_agent
from ugp.config.loading import Layer
from ugp.errors import DivergedError, FailedError
from ugp.reporting.callbacks import Callback, CallbackDispatcher
from ugp.reporting.progress import Display, ProgressDisplay
from ugp.reporting.recorder import Recorder
from ugp.runtime.async_evaluator import AsyncEvaluator
from ugp.runtime.capacity import Capacity
from ugp.runtime.clock import IntervalTimer
from ugp.runtime.cluster import check_cluster_address, connect_cluster
from ugp.runtime.failures import ServiceCrashedError, ServiceLostError
from ugp.runtime.interrupts import Interrupted, StopEvent, defer_interrupts, wait_or_stop
from ugp.runtime.run import Run, open_run
from ugp.runtime.sizing import check_replay_memory
from ugp.storage.checkpoint import Counters
from ugp.storage.records import LearnerReport
from ugp.storage.scale_requests import ScaleRequests

if TYPE_CHECKING:  # importing Ray takes a second
    from ugp.runtime.supervisor import TrainingSupervisor

logger = logging.getLogger(__name__)

_MAX_RESTARTS = 5  # in a row, without a new checkpoint
_MAX_CRASH_RESTARTS, _CRASH_WINDOW_SECONDS = 2, 600
# Bounds how long a stop waits for the learner. `ray job stop` allows 3 seconds.
_SLICE_SECONDS = 0.5


class _ReplanRequestedError(Exception):
    """The run has been saved, and should restart with a new `ResourcePlan`."""


def train(
    request: Layer, run_dir: Path | None, launched: float, callbacks: Sequence[Callback]
) -> tuple[Run, Counters]:
    """Train the run that `request` describes, resuming it if `run_dir` has a checkpoint."""
    with open_run(request, run_dir) as run:
        if needs_cluster := not run.trained or run.directory.has_pending_evaluation:
            check_cluster_address()
        if not run.trained:
            check_replay_memory(run.settings, run.known_specs)
        logger.info(f"Results: {run.directory.path}")
        if run.trained:
            assert run.resumed
            counters = run.resumed.counters
            logger.info(f"Finished at step {counters.steps:,}; a larger budget would extend it.")
        else:
            logger.info(f"Curves:  tensorboard --logdir {run.directory.tensorboard}")
            for line in run.describe_inputs():
                logger.info(f"Input:   {line}")
            logger.info(f"Agent:   {describe_agent(run.settings)}")
        if needs_cluster:
            run, counters = _execute_with_callbacks(replace(run, launched=launched), callbacks)
        return run, counters


def _execute_with_callbacks(run: Run, callbacks: Sequence[Callback]) -> tuple[Run, Counters]:
    """A stop that a callback requests is a normal return, and one by a signal is not."""
    stop = StopEvent()
    dispatcher = CallbackDispatcher(callbacks, run.directory.path, stop.set)
    with connect_cluster() as capacity, ProgressDisplay() as display:
        try:
            run, counters = execute_run(replace(run, listener=dispatcher), capacity, display, stop)
        except Interrupted:
            if stop.signals:
                raise
            run = run.reload()
            counters = run.resumed.counters if run.resumed else Counters()
    if dispatcher.error:
        raise dispatcher.error
    return run, counters


def execute_run(
    run: Run, capacity: Capacity, display: Display, stop: StopEvent
) -> tuple[Run, Counters]:
    """Train and evaluate the rest of `run`, until it is complete or `stop` is set.

    The run restarts from its last checkpoint when the learner or a predictor fails, and when a
    better node for the learner joins.
    """
    scale_requests = ScaleRequests(run.directory, run.settings.actors)
    restart_count, crash_times = 0, list[float]()
    with defer_interrupts(stop):
        while True:
            try:
                return run, _run_attempt(
                    run, capacity, scale_requests, display, stop, restart_count
                )
            except _ReplanRequestedError as reason:
                run = run.reload()
                logger.info(f"Moving the learner: {reason}.")
            except ServiceLostError as error:
                previous_step, run, now = run.step, run.reload(), time.monotonic()
                restart_count = restart_count + 1 if run.step == previous_step else 1
                if isinstance(error, ServiceCrashedError):
                    crash_times = [t for t in crash_times if t > now - _CRASH_WINDOW_SECONDS] + [
                        now
                    ]
                if len(crash_times) > _MAX_CRASH_RESTARTS:
                    raise FailedError(f"after {_MAX_CRASH_RESTARTS} restarts, {error}") from None
                if restart_count > _MAX_RESTARTS:
                    raise FailedError(
                        f"{_MAX_RESTARTS} restarts reached no new checkpoint: {error}"
                    ) from None
                logger.warning(f"Restarting: {str(error).splitlines()[0]}")
            stop.raise_if_set()


def _run_attempt(
    run: Run,
    capacity: Capacity,
    scale_requests: ScaleRequests,
    display: Display,
    stop: StopEvent,
    restart_count: int,
) -> Counters:
    from ugp.runtime.supervisor import TrainingSupervisor

    counters = run.resumed.counters if run.resumed else Counters()
    cores = capacity.get_current().cores
    with closing(AsyncEvaluator(run.directory, run.step or -1, cores, run.listener)) as evaluator:
        if not run.trained:
            if run.resumed:
                logger.info(f"Resuming from step {run.step:,}.")
            supervisor = TrainingSupervisor(run, capacity, scale_requests, stop, restart_count)
            with closing(supervisor):
                counters = _run_training_loop(supervisor, run, evaluator, display, stop)
        if run.directory.has_pending_evaluation and not stop.is_set():
            logger.info("Evaluating.")
            wait_or_stop(evaluator.advance, stop)
    return counters


def _run_training_loop(
    supervisor: "TrainingSupervisor",
    run: Run,
    evaluator: AsyncEvaluator,
    display: Display,
    stop: StopEvent,
) -> Counters:
    """Record the learner's reports until the budget is spent, a process fails or `stop` is set."""
    start = supervisor.start()
    settings, plan = run.settings, supervisor.plan
    logger.info(
        f"Training on {'a stream of ' * settings.is_stream}{', '.join(settings.tasks)} "
        f"with {plan.actors} actors, "
        f"a {plan.predictor} predictor and the learner on {plan.device}."
    )

    def record_report(report: LearnerReport) -> None:
        if report.checkpoint and report.is_evaluation_point:
            evaluator.enqueue(report.checkpoint)  # first, so that no checkpoint is left unevaluated
        recorder.record(report, seconds_since_launch=time.time() - run.launched)
        rate = f"  {recorder.steps_per_second:,.0f}/s" if recorder.steps_per_second else ""
        status = f"{report.counters.steps:,} steps{rate}{supervisor.actor_pool.format_status()}"
        progress = min(1, settings.compute_progress(report.counters))
        display.show(progress, status, run.episodes.compute_recent_means())

    def save_checkpoint(hint: str = "") -> None:
        supervisor.request_slice(0, checkpoint=True)
        record_report(report := supervisor.wait_for_report())
        logger.info(f"Saved step {report.counters.steps:,}{hint}.")

    with closing(Recorder(run.directory, run.episodes, start, run.listener)) as recorder:
        if start.counters.steps == 0:
            evaluator.enqueue_initial(start)
        interval = settings.checkpoint_seconds
        checkpoint_timer = IntervalTimer(interval, time.monotonic, delay=interval)
        supervisor.request_slice(_SLICE_SECONDS, checkpoint=False)
        try:
            while not (report := supervisor.wait_for_report()).finished and not stop.is_set():
                # Requested first, so that the learner trains while the driver works.
                supervisor.request_slice(_SLICE_SECONDS, checkpoint=checkpoint_timer.poll())
                record_report(report)
                try:
                    supervisor.check_processes()
                    if reason := supervisor.find_replan_reason():
                        raise _ReplanRequestedError(reason)
                except (FailedError, _ReplanRequestedError):  # the learner is healthy
                    record_report(report := supervisor.wait_for_report())
                    if report.finished:
                        return report.counters
                    save_checkpoint()
                    raise
                evaluator.advance()
        except DivergedError as error:
            raise DivergedError(
                f"{error}; the last good checkpoint is kept in {run.directory.path}"
            ) from None
        record_report(report)
        if not report.finished:
            save_checkpoint("; the same command resumes")
        return report.counters
