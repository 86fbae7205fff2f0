"""Baselines that are given task boundaries, as in van de Ven and Tolias (2019)."""

import copy
from abc import abstractmethod

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from ugp.continual.distillation import compute_distillation_loss
from ugp.continual.fisher import compute_diagonal_fisher
from ugp.continual.path_integral import PathIntegral
from ugp.continual.penalty import QuadraticPenalty
from ugp.whathow.experiments.learners import AdamLearner
from ugp.whathow.experiments.networks import LATENT_SIZE, Vae
from ugp.whathow.experiments.settings import TrialSettings
from ugp.whathow.experiments.trial import Tensors, prefix_keys
from ugp.whathow.inner_loop import Loss, Model

_TEMPERATURE = 2


class _PenaltyLearner(AdamLearner):
    """Adam on the loss plus (`strength`/2)·Σ importance·(θ − anchor)²."""

    def __init__(self, model: nn.Module, loss: Loss, settings: TrialSettings) -> None:
        super().__init__(model, loss, settings)
        self.penalty = QuadraticPenalty(self.parameters, settings.strength)

    def _apply_gradients(self, gradients: Tensors) -> None:
        self.penalty.add_gradient(gradients)
        super()._apply_gradients(gradients)

    def state_dict(self) -> Tensors:
        groups = {"importance": self.penalty.importances, "anchor": self.penalty.anchors}
        return super().state_dict() | prefix_keys(groups)


class Ewc(_PenaltyLearner):
    """EWC (Kirkpatrick et al., 2017) adds a Fisher-weighted penalty for each past task."""

    def end_task(self, inputs: Tensor) -> None:
        self.penalty.add_anchor(self._compute_fisher(inputs))

    def _compute_fisher(self, inputs: Tensor) -> Tensors:
        """Return the diagonal Fisher information of `inputs`, at the predicted labels."""
        log_likelihoods = (self.model(row).log_softmax(1).max() for row in inputs.split(1))
        return compute_diagonal_fisher(log_likelihoods, self.parameters)


class OnlineEwc(Ewc):
    """Online EWC (Schwarz et al., 2018) has one anchor, and F ← `decay`·F + F_task."""

    def end_task(self, inputs: Tensor) -> None:
        self.penalty.set_anchor(self._compute_fisher(inputs), decay=self.settings.decay)


class SynapticIntelligence(_PenaltyLearner):
    """SI (Zenke et al., 2017) adds each task's path integral to the importances."""

    def __init__(self, model: nn.Module, loss: Loss, settings: TrialSettings) -> None:
        super().__init__(model, loss, settings)
        self._path = PathIntegral(self.parameters)
        self.penalty.set_anchor(self._path.totals, decay=1)

    def _apply_gradients(self, gradients: Tensors) -> None:
        self._path.begin_step()
        super()._apply_gradients(gradients)
        self._path.end_step([*gradients.values()])

    def end_task(self, inputs: Tensor) -> None:
        self.penalty.set_anchor(self._path.take_importances(self.penalty.anchors), decay=1)

    def state_dict(self) -> Tensors:
        return super().state_dict() | prefix_keys({"path": self._path.totals})


class _ReplayLearner(AdamLearner):
    """The t-th task has the loss (1/t)·cross-entropy + (1 − 1/t)·replay loss.

    The replay targets come from the teacher, a frozen copy of the model after task t − 1.
    """

    def __init__(self, model: nn.Module, loss: Loss, settings: TrialSettings) -> None:
        super().__init__(model, self._compute_loss, settings)
        self._teacher = copy.deepcopy(model).requires_grad_(False)
        self._task_count = torch.tensor(1)

    def _compute_loss(self, model: Model, inputs: Tensor, labels: Tensor) -> Tensor:
        if self._task_count == 1:
            return cross_entropy(model(inputs), labels)
        logits, replay_logits, teacher_logits = self._compute_logits(inputs)
        replay_loss = self._compute_replay_loss(replay_logits, teacher_logits)
        return torch.lerp(replay_loss, cross_entropy(logits, labels), 1 / int(self._task_count))

    @abstractmethod
    def _compute_logits(self, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the logits of the current batch, then the model's and teacher's of the replay."""

    def _compute_replay_loss(self, logits: Tensor, teacher_logits: Tensor) -> Tensor:
        loss = compute_distillation_loss(logits / _TEMPERATURE, teacher_logits / _TEMPERATURE)
        return _TEMPERATURE**2 * loss

    def end_task(self, inputs: Tensor) -> None:
        self._teacher.load_state_dict(self.model.state_dict())
        self._task_count += 1

    def state_dict(self) -> Tensors:
        teacher = prefix_keys({"teacher": self._teacher.state_dict()})
        return super().state_dict() | teacher | {"task": self._task_count}


class Lwf(_ReplayLearner):
    """LwF (Li and Hoiem, 2017) distils the teacher on the current task's inputs."""

    def _compute_logits(self, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logits = self.model(inputs)
        return logits, logits, self._teacher(inputs)


class DgrDistill(_ReplayLearner):
    """DGR+distill replays samples of a VAE with soft labels. The VAE replays its samples too."""

    def __init__(self, model: nn.Module, loss: Loss, settings: TrialSettings) -> None:
        super().__init__(model, loss, settings)
        first_layer = next(model.parameters())
        vae = Vae(first_layer.shape[1], settings.width, use_bfloat16=bool(model.use_bfloat16))
        self._generator = AdamLearner(vae.to(first_layer.device), self._compute_vae_loss, settings)
        self._decoder = vae.decoder
        self._frozen_decoder = copy.deepcopy(vae.decoder).requires_grad_(False)

    def learn(self, *batch: Tensor) -> Model:
        inputs, labels = batch
        if self._task_count > 1:
            latents = torch.randn(len(inputs), LATENT_SIZE, device=inputs.device)
            inputs = torch.cat([inputs, self._frozen_decoder(latents).sigmoid()])
        if self._task_count < self.settings.tasks:  # the last task is never replayed
            self._generator.learn(inputs)
        return super().learn(inputs, labels)

    def _compute_vae_loss(self, vae: Model, inputs: Tensor) -> Tensor:
        losses = vae(inputs).view(-1, self.settings.batch).mean(1)
        return torch.lerp(losses[-1], losses[0], 1 / int(self._task_count))

    def _compute_logits(self, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logits, replay_logits = self.model(inputs).chunk(2)
        return logits, replay_logits, self._teacher(inputs[len(logits) :])

    def end_task(self, inputs: Tensor) -> None:
        super().end_task(inputs)
        self._frozen_decoder.load_state_dict(self._decoder.state_dict())

    def state_dict(self) -> Tensors:
        generator, decoder = self._generator.state_dict(), self._frozen_decoder.state_dict()
        return super().state_dict() | prefix_keys({"generator": generator, "old_decoder": decoder})


class Dgr(DgrDistill):
    """DGR (Shin et al., 2017) replays samples of a VAE with hard labels."""

    def _compute_replay_loss(self, logits: Tensor, teacher_logits: Tensor) -> Tensor:
        return cross_entropy(logits, teacher_logits.argmax(1))
