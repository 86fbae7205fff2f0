"""The training state that a plug-in can access."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from ugp.data.replay_buffer import Batch
from ugp.models.agent import Observations, TrunkInputs
from ugp.models.distributions import Distribution
from ugp.models.hidden_layers import HiddenLayer, find_hidden_layers, record_activity
from ugp.objectives.objective import Objective
from ugp.storage.checkpoint import Counters

if TYPE_CHECKING:
    from ugp.learning.optimizers import Optimizer


class TrainingContext:
    """`Retention.context`. The annotated attributes describe the current or the latest update."""

    optimizer: "Optimizer"  # exists once the plug-ins have been constructed
    batch: Batch
    values: Tensor  # detached, [K, S, T + 1], from before the optimizer's step
    learning_rate: float

    def __init__(
        self,
        objective: Objective,
        initial_values: Mapping[str, Tensor],
        counters: Counters,
        rng: np.random.Generator,
        optimizer_class: "Callable[[Mapping[str, Tensor]], Optimizer]",
    ) -> None:
        """`initial_values` are the agent's. The objective must still have its own."""
        self.objective, self.counters, self.rng = objective, counters, rng
        self.build_optimizer = optimizer_class
        self.tasks = objective.settings.tasks
        self.parameters: dict[str, Tensor] = dict(objective.agent.named_parameters())
        self.parameters |= dict(objective.named_parameters("objective"))
        self.initial_parameters = {name: p.detach().clone() for name, p in self.parameters.items()}
        self.initial_parameters |= initial_values
        self.loss_hooks: list[Callable[[TrunkInputs, Tensor], Tensor | None]] = []
        self._agent = objective.agent

    @property
    def policy(self) -> Distribution:
        """Like `values`. Each access returns a copy without cached results."""
        return self._policy.detach()

    @policy.setter
    def policy(self, policy: Distribution) -> None:
        self._policy = policy.detach()

    @property
    def progress(self) -> float:
        """The fraction of the budget that the run has used."""
        return self.objective.settings.compute_progress(self.counters)

    @cached_property
    def hidden_layers(self) -> list[HiddenLayer]:
        """The trunk's layers that the trained tasks use. Available after the first update."""
        agent, observations = self._agent, self.batch.inputs[:, :1]
        weights = {
            layer.weight
            for heads in map(agent.get_heads, self.tasks)
            for layer in (heads.policy, heads.value)
        }
        readout = [name for name, parameter in self.parameters.items() if parameter in weights]
        modules = dict(agent.trunk.named_modules(prefix="trunk"))
        with agent.use_evaluation_mode(), agent.use_float32():
            return find_hidden_layers(modules, lambda: self._encode(observations)[1], readout)

    @torch.no_grad()
    def measure_activity(self, *, with_replay: bool = True) -> tuple[dict[str, Tensor], Tensor]:
        """Return each hidden layer's mean activations [units] on `batch`, and the features.

        `with_replay` also runs the plug-ins' losses, so that a unit counts as active if the
        observations that they replay use it.
        """
        with record_activity(self.hidden_layers) as activity, self._agent.use_evaluation_mode():
            inputs, features = self._encode(self.batch.inputs)
            for compute_loss in self.loss_hooks if with_replay else ():
                compute_loss(inputs, features)
        return activity, features

    def sample_initial_values(self, name: str) -> Tensor:
        """Return a new initialisation of the parameter `name`: its initial values, shuffled."""
        initial = self.initial_parameters[name]
        indices = torch.from_numpy(self.rng.permutation(initial.numel())).to(initial.device)
        return initial.flatten()[indices].view(initial.shape)

    @torch.no_grad()
    def reset_units(self, layer: HiddenLayer, is_reset: Tensor) -> None:
        """Initialise the incoming weights of the units `is_reset`, and zero their outgoing ones."""
        for name in layer.incoming:
            self.parameters[name][is_reset] = self.sample_initial_values(name)[is_reset]
            self.optimizer.reset_state(name, is_reset)
        for name, units in layer.outgoing:
            index = slice(None), is_reset[units] & (units >= 0)
            self.parameters[name][index] = 0
            self.optimizer.reset_state(name, index)

    def _encode(self, observations: Observations) -> tuple[TrunkInputs, Tensor]:
        inputs = self._agent.normalize(observations, self._agent.stack_heads(self.tasks))
        return inputs, self._agent.encode(inputs)
