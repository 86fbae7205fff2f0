"""Algorithm 1 of He et al. (2020) as an update rule, with the run's objective as its loss."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ugp.continual.context import TrainingContext
from ugp.continual.retention import Retention
from ugp.data.replay_buffer import Batch
from ugp.errors import BadInputError
from ugp.learning.update_rules import GradientStep
from ugp.whathow.algorithm import WhatHow

_MONTE_CARLO_SAMPLES = 2


class MetaStep(GradientStep):
    """Each batch is a context. The agent's weights are Uᵏ(μ), adapted to the latest one.

    With `update_rule` reptile, σ is constant. No optimizer, plug-in or CUDA graph is used.
    """

    def __init__(
        self, context: TrainingContext, plugins: Sequence[Retention], gather: Callable[[], Batch]
    ) -> None:
        super().__init__(context, plugins, gather)
        settings = self._settings
        if next(self._objective.parameters(), None) is not None:
            raise BadInputError(
                f"update_rule {settings.update_rule} needs a loss without parameters of its own, "
                f"and {settings.loss} has some"
            )
        sigma_rate = settings.sigma_rate * (settings.update_rule == "what-how")
        self._what_how = WhatHow(
            copy.deepcopy(self._agent),
            self._compute_loss,
            inner_rate=settings.inner_rate,
            inner_steps=settings.inner_steps,
            sigma=settings.sigma,
            mean_rate=settings.meta_rate / settings.sigma**2,
            sigma_rate=sigma_rate / settings.sigma**2,
            samples=_MONTE_CARLO_SAMPLES,
            capped=True,
            vectorised=False,
            max_gradient_norm=settings.max_gradient_norm,
        )
        means = self._what_how.model.named_parameters()
        self.state = {f"{name}/meta_mean": p for name, p in means} | {"sigma": self._what_how.sigma}
        self._run_graph = self._run_meta_step

    @torch.no_grad()
    def _run_meta_step(self) -> None:
        agent, context, batch = self._agent, self._context, self._gather_batch()
        model = self._what_how.model
        for target, buffer in zip(model.buffers(), agent.buffers(), strict=True):
            target.copy_(buffer)  # the normalizers are calibrated on the agent
        task = self._what_how.learn(batch)
        for name, tensor in (*agent.named_parameters(), *agent.named_buffers()):
            tensor.copy_(task.get(name, tensor))
        policy, values = self._evaluate(agent, batch)
        context.batch, context.policy, context.values = batch, policy, values
        self._loss_sums += torch.stack(self._objective.compute_loss(policy, values, batch)[1:])

    def _evaluate(self, agent: Any, batch: Batch) -> tuple[Any, Tensor]:
        heads = agent.stack_heads(self._settings.tasks)
        return agent.evaluate(batch.inputs, heads, batch.observations.shape[1:3])

    def _compute_loss(self, agent: Any, batch: Batch) -> Tensor:
        terms = self._objective.compute_loss(*self._evaluate(agent, batch), batch)
        return self._objective.reduce_loss(terms, None, batch)
