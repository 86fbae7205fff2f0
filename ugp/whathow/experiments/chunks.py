"""Chunks: the consecutive parts of a trial, each of which runs as one Ray task."""

import math
import time
from dataclasses import replace

import numpy as np
import torch

from ugp.data.messages import Arrays
from ugp.errors import DivergedError
from ugp.models.agent import to_arrays
from ugp.whathow.experiments.cifar import CifarTrial
from ugp.whathow.experiments.gaussians import GaussiansTrial
from ugp.whathow.experiments.mnist import MnistTrial
from ugp.whathow.experiments.progress import TrialProgress
from ugp.whathow.experiments.settings import TrialSpec
from ugp.whathow.experiments.sine import SineTrial
from ugp.whathow.experiments.trial import Scores, Tensors, Trial, prefix_keys

_TRIAL_CLASSES: dict[str, type[Trial]] = {
    "label-permuted": MnistTrial,
    "permuted": MnistTrial,
    "split": MnistTrial,
    "sine": SineTrial,
    "gaussians": GaussiansTrial,
    "cifar10": CifarTrial,
}
_LOG_INTERVAL_STEPS = 50
_BUILD_STREAM, _TRAIN_STREAM, _SCORE_STREAM = range(3)


def run_chunk(
    spec: TrialSpec, data: Arrays, previous: TrialProgress, seconds: float, device: str
) -> TrialProgress:
    """Resume a trial from `previous`, train for about `seconds`, and return its new progress.

    The trial's result does not depend on where the chunk boundaries fall.
    """
    start_time = time.monotonic()
    _seed_torch(spec, _BUILD_STREAM)
    trial = _TRIAL_CLASSES[spec.experiment](spec, data, device)
    progress = replace(previous, total_steps=trial.total_steps, curve=list(previous.curve))
    if previous.step:
        for name, tensor in _get_tensors(trial).items():
            tensor.detach().copy_(torch.tensor(previous.arrays[name]))
    try:
        _train_interval(trial, spec, progress)  # at least one, even if `seconds` is 0
        while progress.step < trial.total_steps and time.monotonic() < start_time + seconds:
            _train_interval(trial, spec, progress)
        if progress.step == trial.total_steps:
            _seed_torch(spec, _SCORE_STREAM)
            progress.scores = _check_finite(trial.compute_scores())
    except DivergedError as error:
        progress.diverged = f"at step {progress.step:,}, {error}"
    prefixes = ("model/", "exhibits/") if progress.has_ended else ""
    tensors = _get_tensors(trial)
    progress.arrays = to_arrays({key: tensors[key] for key in tensors if key.startswith(prefixes)})
    progress.seconds += time.monotonic() - start_time
    device_name = "CPU" if device == "cpu" else torch.cuda.get_device_name(device)
    progress.hardware = f"{device_name} in {'bfloat16' if trial.use_bfloat16 else 'float32'}"
    return progress


def _train_interval(trial: Trial, spec: TrialSpec, progress: TrialProgress) -> None:
    """Train to the next multiple of 50 or of `period_steps`, and append the metrics there."""
    _seed_torch(spec, _TRAIN_STREAM, progress.step)
    step_count = min(n - progress.step % n for n in (_LOG_INTERVAL_STEPS, trial.period_steps))
    for _ in range(min(step_count, trial.total_steps - progress.step)):
        trial.train_step(progress.step)
        progress.step += 1
    progress.curve.append((progress.step, _check_finite(trial.compute_metrics(progress.step))))


def _get_tensors(trial: Trial) -> Tensors:
    return trial.state_dict() | prefix_keys({"exhibits": trial.figure_data})


def _seed_torch(spec: TrialSpec, stream: int, step: int = 0) -> None:
    """Seed torch from `stream`, `step` and the trial's seed.

    All methods therefore get the same tasks for a seed, and no generator state has to be saved.
    """
    torch.manual_seed(np.random.SeedSequence([stream, step, spec.seed]).generate_state(1)[0])


def _check_finite(scores: Scores) -> Scores:
    for name, value in scores.items():
        if not math.isfinite(value):
            raise DivergedError(f"{name} was not finite, or exceeded the loss limit")
    return scores
