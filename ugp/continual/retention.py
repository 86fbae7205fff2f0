"""The interface of a plug-in: a retention or a plasticity method."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from ugp.config.schema import Settings
from ugp.continual.context import TrainingContext
from ugp.data.messages import Arrays
from ugp.data.reservoir import CompressedReservoir, Quota
from ugp.data.sequences import map_inputs
from ugp.models.agent import Agent, AgentOutputs, TrunkInputs
from ugp.models.distributions import Distribution
from ugp.models.heads import StackedHeads

_INFERENCE_BATCH_SIZE = 256


class Retention:
    """The base class, and the method `none`.

    At the start of a phase the learner calls `load`, if the previous phase used the same method,
    then `wanted` and `consolidate`. A resumed run calls only `load`. Each update calls `draw`,
    `loss`, `adjust` and `after_update`. On a GPU, `loss` and `adjust` are captured in a CUDA graph,
    so they must not synchronise with the host, and may read only tensors modified in place.
    """

    context: TrainingContext

    def __init__(self, agent: Agent, settings: Settings, old_tasks: Sequence[str]) -> None:
        self.agent, self.settings, self.old_tasks = agent, settings, tuple(old_tasks)
        self.unconsolidated_tasks = self.old_tasks  # those that the loaded state does not cover
        self.device = next(agent.parameters()).device

    def wanted(self) -> dict[str, Quota]:
        """Return how many observations of which old tasks `consolidate` needs."""
        return {}

    def consolidate(
        self, recalled: Mapping[str, CompressedReservoir], rng: np.random.Generator
    ) -> None:
        """Record what is to be retained, before the first update. The trunk is in eval mode."""

    def state(self) -> Arrays:
        """Return the arrays to store in a checkpoint."""
        return {}

    def load(self, state: Arrays) -> None:
        """Restore what `state` returned, in this phase or the previous one."""

    def draw(self, rng: np.random.Generator) -> None:
        """Do the host-side work of the next update, such as sampling."""

    def loss(self, inputs: TrunkInputs, features: Tensor) -> Tensor | None:
        """Return a mean loss to add, given the trunk's `inputs` and `features` for the batch."""
        return None

    def adjust(self, gradients: Mapping[str, Tensor]) -> None:
        """Modify `gradients`, keyed by parameter name, in place."""

    def after_update(self) -> None:
        """Modify weights or state in place after the optimizer's step. Gradients are disabled."""

    def on_phase_end(self) -> None:
        """Finish the agent, after the last update and before the final checkpoint."""

    def scalars(self) -> dict[str, float]:
        """Return values for TensorBoard, keyed by tag."""
        return {}

    def get_old_heads(self) -> StackedHeads:
        """Return the old tasks' heads, stacked for `agent.evaluate`."""
        if self.agent.has_shared_head:
            return self.agent.stack_heads(self.old_tasks)
        return self._frozen_heads

    @cached_property
    @torch.no_grad()
    def _frozen_heads(self) -> StackedHeads:
        return self.agent.stack_heads(self.old_tasks)

    def unpacked(self, task: str, store: CompressedReservoir) -> Iterator[Any]:
        """Yield all observations of `store` in order, in batches on the agent's device.

        For an agent with a core, each is the `Sequences` that ends in that observation.
        """
        layout = self.agent.get_recall_format([task])
        batch_size = _INFERENCE_BATCH_SIZE // (layout.length if layout.state_size else 1)
        for indices in torch.arange(len(store)).split(batch_size):
            inputs = store.decompress(indices.numpy(), layout, layout.allocate(len(indices)))
            yield map_inputs(lambda array: torch.from_numpy(array).to(self.device), inputs)

    def answers(self, task: str, store: CompressedReservoir) -> AgentOutputs:
        """Return the agent's current outputs [1, N, ...] for the N observations of `store`."""
        policy, values = self.evaluate_store(task, store)
        return AgentOutputs(policy.logits, values, policy.preferences)

    @torch.no_grad()
    def evaluate_store(self, task: str, store: CompressedReservoir) -> tuple[Distribution, Tensor]:
        """Return the agent's current policy and values [1, N] for the observations of `store`."""
        agent, heads, batches = self.agent, self.agent.stack_heads([task]), []
        with agent.use_evaluation_mode():
            for batch in self.unpacked(task, store):
                policy, values = agent.evaluate(batch[None], heads)
                mask = cast(Tensor, policy.mask).expand_as(policy.preferences)
                batches.append((policy.preferences, mask, values))
        preferences, mask, values = (torch.cat(parts, 1) for parts in zip(*batches, strict=True))
        return agent.build_distribution(preferences, mask, heads), values
