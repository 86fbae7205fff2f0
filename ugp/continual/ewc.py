"""Elastic weight consolidation of the trunk (Kirkpatrick et al., 2017), and its online form."""

import math
import sys
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from ugp.config.schema import Settings
from ugp.continual.consolidation import WeightConsolidation, normalize_importances
from ugp.continual.fisher import Tensors, compute_diagonal_fisher
from ugp.continual.retention import Retention
from ugp.data.reservoir import CompressedReservoir, Quota
from ugp.models.agent import Agent
from ugp.models.distributions import Distribution


class EWC(WeightConsolidation):
    """The importances are the mean of the old tasks' diagonal Fishers, estimated in each phase.

    With a number for `ewc_lambda`, (λ/2)·Σ F·(θ − θ*)² is added to the loss with F unscaled.
    """

    def __init__(self, agent: Agent, settings: Settings, old_tasks: Sequence[str]) -> None:
        self._is_in_loss = settings.uses_ewc_lambda
        if self._is_in_loss:
            self.strength = float(settings.ewc_lambda)
        super().__init__(agent, settings, old_tasks)

    def wanted(self) -> dict[str, Quota]:
        return self._split_quota(self.old_tasks)

    def consolidate(
        self, recalled: Mapping[str, CompressedReservoir], rng: np.random.Generator
    ) -> None:
        self.penalty.set_anchor(self._compute_mean_importances(recalled, rng), decay=0)

    def adjust(self, gradients: Mapping[str, Tensor]) -> None:
        if self._is_in_loss:
            self.penalty.add_gradient(gradients)

    def after_update(self) -> None:
        if not self._is_in_loss:
            super().after_update()

    def compute_importances(
        self, task: str, reservoir: CompressedReservoir, rng: np.random.Generator
    ) -> Tensors:
        """Return the mean of (∂ log π(a | s) / ∂θ)² for the surrogate π, with a from the policy."""
        policy, _ = self.evaluate_store(task, reservoir)
        actions, targets = policy.sample_on_host(rng)[0], policy.get_target()[0]
        rows = zip(evaluate_rows(self, task, reservoir), actions, targets, strict=True)
        log_probs = (
            policy.get_surrogate(target).log_prob(action[None, None]).squeeze()
            for (policy, _), action, target in rows
        )
        shared = self.agent.get_shared_parameters()
        return compute_diagonal_fisher(log_probs, {name: shared[name] for name in self.weights})

    def _split_quota(self, tasks: Sequence[str]) -> dict[str, Quota]:
        count = self.settings.fisher_states
        return {task: Quota(math.ceil(count / len(tasks)), sys.maxsize) for task in tasks}

    def _compute_mean_importances(
        self, recalled: Mapping[str, CompressedReservoir], rng: np.random.Generator
    ) -> Tensors:
        mean = {name: torch.zeros_like(parameter) for name, parameter in self.weights.items()}
        for task, reservoir in recalled.items():
            importances = self.compute_importances(task, reservoir, rng)
            importances = importances if self._is_in_loss else normalize_importances(importances)
            for name, importance in importances.items():
                mean[name] += importance / len(recalled)
        return mean


class OnlineEWC(EWC):
    """F ← F of the last phase's tasks + fisher_decay·F (Schwarz et al., 2018)."""

    def get_decay(self) -> float:
        return self.settings.fisher_decay

    def wanted(self) -> dict[str, Quota]:
        return self._split_quota(self.unconsolidated_tasks)

    def consolidate(
        self, recalled: Mapping[str, CompressedReservoir], rng: np.random.Generator
    ) -> None:
        decay = self.get_decay() if recalled else 1  # a phase may add no old task
        self.penalty.set_anchor(self._compute_mean_importances(recalled, rng), decay=decay)


def evaluate_rows(
    method: Retention, task: str, reservoir: CompressedReservoir
) -> Iterator[tuple[Distribution, Tensor]]:
    """Yield the float32 policy and value [1, 1] of each observation, each with its own graph."""
    agent = method.agent
    for batch in method.unpacked(task, reservoir):
        for index in range(len(batch)):
            with agent.use_float32():
                outputs = agent.evaluate(batch[None, index : index + 1], agent.stack_heads([task]))
            yield outputs
