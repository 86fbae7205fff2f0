"""Soft actor-critic (Haarnoja et al., 2018), with λ-returns."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ugp.config.schema import Settings
from ugp.data.replay_buffer import Batch
from ugp.models.agent import Agent
from ugp.models.critics import TwinCritic
from ugp.models.heads import SquashedGaussianHead
from ugp.models.normalizers import stack_moments, standardize
from ugp.objectives.objective import LossTerms, Objective, average_steps
from ugp.objectives.returns import compute_q_lambda
from ugp.storage.checkpoint import to_module_key

_ENTROPY_PER_VALUE = -0.5
_ALPHA_SPEED = 3  # the learning rate of log α, over that of the weights


class SAC(Objective):
    """Twin critics Q with Polyak-averaged copies Q̄, and an entropy weight α for each task.

        V[t] = min Q̄(s[t], ã) − α·log π(ã),   ã ~ π(s[t])
        G[t] = r[t] + γ·(V[t + 1] + λ·(G[t + 1] − min Q̄(s[t + 1], ã)))

    The critics regress on G, which at λ = 0 is the paper's target, and otherwise Peng's Q(λ). The
    policy minimises α·log π(ã) − min Q(s, ã), and α holds the entropy at −½ per action value.
    """

    head_type = SquashedGaussianHead
    has_task_state = True
    INITIAL_ALPHA = 0.003  # scaled values are at most about 3

    def __init__(self, agent: Agent, settings: Settings) -> None:
        super().__init__(agent, settings)
        self.critic = TwinCritic({task: agent.specs[task] for task in settings.tasks})
        self.target = copy.deepcopy(self.critic).requires_grad_(False)
        keys = map(to_module_key, settings.tasks)
        self.alphas = nn.ParameterDict({key: nn.Parameter(torch.zeros(())) for key in keys})

    def compute_loss(self, policy: Any, values: Tensor, batch: Batch) -> LossTerms:
        tasks, shape = self.settings.tasks, values.shape[1:]
        observations = self._standardize(batch.observations.flatten(1, 2), tasks)
        actions, log_probs = policy.sample_with_log_prob()
        log_alphas = self._get_log_alphas(tasks)[:, None, None]
        entropy_bonuses = -log_alphas.detach().exp() * log_probs
        with torch.no_grad():
            target_weights = self.target.stack_weights(tasks)
            next_q = target_weights.compute_values(observations, actions.flatten(1, 2))
            soft_values = next_q.amin(0).unflatten(1, shape) + entropy_bonuses
            decay = self.settings.trace_decay
            targets = compute_q_lambda(soft_values, -entropy_bonuses[..., :-1], batch, decay)
        weights, step_shape = self.critic.stack_weights(tasks), batch.rewards.shape[1:]
        visited = observations.unflatten(1, shape)[:, :, :-1].flatten(1, 2)
        taken_q = weights.compute_values(visited, batch.actions.flatten(1, 2))
        value_loss = (taken_q.unflatten(2, step_shape) - targets).square().mean(0)
        sampled_q = weights.detach().compute_values(visited, actions[:, :, :-1].flatten(1, 2))
        policy_loss = -sampled_q.amin(0).unflatten(1, step_shape) - entropy_bonuses[..., :-1]
        entropy = -log_probs[..., :-1].detach()
        action_sizes = policy.mask[:, :, :-1, 0::2].sum(-1)
        alpha_loss = log_alphas * (entropy - _ENTROPY_PER_VALUE * action_sizes)
        terms = policy_loss + value_loss + alpha_loss, policy_loss, value_loss, entropy
        return LossTerms(*(average_steps(term, batch) for term in terms))

    def compute_final_values(self, observations: Any, task: str) -> Tensor:
        policy: Any = self.agent.evaluate(observations, self.agent.stack_heads([task]))[0]
        actions, log_probs = policy.sample_with_log_prob()
        inputs = self._standardize(observations, [task]), actions
        next_q = self.target.stack_weights([task]).compute_values(*inputs).amin(0)
        return (next_q - self._get_log_alphas([task]).exp() * log_probs)[0]

    def after_update(self) -> None:
        for target, weight in zip(self.target.parameters(), self.critic.parameters(), strict=True):
            target.lerp_(weight, self.settings.target_rate)

    def _get_log_alphas(self, tasks: Sequence[str]) -> Tensor:
        parameters = torch.stack([self.alphas[to_module_key(task)] for task in tasks])
        return parameters * _ALPHA_SPEED + math.log(self.INITIAL_ALPHA)

    def _standardize(self, observations: Tensor, tasks: Sequence[str]) -> Tensor:
        moments = stack_moments([self.agent.get_heads(task) for task in tasks])
        return standardize(observations.flatten(2), *moments)
