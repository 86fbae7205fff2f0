"""Shrink and perturb (Ash and Adams, 2020), applied throughout training."""

from typing import Annotated

from pydantic import Field

from ugp.continual.retention import Retention


class ShrinkPerturb(Retention):
    """Every `interval` updates, θ ← (1 − α)·θ + α·(a new initialisation), for all trained weights.

    α is `fraction`, and follows the learning rate's cooldown so that a run ends unperturbed.
    """

    fraction: Annotated[float, Field(ge=0, le=1)] = 0.02
    interval: Annotated[int, Field(ge=1)] = 100

    def after_update(self) -> None:
        context = self.context
        if context.counters.updates % self.interval == 0:
            fraction = self.fraction * context.learning_rate / self.settings.learning_rate
            for name, weight in context.optimizer.named_parameters.items():
                if weight.ndim:  # a scalar, such as SAC's entropy weight, is no connection
                    weight.lerp_(context.sample_initial_values(name), fraction)
