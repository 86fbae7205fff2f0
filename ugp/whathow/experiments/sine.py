"""Section 5.3: regression on a sequence of sine curves, with MAML's curves and network."""

import math
from functools import partial
from statistics import fmean

import torch
from torch import Tensor
from torch.nn.functional import mse_loss

from ugp.data.messages import Arrays
from ugp.whathow.experiments import learners
from ugp.whathow.experiments.networks import build_mlp
from ugp.whathow.experiments.settings import TrialSpec
from ugp.whathow.experiments.trial import Scores, Tensors, Trial, get_bounded_loss
from ugp.whathow.inner_loop import Model

LEARNER_CLASSES: dict[str, type[learners.OnlineLearner]] = {
    "sgd": learners.SgdLearner,
    "bgd": learners.BgdLearner,
    "reptile": learners.ReptileLearner,
    "whathow": learners.WhatHowLearner,
}

Curve = tuple[float, float]  # amplitude and phase


def _sample_curves(count: int) -> list[Curve]:
    """Sample `count` curves, with amplitude in [0.1, 5] and phase in [0, π]."""
    return [(0.1 + 4.9 * a, math.pi * b) for a, b in torch.rand(count, 2).tolist()]


def _evaluate_curve(curve: Curve, x: Tensor) -> Tensor:
    return curve[0] * (x - curve[1]).sin()


def _compute_mse(model: Model, x: Tensor, y: Tensor) -> Tensor:
    return mse_loss(model(x), y)


class SineTrial(Trial):
    def __init__(self, spec: TrialSpec, data: Arrays, device: str) -> None:
        super().__init__(spec, data, device)
        settings = self.settings
        self._seen, self._unseen, self._tuning = map(_sample_curves, [settings.tasks] * 3)
        self._grid = torch.linspace(-5, 5, 200, device=device)[:, None]
        model = build_mlp([1, settings.width, settings.width, 1]).to(device)
        self.learner = LEARNER_CLASSES[spec.method](model, _compute_mse, settings)

    def train_step(self, step: int) -> None:
        self.learner.learn(*self._sample_batch(self._seen[step // self.period_steps]))

    @torch.no_grad()
    def compute_metrics(self, step: int) -> Scores:
        curve = self._seen[(step - 1) // self.period_steps]
        loss = self._compute_error(self.learner.model, curve)
        return {"loss": loss} | self.learner.compute_metrics()

    def compute_scores(self) -> Scores:
        rate = self.learner.select_recall_rate(partial(self._compute_few_shot_mse, self._tuning))
        self.figure_data["x"] = self._grid
        for name, curve in {"seen": self._seen[0], "unseen": self._unseen[0]}.items():
            model = self.learner.adapt_model(_compute_mse, rate, self._sample_batch(curve))
            targets = _evaluate_curve(curve, self._grid)
            self.figure_data[name] = torch.cat([targets, model(self._grid)], 1)
        return {
            "seen_mse": self._compute_few_shot_mse(self._seen, rate),
            "unseen_mse": self._compute_few_shot_mse(self._unseen, rate),
            "recall_rate": rate,
        }

    def state_dict(self) -> Tensors:
        return self.learner.state_dict()

    def _sample_batch(self, curve: Curve) -> tuple[Tensor, Tensor]:
        x = torch.empty(self.settings.batch, 1, device=self.device).uniform_(-5, 5)
        return x, _evaluate_curve(curve, x)

    def _compute_error(self, model: Model, curve: Curve) -> float:
        return get_bounded_loss(_compute_mse(model, self._grid, _evaluate_curve(curve, self._grid)))

    def _compute_few_shot_mse(self, curves: list[Curve], rate: float) -> float:
        """Return the mean MSE over `curves`, each after adaptation with learning rate `rate`."""
        adapt = partial(self.learner.adapt_model, _compute_mse, rate)
        return fmean(self._compute_error(adapt(self._sample_batch(c)), c) for c in curves)
