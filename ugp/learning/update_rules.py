"""How the loss of a batch changes the agent's parameters."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ugp.config.schema import Settings
from ugp.continual.context import TrainingContext
from ugp.continual.retention import Retention
from ugp.data.replay_buffer import Batch
from ugp.learning.cuda_graph import CudaGraphRunner
from ugp.learning.task_balance import TaskBalancer
from ugp.objectives.objective import LossTerms
from ugp.storage.checkpoint import Counters

_LOSS_TAGS = ("policy_loss", "value_loss", "entropy")  # TensorBoard's, for `LossTerms[1:]`


class GradientStep:
    """One optimizer step on the objective plus the plug-ins' losses: on a GPU, one CUDA graph."""

    def __init__(
        self, context: TrainingContext, plugins: Sequence[Retention], gather: Callable[[], Batch]
    ) -> None:
        objective, self._context = context.objective, context
        agent, settings = objective.agent, objective.settings
        self._agent, self._settings, self._plugins = agent, settings, plugins
        self._gather_batch, self._objective = gather, objective
        named = [*agent.named_parameters(), *objective.named_parameters("objective")]
        self._parameters = {name: p for name, p in named if p.requires_grad}
        self.optimizer = context.optimizer = context.build_optimizer(self._parameters)
        self.state = self.optimizer.state  # by checkpoint key
        # The graph reads and writes these in place, so the host never waits for an update.
        device = next(agent.parameters()).device
        self._learning_rate = torch.zeros((), device=device)
        self._loss_sums = torch.zeros(len(_LOSS_TAGS), len(settings.tasks), device=device)
        self._retention_loss_sum = torch.zeros((), device=device)
        self._update_count = 0
        self._balancer = None
        if settings.balance_tasks and len(settings.tasks) > 1:
            self._balancer = TaskBalancer(len(settings.tasks), device)
            self.state = self.state | {"balance/square": self._balancer.mean_squares}
        self._run_graph: Callable[[], None] = CudaGraphRunner(self._run_gradient_step, device)

    def apply(self, learning_rate: float) -> None:
        self._learning_rate.fill_(learning_rate)
        self._context.learning_rate = learning_rate
        self._run_graph()
        self._update_count += 1

    def take_losses(self) -> dict[str, float]:
        """Return the mean losses since the previous call, by TensorBoard tag."""
        if not self._update_count:
            return {}
        means = (self._loss_sums / self._update_count).tolist()
        losses = {
            f"{task}/{tag}": mean
            for tag, per_task in zip(_LOSS_TAGS, means, strict=True)
            for task, mean in zip(self._settings.tasks, per_task, strict=True)
        }
        if retention_loss_sum := self._retention_loss_sum.item():
            losses["retention/loss"] = retention_loss_sum / self._update_count
        self._loss_sums.zero_()
        self._retention_loss_sum.zero_()
        self._update_count = 0
        return losses

    def _run_gradient_step(self) -> None:
        agent, settings, batch = self._agent, self._settings, self._gather_batch()
        heads = agent.stack_heads(settings.tasks)
        observations, context = batch.inputs, self._context
        features = agent.encode(inputs := agent.normalize(observations, heads))
        shape = batch.observations.shape[1:3]
        policy, values = agent.apply_heads(features, heads, observations, shape)
        # The replays of a CUDA graph write into these same tensors.
        context.batch, context.policy, context.values = batch, policy, values.detach()
        terms = self._objective.compute_loss(policy, values, batch)
        plugin_losses = (plugin.loss(inputs, features) for plugin in self._plugins)
        losses = [loss for loss in plugin_losses if loss is not None]
        retention_loss = sum(losses[1:], losses[0]) if losses else None
        gradients = self._compute_gradients(terms, retention_loss, batch, features)
        for plugin in self._plugins:
            plugin.adjust(dict(zip(self._parameters, gradients, strict=True)))
        self.optimizer.step(gradients, self._learning_rate, max_norm=settings.max_gradient_norm)
        with torch.no_grad():
            self._objective.after_update()
        self._loss_sums += torch.stack(terms[1:]).detach()
        if retention_loss is not None:
            self._retention_loss_sum += retention_loss.detach()

    def _compute_gradients(
        self, terms: LossTerms, retention_loss: Tensor | None, batch: Batch, features: Tensor
    ) -> Sequence[Tensor]:
        parameters, balancer = self.optimizer.parameters, self._balancer
        if balancer is None or not features.requires_grad:
            loss = self._objective.reduce_loss(terms, retention_loss, batch)
            return torch.autograd.grad(loss, parameters, materialize_grads=True)
        weights = balancer.compute_weights()
        terms = terms._replace(total=terms.total * weights)
        loss = self._objective.reduce_loss(terms, retention_loss, batch)
        *gradients, feature_gradient = torch.autograd.grad(
            loss, [*parameters, features], materialize_grads=True
        )
        balancer.add_gradient(feature_gradient, weights)
        return gradients


def compute_learning_rate(settings: Settings, counters: Counters) -> float:
    """Return `learning_rate`, decayed linearly to 0 over the last `cooldown` of the budget."""
    remaining = max(0.0, 1 - settings.compute_progress(counters))
    decay = remaining / settings.cooldown if remaining < settings.cooldown else 1
    return settings.learning_rate * decay
