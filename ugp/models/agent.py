"""The agent: normalizer → shared trunk → optional core → each task's policy and value heads."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from ugp.config.schema import Experiment
from ugp.data.messages import Arrays
from ugp.data.sequences import InputFormat, Sequences
from ugp.models.cores import GruCore
from ugp.models.distributions import Distribution
from ugp.models.encoders import build_trunk
from ugp.models.heads import PolicyHead, StackedHeads, TaskHeads, stack_heads
from ugp.models.normalizers import (
    ImageNormalizer,
    StackedNormalizer,
    TaskInputs,
    VectorNormalizer,
    convert_to_grey,
)
from ugp.storage.checkpoint import to_module_key
from ugp_envs.spec import TaskSpec, get_padded_spec

Observations = Tensor | Sequences  # the latter for an agent with a core
# What `Agent.normalize` returns. For tasks that all give images or all give vectors, in an agent
# without a core, it is one tensor [K·N, ...].
TrunkInputs = Any


class AgentOutputs(NamedTuple):
    """For K tasks and N observations of each. A is the largest policy size of those tasks."""

    logits: Tensor  # [K, N, A]
    values: Tensor  # [K, N]
    preferences: Tensor  # [K, N, A]: the unmasked logits, or the advantages that determine them


class Agent(nn.Module):
    """A task's observations pass through the trunk and that task's heads only.

    The attribute names `trunk` and `heads` are checkpoint keys.
    """

    def __init__(
        self, experiment: Experiment, specs: Mapping[str, TaskSpec], head_type: type[PolicyHead]
    ) -> None:
        super().__init__()
        self.specs, self.uses_autocast = dict(specs), False
        self.state_size, self._recall_length = experiment.state_size, experiment.recall_length
        ga3c, has_vectors = experiment.layers == "ga3c", any(s.vector_size for s in specs.values())
        vectors = has_vectors if ":" in experiment.trunk else experiment.trunk == "mlp"
        self._image_normalizer = ImageNormalizer(ga3c=ga3c)
        self._vector_normalizer = VectorNormalizer()
        # None if the tasks have planes or differ in kind, and so are normalized one at a time.
        self._stacked_normalizer: StackedNormalizer | None = None
        if all(spec.is_vector if vectors else not spec.vector_size for spec in specs.values()):
            self._stacked_normalizer = self._get_normalizer(next(iter(specs.values())))
        self.allows_autocast = not (has_vectors or vectors or self.state_size)
        self._policy_head = head_type(experiment)
        self.trunk = build_trunk(experiment.trunk, ga3c=ga3c, vectors=vectors)
        self.trunk.add_encoders(specs.values(), vectors=vectors, ga3c=ga3c)
        if self.state_size:
            self.trunk.core = GruCore(self.trunk.width, self.state_size)
        self.heads = nn.ModuleDict()
        self.has_shared_head = experiment.heads == "shared"
        for task, spec in specs.items():
            if self.has_shared_head and self.heads:  # its weights are stored under every task's key
                self.heads[to_module_key(task)] = next(iter(self.heads.values()))
                continue
            self.heads[to_module_key(task)] = TaskHeads(self.trunk.width + self.state_size, spec)
            self._get_normalizer(spec).register_state(self.get_heads(task), spec)
            if spec.has_grey_view:
                self._image_normalizer.register_state(self.get_heads(task), spec)
        # GA3C's initialisation is PyTorch's default, U(±1/√fan-in).
        for name, layer in () if ga3c else self.named_modules():
            is_built_in = not (self.trunk.is_custom and name.startswith("trunk.0"))
            if isinstance(layer, nn.Conv2d | nn.Linear) and is_built_in:
                gain = 0.01 if name.endswith((".policy", ".value")) else math.sqrt(2)
                nn.init.normal_(layer.weight, std=gain / math.sqrt(layer.weight[0].numel()))
                layer.bias.data.zero_()  # type: ignore[union-attr]
        if not self.trunk.is_custom:  # a custom trunk may rely on the default memory format
            self.to(memory_format=torch.channels_last)

    @property
    def is_stacked(self) -> bool:
        """Whether `StackedHeads.tensors` alone describe its tasks."""
        has_own_layouts = any(spec.has_mask or spec.action_sizes for spec in self.specs.values())
        has_own_layouts |= any(self.get_heads(task).trunk_mask for task in self.specs)
        return self._stacked_normalizer is not None and not has_own_layouts

    def get_heads(self, task: str) -> TaskHeads:
        return cast(TaskHeads, self.heads[to_module_key(task)])

    def get_shared_parameters(self) -> dict[str, Tensor]:
        """Return the parameters that all tasks use: the trunk's, and those of a shared head."""
        named = self.named_parameters()
        return {name: p for name, p in named if self.has_shared_head or name.startswith("trunk.")}

    def get_batch_spec(self, tasks: Sequence[str]) -> TaskSpec:
        """Return the spec that a batch of `tasks` is padded to."""
        return get_padded_spec([self.specs[task] for task in tasks])

    def get_recall_format(self, tasks: Sequence[str]) -> InputFormat:
        """Return the format in which retention methods get the observations of `tasks`."""
        return InputFormat(self.get_batch_spec(tasks), self.state_size, self._recall_length)

    def set_trunk_mask(self, task: str, masks: Mapping[str, Tensor]) -> None:
        """Make `task` read 0 for the trunk's weights where `masks`, by parameter name, are false.

        The masks are stored with the agent, until a phase trains on `task` again.
        """
        weights = dict(self.trunk.named_parameters())
        self.get_heads(task).trunk_mask = {
            name: torch.empty_like(weights[name], dtype=torch.bool).copy_(mask)
            for name, mask in masks.items()
            if not mask.all()
        }

    def freeze(self) -> None:
        """Make this agent inference-only."""
        self.requires_grad_(False).eval()
        if self.uses_autocast and not self.trunk.is_custom:
            self.trunk.bfloat16()  # casts once per weight version, where autocast casts per call
            self.uses_autocast = False

    @contextmanager
    def use_evaluation_mode(self) -> Iterator[None]:
        """In the block, the trunk has no dropout, and BatchNorm uses its running statistics."""
        was_training = self.trunk.training
        self.trunk.eval()
        try:
            yield
        finally:
            self.trunk.train(was_training)

    @contextmanager
    def use_float32(self) -> Iterator[None]:
        uses_autocast, self.uses_autocast = self.uses_autocast, False
        try:
            yield
        finally:
            self.uses_autocast = uses_autocast

    def calibrate(self, task: str, frames: Tensor) -> None:
        """Fit the normalizer of `task` to a sample of its frames [M, ...]."""
        self._get_normalizer(spec := self.specs[task]).calibrate(self.get_heads(task), frames)
        if spec.has_grey_view:
            images = convert_to_grey(frames[:, None], spec)[:, -1]
            self._image_normalizer.calibrate(self.get_heads(task), images)

    def forward(self, observations: Observations, tasks: Sequence[str]) -> AgentOutputs:
        """Evaluate `observations` [K, N, ...], where K indexes `tasks`."""
        policy, values = self.evaluate(observations, self.stack_heads(tasks))
        return AgentOutputs(policy.logits, values, policy.preferences)

    def stack_heads(self, tasks: Sequence[str]) -> StackedHeads:
        """Return a differentiable copy of the heads of `tasks`, valid until the weights change."""
        group, normalizer = [self.get_heads(task) for task in tasks], self._stacked_normalizer
        return stack_heads(group, normalizer.stack_state(group) if normalizer else ())

    def evaluate(
        self, observations: Observations, heads: StackedHeads, shape: Sequence[int] = (-1,)
    ) -> tuple[Distribution, Tensor]:
        """Map observations [K, N, ...] to the policy and the values over [K, *shape]."""
        features = self._compute_features(observations, heads)
        return self.apply_heads(features, heads, observations, shape)

    def run_step(
        self, observations: Tensor, states: Tensor, heads: StackedHeads
    ) -> tuple[Distribution, Tensor]:
        """Return the policy and the next recurrent states [K, N, state_size], for acting."""
        if not self.state_size:
            return self.evaluate(observations, heads)[0], states
        is_first = torch.zeros_like(states[..., :1], dtype=torch.bool)
        sequences = Sequences(observations[:, :, None], is_first, states)
        features = self._compute_features(sequences, heads)
        next_states = features[:, self.trunk.width :].reshape(states.shape)
        return self.apply_heads(features, heads, sequences)[0], next_states

    def normalize(self, observations: Observations, heads: StackedHeads) -> TrunkInputs:
        """Map observations [K, N, ...] to the argument of `encode`."""
        if isinstance(observations, Sequences):
            inputs = self.normalize(observations.observations.flatten(1, 2), heads)
            return replace(observations, observations=inputs)
        if self._stacked_normalizer:
            return self._stacked_normalizer.normalize(observations, *heads.normalizer_state)
        return [
            (self._normalize_task(block, module, heads.padded_spec), module.spec)
            for block, module in zip(observations, heads.modules, strict=True)
        ]

    def encode(self, inputs: TrunkInputs) -> Tensor:
        """Map what `normalize` returned to float32 features [K·N, width + state_size].

        N sequences give `output_count` rows each.
        """
        if isinstance(inputs, Sequences):
            is_first, states = inputs.is_first.flatten(0, 1), inputs.states.flatten(0, 1)
            features = self.encode(inputs.observations).unflatten(0, is_first.shape)
            memories = self.trunk.core.unroll(features, is_first, states)
            return torch.cat([features, memories], -1)[:, -inputs.output_count :].flatten(0, 1)
        if not isinstance(inputs, Tensor):
            return torch.cat([self.trunk.encode_parts(parts, spec) for parts, spec in inputs])
        device_type = inputs.device.type
        with torch.autocast(device_type, torch.bfloat16, self.uses_autocast, cache_enabled=False):
            return self.trunk(inputs).float()

    def apply_heads(
        self,
        features: Tensor,
        heads: StackedHeads,
        observations: Observations | None = None,
        shape: Sequence[int] = (-1,),
    ) -> tuple[Distribution, Tensor]:
        """Map features [K·N, ...] to the policy and the values over [K, *shape].

        The policy obeys any action masks in `observations`.
        """
        # One batched product for all heads keeps the kernel count independent of K.
        blocks = features.reshape(len(heads.weights), -1, features.shape[-1])
        outputs = torch.baddbmm(heads.biases, blocks, heads.weights)
        preferences = self._policy_head.to_preferences(outputs[..., 1:], heads)
        mask = heads.action_mask
        if observations is not None and any(module.spec.has_mask for module in heads.modules):
            mask = mask & _read_masks(observations, heads)
        values = outputs[..., 0]
        if len(shape) > 1:
            preferences, mask, values = (
                part.unflatten(1, shape)
                for part in (preferences, mask.expand_as(preferences), values)
            )
        return self.build_distribution(preferences, mask, heads), values

    def build_distribution(
        self, preferences: Tensor, mask: Tensor, heads: StackedHeads
    ) -> Distribution:
        return self._policy_head.build_distribution(preferences, mask, heads)

    def _compute_features(self, observations: Observations, heads: StackedHeads) -> Tensor:
        if not any(module.trunk_mask for module in heads.modules):
            return self.encode(self.normalize(observations, heads))
        weights, features = dict(self.trunk.named_parameters()), []
        for k, module in enumerate(heads.modules):
            state = tuple(part[k : k + 1] for part in heads.normalizer_state)
            own_heads = heads._replace(normalizer_state=state, modules=[module])
            inputs = self.normalize(observations[k : k + 1], own_heads)
            masked = {
                f"agent.trunk.{name}": weights[name] * mask
                for name, mask in module.trunk_mask.items()
            }
            features.append(torch.func.functional_call(_Encoder(self), masked, (inputs,)))
        return torch.cat(features)

    def _get_normalizer(self, spec: TaskSpec) -> ImageNormalizer | VectorNormalizer:
        return self._vector_normalizer if spec.vector_size else self._image_normalizer

    def _normalize_task(self, padded: Tensor, module: TaskHeads, layout: TaskSpec) -> TaskInputs:
        spec, parts = module.spec, TaskInputs()
        observations = spec.unpad_observations(padded, layout)
        if spec.vector_size:
            parts = self._vector_normalizer.normalize_task(observations, module, spec)
            if not spec.has_grey_view:
                return parts
            observations = convert_to_grey(observations, spec)
        state = self._image_normalizer.stack_state([module])
        pixels = observations.to(state[0].dtype).contiguous()
        return parts._replace(images=self._image_normalizer.normalize(pixels[None], *state))

    def get_arrays(self) -> Arrays:
        masks = {
            _get_mask_key(task, name): mask
            for task in self.specs
            for name, mask in self.get_heads(task).trunk_mask.items()
        }
        return to_arrays(self.state_dict() | masks)

    def load_arrays(self, arrays: Arrays, *, strict: bool = True) -> None:
        load_arrays(self.state_dict(), arrays, strict=strict)
        names = [name for name, _ in self.trunk.named_parameters()]
        for task in self.specs:
            keys = {name: key for name in names if (key := _get_mask_key(task, name)) in arrays}
            self.set_trunk_mask(task, {name: torch.tensor(arrays[keys[name]]) for name in keys})


class _Encoder(nn.Module):
    """`Agent.encode` as a module, for `functional_call`."""

    def __init__(self, agent: Agent) -> None:
        super().__init__()
        self.agent = agent

    def forward(self, inputs: TrunkInputs) -> Tensor:
        return self.agent.encode(inputs)


def _get_mask_key(task: str, parameter_name: str) -> str:
    return f"heads.{to_module_key(task)}.trunk_mask.{parameter_name}"


def _read_masks(observations: Observations, heads: StackedHeads) -> Tensor:
    """Return [K, N, A], which is all true for a task without masks."""
    if isinstance(observations, Sequences):
        observations = observations.observations[:, :, -observations.output_count :].flatten(1, 2)
    masks, width = [], heads.action_mask.shape[-1]
    for block, module in zip(observations, heads.modules, strict=True):
        if module.spec.has_mask:
            mask = module.spec.get_masks(block)
            masks.append(functional.pad(mask, (0, width - mask.shape[-1])))
        else:
            masks.append(block.new_ones(block.shape[0], width, dtype=torch.bool))
    return torch.stack(masks)


def has_fast_bfloat16(device: str) -> bool:
    if device == "cpu":
        return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return torch.cuda.is_bf16_supported(including_emulation=False)


def to_arrays(tensors: Mapping[str, Tensor]) -> Arrays:
    """Copy `tensors` to C-contiguous NumPy arrays."""
    return {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format).numpy()
        for name, tensor in tensors.items()
    }


@torch.no_grad()
def load_arrays(tensors: Mapping[str, Tensor], arrays: Arrays, *, strict: bool = True) -> None:
    """Copy `arrays` into `tensors` in place, so that a captured CUDA graph reads the new values.

    Unless `strict`, a tensor that `arrays` lacks keeps its values.
    """
    for name, tensor in tensors.items():
        if strict or name in arrays:
            tensor.copy_(torch.tensor(arrays[name]))  # `from_numpy` rejects Ray's read-only arrays
