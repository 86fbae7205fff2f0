"""Twin action-value networks for vector observations and continuous actions."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from ugp.models.normalizers import stack_padded
from ugp.storage.checkpoint import to_module_key
from ugp_envs.spec import TaskSpec

_WIDTH = 128


class CriticWeights(NamedTuple):
    """Both critics of K tasks. Inputs are padded with zero weights."""

    observation: Tensor  # [2·K, observation size, width]
    action: Tensor  # [2·K, action size, width]
    input_bias: Tensor  # [2·K, 1, width]
    hidden: Tensor  # [2, width, width]
    hidden_bias: Tensor  # [2, 1, width]
    output: Tensor  # [2·K, width, 1]
    output_bias: Tensor  # [2·K, 1, 1]

    def compute_values(self, observations: Tensor, actions: Tensor) -> Tensor:
        """Map standardised `observations` [K, N, ...] and `actions` to Q [2, K, N]."""
        inputs = torch.cat([observations, actions], -1).repeat(2, 1, 1)
        weights = torch.cat([self.observation, self.action], 1)
        hidden = _activate(torch.baddbmm(self.input_bias, inputs, weights)).view(2, -1, _WIDTH)
        hidden = _activate(torch.baddbmm(self.hidden_bias, hidden, self.hidden))
        values = torch.baddbmm(self.output_bias, hidden.view(len(inputs), -1, _WIDTH), self.output)
        return values.view(2, len(observations), -1) * TwinCritic.OUTPUT_SCALE

    def detach(self) -> "CriticWeights":
        return CriticWeights(*(weight.detach() for weight in self))


class TwinCritic(nn.Module):
    """Each task has its own first and last layer, around a shared one. Names are checkpoint keys.

    Layer normalisation bounds the values of unseen actions, which allows large learning rates.
    """

    # Scaled values differ little between actions, and unscaled the optimizer's noise exceeds that.
    OUTPUT_SCALE = 0.1

    def __init__(self, specs: Mapping[str, TaskSpec]) -> None:
        super().__init__()
        self.hidden = _create_weights(_WIDTH, _WIDTH, _WIDTH)
        self.hidden_bias = _create_weights(1, _WIDTH, _WIDTH)
        self.tasks = nn.ModuleDict()
        for task, spec in specs.items():
            fan_in = spec.vector_size + spec.action_count
            self.tasks[to_module_key(task)] = nn.ParameterDict(
                {
                    "observation": _create_weights(_WIDTH, spec.vector_size, fan_in),
                    "action": _create_weights(_WIDTH, spec.action_count, fan_in),
                    "input_bias": _create_weights(1, _WIDTH, fan_in),
                    "output": nn.Parameter(torch.zeros(2, _WIDTH, 1)),
                    "output_bias": nn.Parameter(torch.zeros(2, 1, 1)),
                }
            )

    def stack_weights(self, tasks: Sequence[str]) -> CriticWeights:
        def stack(name: str) -> Tensor:
            weights = [getattr(self.tasks[to_module_key(task)], name) for task in tasks]
            return stack_padded(weights, 0).transpose(0, 1).flatten(0, 1)

        inputs = stack("observation").mT, stack("action").mT, stack("input_bias")
        outputs = stack("output"), stack("output_bias")
        return CriticWeights(*inputs, self.hidden, self.hidden_bias, *outputs)


def _activate(inputs: Tensor) -> Tensor:
    return functional.layer_norm(inputs, (_WIDTH,)).relu_()


def _create_weights(rows: int, columns: int, fan_in: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(2, rows, columns).uniform_(-1, 1) / math.sqrt(fan_in))
