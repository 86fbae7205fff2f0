"""Sampling the frames that a new task's normalizer is calibrated on."""

import torch
from torch import Tensor

_SNAPSHOT_COUNT = 32
_STEPS_BETWEEN_SNAPSHOTS = 16  # of each env, so that sprites have moved
_ENVS_PER_SNAPSHOT = 8


class CalibrationSampler:
    """Samples frames over the first 512 steps of each env.

    A run that was stopped before then samples again, from the `first_step` that it resumes at.
    """

    def __init__(self, env_count: int, first_step: int = 0, *, is_resumed: bool = False) -> None:
        self._interval = env_count * _STEPS_BETWEEN_SNAPSHOTS
        self._first_step, self._is_resumed = first_step, is_resumed
        self._snapshots: list[Tensor] = []

    @property
    def is_complete(self) -> bool:
        return len(self._snapshots) == _SNAPSHOT_COUNT

    def add_frames(self, frames: Tensor, step: int) -> Tensor | None:
        """Sample `frames` [K, N, T, ...]. Return the sample [K, M, ...] if it is time to calibrate.

        That is whenever the sample has doubled. A resumed run already has a provisional
        calibration, so it waits for the complete sample.
        """
        if self.is_complete or step < self._first_step + len(self._snapshots) * self._interval:
            return None
        self._snapshots.append(frames[:, :_ENVS_PER_SNAPSHOT, -1].clone())
        is_due = self.is_complete if self._is_resumed else len(self._snapshots).bit_count() == 1
        return torch.cat(self._snapshots, 1) if is_due else None
