"""Sequences of observations with the recurrent state before them. This does not import torch."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ugp_envs.spec import TaskSpec


@dataclass(frozen=True)
class Sequences:
    """The input of a recurrent agent. Fields are arrays or tensors with equal batch axes.

    The agent returns outputs for the last `output_count` of the L steps. The steps before them are
    the burn-in, which brings `states` up to date with the current weights.
    """

    observations: Any  # [..., L, history, ...]
    is_first: Any  # [..., L]: whether an episode starts here, which zeroes the state
    states: Any  # [..., state size], before the first observation
    output_count: int = 1

    def map(self, function: Callable[[Any], Any]) -> "Sequences":
        observations, is_first, states = map(function, self.fields)
        return Sequences(observations, is_first, states, self.output_count)

    @property
    def fields(self) -> tuple[Any, Any, Any]:
        return self.observations, self.is_first, self.states

    def __len__(self) -> int:
        return len(self.states)

    def __getitem__(self, index: Any) -> "Sequences":
        return self.map(lambda field: field[index])

    def __setitem__(self, index: Any, other: "Sequences") -> None:
        for field, value in zip(self.fields, other.fields, strict=True):
            field[index] = value

    def tobytes(self) -> bytes:
        return b"".join(field.tobytes() for field in self.fields)


def map_inputs(function: Callable[[Any], Any], inputs: Any) -> Any:
    """Apply `function` to an array of observations, or to each field of `Sequences`."""
    return inputs.map(function) if isinstance(inputs, Sequences) else function(inputs)


class InputFormat(NamedTuple):
    """One input of an agent: an observation or, with a `state_size`, a sequence of `length`."""

    spec: TaskSpec
    state_size: int = 0
    length: int = 1

    def allocate(self, *batch_shape: int) -> Any:
        if not self.state_size:
            return self.spec.allocate_observations(*batch_shape)
        return Sequences(
            self.spec.allocate_observations(*batch_shape, self.length),
            np.zeros((*batch_shape, self.length), np.bool_),
            np.zeros((*batch_shape, self.state_size), np.float32),
        )

    def unpad(self, inputs: Any, padded: TaskSpec) -> Any:
        """Return a view of this task's part of `inputs`."""
        if not self.state_size:
            return self.spec.unpad_observations(inputs, padded)
        observations = self.spec.unpad_observations(inputs.observations, padded)
        return replace(inputs, observations=observations)

    def parse(self, data: bytes) -> Any:
        """Invert `tobytes` of one input."""
        spec, length = self.spec, self.length
        if not self.state_size:
            return np.frombuffer(data, spec.dtype).reshape(spec.observation_shape)
        shape = length, *spec.observation_shape
        observations = np.frombuffer(data, spec.dtype, math.prod(shape)).reshape(shape)
        is_first = np.frombuffer(data, np.bool_, length, observations.nbytes)
        states = np.frombuffer(data, np.float32, offset=observations.nbytes + length)
        return Sequences(observations, is_first, states)
