"""Running an experiment's trials on Ray, one chunk at a time, saving each chunk."""

import logging
import os
from collections import Counter, deque
from contextlib import closing
from pathlib import Path
from statistics import fmean

from ugp.data.messages import Arrays
from ugp.errors import BadInputError
from ugp.reporting.progress import Display, ProgressDisplay
from ugp.reporting.tensorboard import TensorBoardWriter
from ugp.runtime.cluster import check_device, connect_cluster, wait_for_worker_node
from ugp.runtime.idle_slots import Slot, find_idle_slots
from ugp.runtime.interrupts import StopEvent, defer_interrupts
from ugp.runtime.task_pool import MAX_ATTEMPTS, JobLostError, TaskPool
from ugp.storage.tensor_file import compute_digest
from ugp.whathow.experiments.data import load_data
from ugp.whathow.experiments.directory import ExperimentDirectory
from ugp.whathow.experiments.planning import ExperimentPlan, ExperimentRequest, plan_trials
from ugp.whathow.experiments.progress import TrialProgress
from ugp.whathow.experiments.settings import TrialSelection, TrialSpec

logger = logging.getLogger(__name__)

_CHUNK_SECONDS, _CHUNK_TIMEOUT_SECONDS = 20, 900
_LOWEST_PRIORITY = 19


def run_experiment(
    request: ExperimentRequest, directory: ExperimentDirectory, data_dir: Path | None
) -> list[str]:
    """Run the request's unfinished trials. Return the names of those that fail."""
    directory.check_usable()
    check_device(request.selection.device)
    with directory.hold_lock():
        stored_plan = directory.read_plan() if directory.is_initialized else None
        plan, specs = plan_trials(request, stored_plan)
        saved = {spec: directory.read_trial_summary(spec) for spec in specs}
        fractions = {spec: saved[spec].fraction_done for spec in specs if not saved[spec].has_ended}
        if not fractions:
            return []
        inception = any(spec.settings.inception_images for spec in fractions)
        data = load_data(plan.experiment, data_dir, inception=inception)
        plan = _record_data_digest(plan, data)
        stop = StopEvent()
        with connect_cluster() as capacity, ProgressDisplay() as display, defer_interrupts(stop):
            capacity = wait_for_worker_node(capacity, stop)
            if request.selection.device == "cuda" and not capacity.gpus:
                raise BadInputError("device is cuda, but the cluster has no GPU")
            directory.write_plan(plan)
            logger.info(f"Results: {directory.path}")
            logger.info(f"Curves:  tensorboard --logdir {directory.path / 'tensorboard'}")
            count = len(fractions)
            logger.info(f"{len(specs)} trials at the {plan.preset} preset; {count} left to do.")
            with closing(_TrialRunner(fractions, data, request.selection, directory)) as runner:
                while not runner.advance(display):
                    stop.raise_if_set()
                    wait_for_worker_node(capacity, stop)
            return runner.failed_trials


def _record_data_digest(plan: ExperimentPlan, data: Arrays) -> ExperimentPlan:
    images = data.get("train-images", ())
    data_digest = compute_digest(
        {name: array for name, array in data.items() if name.endswith("-images")}
    )
    if plan.data_digest not in (None, data_digest):
        raise BadInputError(
            f"the run directory's trials used other data ({plan.training_images:,} training "
            "images); give the same --data-dir, or choose another --run-dir"
        )
    return plan.model_copy(update={"training_images": len(images), "data_digest": data_digest})


class _TrialRunner:
    """Submits each trial's next chunk to an idle slot, and saves the chunks that end."""

    def __init__(
        self,
        fractions: dict[TrialSpec, float],
        data: Arrays,
        selection: TrialSelection,
        directory: ExperimentDirectory,
    ) -> None:
        self._pool = TaskPool[TrialSpec]({}, cpus=0, timeout=_CHUNK_TIMEOUT_SECONDS)
        self._data_ref = self._pool.share_argument(data)
        self._fractions, self._selection, self._directory = fractions, selection, directory
        self._pending = deque(fractions)
        self._slots: dict[TrialSpec, Slot] = {}
        self._writers: dict[TrialSpec, TensorBoardWriter] = {}
        self._saved_steps: dict[TrialSpec, int] = {}
        self._failure_counts: Counter[TrialSpec] = Counter()
        self.failed_trials: list[str] = []

    def advance(self, display: Display) -> bool:
        """Wait up to 0.5 s for a chunk to end. Return whether every trial has ended."""
        threads, use_gpu = self._selection.threads, self._selection.device != "cpu"
        for slot in find_idle_slots(self._slots.values(), threads, use_gpu=use_gpu):
            if self._pending:
                self._submit_chunk(self._pending.popleft(), slot)
        total = len(self._fractions)
        ended_count = total - len(self._slots) - len(self._pending)
        names = ", ".join(f"{spec} {self._fractions[spec]:.0%}" for spec in list(self._slots)[:3])
        display.show(fmean(self._fractions.values()), f"{ended_count} of {total} done  {names}", {})
        self._pool.advance(0.5)
        for spec, items, error in self._pool.pop_ended():
            del self._slots[spec]
            if error:
                self._handle_error(spec, error)
            else:
                self._save_chunk(spec, items[0])
        return not (self._pending or self._slots)

    def close(self) -> None:
        self._pool.close()
        for writer in self._writers.values():
            writer.close()

    def _submit_chunk(self, spec: TrialSpec, slot: Slot) -> None:
        saved = self._directory.read_trial(spec)
        self._saved_steps[spec], self._slots[spec] = saved.step, slot
        # A trial's last chunk also scores it, which can take far longer than `_CHUNK_SECONDS`.
        timeout = _CHUNK_TIMEOUT_SECONDS + (spec.settings.inception_images or 0)
        job = _run_chunk, spec, self._data_ref, saved, _CHUNK_SECONDS, slot.device, self._selection
        self._pool.submit_to_node(
            spec, job, slot.node_id, timeout * 2 ** self._failure_counts[spec]
        )

    def _save_chunk(self, spec: TrialSpec, progress: TrialProgress) -> None:
        saved_step = self._saved_steps[spec]
        if spec not in self._writers:
            path = self._directory.get_tensorboard_path(spec)
            self._writers[spec] = TensorBoardWriter(path, saved_step)
        for step, values in progress.curve:
            if step > saved_step:
                self._writers[spec].write(step, values)
        if progress.scores:
            final_scores = {f"final/{name}": score for name, score in progress.scores.items()}
            self._writers[spec].write(progress.step, final_scores)
        self._directory.write_trial(spec, progress)
        del self._failure_counts[spec]
        self._fractions[spec] = progress.fraction_done
        if not progress.has_ended:
            self._pending.appendleft(spec)
            return
        self._writers.pop(spec).close()
        logger.info(
            f"Diverged: {spec} {progress.diverged}" if progress.diverged else f"Done: {spec}"
        )

    def _handle_error(self, spec: TrialSpec, error: Exception) -> None:
        self._failure_counts[spec] += 1
        if isinstance(error, JobLostError) and self._failure_counts[spec] < MAX_ATTEMPTS:
            logger.warning(f"A chunk of {spec} {error}; resuming from its last save.")
            self._pending.appendleft(spec)
        else:
            logger.warning(f"Failed: {spec}: {type(error).__name__}: {error}")
            self._fractions[spec] = 1
            self.failed_trials.append(str(spec))


def _run_chunk(
    spec: TrialSpec,
    data: Arrays,
    saved: TrialProgress,
    seconds: float,
    device: str,
    selection: TrialSelection,
) -> list[TrialProgress]:
    """Runs in a worker, so that the driver never imports torch."""
    os.setpriority(os.PRIO_PROCESS, 0, _LOWEST_PRIORITY)
    import torch

    from ugp.whathow.experiments.chunks import run_chunk

    if not torch.cuda.is_available():
        if selection.device == "cuda":
            raise BadInputError("device is cuda, but the cluster's PyTorch finds no GPU")
        device = "cpu"
    torch.set_num_threads(selection.threads)
    torch.set_flush_denormal(True)  # Adam's moments for dead units would slow every step
    return [run_chunk(spec, data, saved, seconds, device)]
