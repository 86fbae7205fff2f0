"""The interface of a trial: one method on one seed, resumable in another process."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping

from torch import Tensor

from ugp.data.messages import Arrays
from ugp.models.agent import has_fast_bfloat16
from ugp.whathow.experiments.settings import TrialSpec

Tensors = dict[str, Tensor]
Scores = dict[str, float]


def get_bounded_loss(loss: Tensor) -> float:
    """Return `loss`, or infinity from 1,000 on. An untrained model's loss is at most about 10."""
    return loss.item() if loss < 1000 else math.inf


def prefix_keys(groups: Mapping[str, Mapping[str, Tensor]]) -> Tensors:
    """Flatten `groups` into keys `PREFIX/NAME`. These keys are stored in trial files."""
    return {f"{prefix}/{name}": t for prefix, group in groups.items() for name, t in group.items()}


class Trial(ABC):
    """A trial of `total_steps` steps, with metrics at every multiple of `period_steps`."""

    def __init__(self, spec: TrialSpec, data: Arrays, device: str) -> None:
        self.settings, self.method, self.device = spec.settings, spec.method, device
        self.period_steps = spec.settings.iterations
        self.total_steps = self.period_steps * (spec.settings.tasks or 1)
        self.use_bfloat16 = spec.settings.precision == "mixed" and has_fast_bfloat16(device)
        self.figure_data: Tensors = {}  # the arrays that the report plots

    @abstractmethod
    def train_step(self, step: int) -> None:
        """Train on the batch with zero-based index `step`."""

    @abstractmethod
    def compute_metrics(self, step: int) -> Scores:
        """Return the values of the training curves after `step` steps."""

    @abstractmethod
    def compute_scores(self) -> Scores:
        """Return the final scores, and fill in `figure_data`."""

    @abstractmethod
    def state_dict(self) -> Tensors:
        """Return every tensor that training modifies, by reference.

        The file of an ended trial retains only the keys that start with `model/`.
        """
