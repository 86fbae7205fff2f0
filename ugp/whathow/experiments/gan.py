"""Section 5.4: a GAN training loop, whose discriminator is trained by Adam or by What & How."""

from abc import abstractmethod

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from ugp.whathow.experiments.learners import AdamLearner, OnlineLearner, WhatHowLearner
from ugp.whathow.experiments.trial import Scores, Tensors, Trial, get_bounded_loss, prefix_keys
from ugp.whathow.inner_loop import Model

_BETA1 = 0.5  # of Adam


def _compute_discriminator_loss(discriminator: Model, real: Tensor, fake: Tensor) -> Tensor:
    """Return −E log D(real) − E log(1 − D(fake)), where `discriminator` outputs logits."""
    return softplus(-discriminator(real)).mean() + softplus(discriminator(fake)).mean()


class GanTrial(Trial):
    latent_size: int
    _discriminator_learner: OnlineLearner

    def build_learners(self, generator: nn.Module, discriminator: nn.Module) -> None:
        """Move both networks to the device, and create the learner of each."""
        self.generator, discriminator = generator.to(self.device), discriminator.to(self.device)
        settings = self.settings.model_copy(update={"rate": self.settings.generator_rate})
        self._generator_learner = AdamLearner(generator, self._compute_loss, settings, _BETA1)
        arguments = discriminator, _compute_discriminator_loss, self.settings
        if self.method == "whgan":
            self._discriminator_learner = WhatHowLearner(*arguments)
        else:
            self._discriminator_learner = AdamLearner(*arguments, _BETA1)

    @abstractmethod
    def sample_real(self, count: int) -> Tensor: ...

    def sample_fake(self, count: int) -> Tensor:
        return self.generator(torch.randn(count, self.latent_size, device=self.device))

    def train_step(self, step: int) -> None:
        self._generator_learner.learn(self.sample_real(self.settings.batch))

    def _compute_loss(self, _: Model, real: Tensor) -> Tensor:
        """Update the discriminator on this batch, then return the generator's −E log D(fake)."""
        fake = self.sample_fake(len(real))
        return softplus(-self._discriminator_learner.learn(real, fake.detach())(fake)).mean()

    @torch.no_grad()
    def compute_metrics(self, step: int) -> Scores:
        learner, size = self._discriminator_learner, self.settings.batch
        loss = learner.loss(learner.model, self.sample_real(size), self.sample_fake(size))
        return {"discriminator_loss": get_bounded_loss(loss)} | learner.compute_metrics()

    def state_dict(self) -> Tensors:
        discriminator = prefix_keys({"discriminator": self._discriminator_learner.state_dict()})
        return self._generator_learner.state_dict() | discriminator
