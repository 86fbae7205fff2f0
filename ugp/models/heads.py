"""Each task's policy and value heads, and their evaluation for K tasks in one batched product."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ugp.config.schema import Experiment
from ugp.models import distributions
from ugp.models.distributions import Distribution
from ugp_envs.spec import TaskSpec, get_padded_spec

_INITIAL_LOG_STD = -0.5


class TaskHeads(nn.Module):
    """All of one task's own state: its heads, and what its normalizer registers.

    The attribute names are checkpoint keys, under `heads.TASK`.
    """

    def __init__(self, feature_count: int, spec: TaskSpec) -> None:
        super().__init__()
        self.spec = spec
        self.trunk_mask: dict[str, Tensor] = {}
        self.policy = nn.Linear(feature_count, spec.policy_size)
        self.value = nn.Linear(feature_count, 1)


class StackedHeads(NamedTuple):
    """A copy of the `TaskHeads` of K tasks, padded to the largest policy size A."""

    weights: Tensor  # [K, features, 1 + A]: the value, then the policy
    biases: Tensor  # [K, 1, 1 + A]
    action_mask: Tensor  # [K, 1, A]: true for the outputs that a task has
    normalizer_state: tuple[Tensor, ...]  # each [K, ...]
    modules: Sequence[TaskHeads]  # the originals
    padded_spec: TaskSpec

    @property
    def tensors(self) -> list[Tensor]:
        return [self.weights, self.biases, self.action_mask, *self.normalizer_state]

    def select(self, indices: Tensor) -> "StackedHeads":
        """Return the heads at `indices`, of an agent that `is_stacked`."""
        weights, biases, mask, *state = (tensor[indices] for tensor in self.tensors)
        modules = self.modules[: len(indices)]  # such an agent reads nothing that differs in them
        return StackedHeads(weights, biases, mask, tuple(state), modules, self.padded_spec)


class PolicyHead:
    """The type of head whose outputs are logits or, for a Box, the means of a Gaussian.

    That Gaussian's log std is the head's bias alone, so it does not depend on the observation.
    An `Objective` chooses the type.
    """

    def __init__(self, experiment: Experiment) -> None:
        self._experiment = experiment

    def to_preferences(self, outputs: Tensor, heads: StackedHeads) -> Tensor:
        if not heads.padded_spec.is_continuous:
            return outputs
        log_stds = (heads.biases[..., 2::2] + _INITIAL_LOG_STD).expand_as(outputs[..., 1::2])
        return torch.stack([outputs[..., 0::2], log_stds], -1).flatten(-2)

    def build_distribution(
        self, preferences: Tensor, mask: Tensor, heads: StackedHeads
    ) -> Distribution:
        if heads.padded_spec.is_continuous:
            return distributions.Gaussian(preferences, mask)
        if not heads.padded_spec.action_shape:
            return distributions.Categorical(preferences, mask)
        sizes = tuple(module.spec.component_sizes for module in heads.modules)
        columns = _compute_component_columns(sizes, preferences.device)
        return distributions.MultiCategorical(preferences, mask, columns)


class AdvantageHead(PolicyHead):
    """The type of head whose outputs are advantages, as in a dueling network."""

    def to_preferences(self, outputs: Tensor, heads: StackedHeads) -> Tensor:
        # Advantages are far smaller than values, and unscaled the optimizer's noise exceeds them.
        return outputs * 0.3

    def build_distribution(self, preferences: Tensor, mask: Tensor, _: object) -> Distribution:
        temperature, epsilon = self._experiment.temperature, self._experiment.epsilon
        return distributions.AdvantageSoftmax(preferences, mask, temperature, epsilon)


class SquashedGaussianHead(PolicyHead):
    """The type of head whose outputs are a Gaussian's means and log stds, before a tanh."""

    def to_preferences(self, outputs: Tensor, heads: StackedHeads) -> Tensor:
        # A policy that moves faster than its critics learn settles in poor gaits.
        return outputs * 0.2

    def build_distribution(self, preferences: Tensor, mask: Tensor, _: object) -> Distribution:
        return distributions.SquashedGaussian(preferences, mask)


def stack_heads(group: Sequence[TaskHeads], normalizer_state: tuple[Tensor, ...]) -> StackedHeads:
    layers = [layer for heads in group for layer in (heads.value, heads.policy)]
    policy_sizes = tuple(heads.policy.out_features for heads in group)
    rows, action_mask = _compute_layout(policy_sizes, layers[0].weight.device)
    weights = torch.cat([layer.weight for layer in layers])[rows].mT
    biases = torch.cat([layer.bias for layer in layers])[rows][:, None]
    padded_spec = get_padded_spec([heads.spec for heads in group])
    return StackedHeads(weights, biases, action_mask, normalizer_state, group, padded_spec)


@functools.cache
@torch.inference_mode(False)
def _compute_layout(policy_sizes: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    """Return each task's row indices [K, 1 + A] in the concatenated heads, and the action mask."""
    sizes = torch.tensor(policy_sizes)[:, None] + 1
    offsets = torch.arange(int(sizes.max()))
    rows = sizes.cumsum(0) - sizes + offsets.minimum(sizes - 1)
    return rows.to(device), (offsets < sizes)[:, None, 1:].to(device)


@functools.cache
@torch.inference_mode(False)
def _compute_component_columns(sizes: tuple[tuple[int, ...], ...], device: torch.device) -> Tensor:
    """Return the `columns` of a `MultiCategorical`, given each task's component sizes."""
    width = max(map(len, sizes))
    counts = torch.tensor([[*one, *[0] * (width - len(one))] for one in sizes])[..., None]
    choices = torch.arange(int(counts.max()))
    return (counts.cumsum(1) - counts + choices).where(choices < counts, -1).to(device)
