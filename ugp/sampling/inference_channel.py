"""How a collector requests actions. This module does not import torch.

A shared channel is a Unix socket and an unlinked file in /dev/shm, so a killed process leaves
nothing behind. Both need Linux. A message is one byte: the index of the group that is ready.
"""

import math
import mmap
import os
import secrets
import socket
from typing import NamedTuple, Protocol

import numpy as np

from ugp.data.messages import Prediction, Weights
from ugp_envs.spec import TaskSpec

MAX_GROUP_COUNT = 2


class InferenceClient(Protocol):
    """With two groups of envs, one steps while the other awaits its actions."""

    def submit(self, group: int, observations: np.ndarray, states: np.ndarray) -> None:
        """Request actions. The arrays must not change until `result` has returned."""

    def result(self, group: int) -> Prediction: ...

    def load(self, weights: Weights) -> None: ...


class BlockingPredictor(Protocol):
    def predict(self, observations: np.ndarray, states: np.ndarray) -> Prediction: ...

    def load(self, weights: Weights) -> None: ...


class BlockingClient:
    """Calls a local or a central predictor, for all envs at once."""

    def __init__(self, predictor: BlockingPredictor) -> None:
        self._predictor = predictor

    def submit(self, group: int, observations: np.ndarray, states: np.ndarray) -> None:
        self._prediction = self._predictor.predict(observations, states)

    def result(self, group: int) -> Prediction:
        return self._prediction

    def load(self, weights: Weights) -> None:
        self._predictor.load(weights)


class GroupBuffers(NamedTuple):
    """One group's part of the shared memory. The last env of a smaller group is padding."""

    observations: np.ndarray  # [K, N, ...]
    states: np.ndarray  # [K, N, state size]
    table: np.ndarray  # [K, N, columns], as in `Prediction`
    version: np.ndarray  # a scalar


class ChannelLayout:
    """The shared memory of one actor, with `envs_per_task` envs of each of `task_count` tasks."""

    def __init__(
        self, spec: TaskSpec, task_count: int, envs_per_task: int, state_size: int
    ) -> None:
        shape = task_count, math.ceil(envs_per_task / MAX_GROUP_COUNT)
        column_count = 1 + math.prod(spec.action_shape) + state_size
        observation = spec.allocate_observations()
        fields = [
            ("observations", observation.dtype, (*shape, *observation.shape)),
            ("states", np.float32, (*shape, state_size)),
            ("table", np.float32, (*shape, column_count)),
            ("version", np.int64, ()),
        ]
        self._dtype = np.dtype(fields, align=True)
        self.byte_count = MAX_GROUP_COUNT * self._dtype.itemsize

    def map_buffers(self, descriptor: int) -> list[GroupBuffers]:
        """Return each group's views of the file `descriptor`, or of private memory for -1."""
        records = np.frombuffer(mmap.mmap(descriptor, self.byte_count), self._dtype)
        return [
            GroupBuffers(*(records[name][group, ...] for name in GroupBuffers._fields))
            for group in range(MAX_GROUP_COUNT)
        ]


def create_address() -> str:
    """Return an unused socket address in Linux's abstract namespace."""
    return f"\0ugp-{secrets.token_hex(16)}"


class SharedMemoryClient:
    """Calls the `InferenceServer` at `address`, which must be listening by the first `submit`."""

    def __init__(self, address: str, layout: ChannelLayout) -> None:
        self._address, self._layout = address, layout
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._buffers: list[GroupBuffers] = []
        self._env_counts = [0] * MAX_GROUP_COUNT

    def submit(self, group: int, observations: np.ndarray, states: np.ndarray) -> None:
        if not self._buffers:
            self._connect()
        buffers = self._buffers[group]
        self._env_counts[group] = count = states.shape[1]
        buffers.observations[:, :count], buffers.states[:, :count] = observations, states
        self._socket.send(bytes([group]))

    def result(self, group: int) -> Prediction:
        """Groups are served in the order of their submission."""
        if self._socket.recv(1) != bytes([group]):
            raise ConnectionError("the learner's inference server closed the connection")
        buffers = self._buffers[group]
        return Prediction(buffers.table[:, : self._env_counts[group]].copy(), int(buffers.version))

    def load(self, weights: Weights) -> None:
        raise AssertionError("a shared predictor reads the learner's weights directly")

    def _connect(self) -> None:
        self._socket.connect(self._address)
        _, descriptors, _, _ = socket.recv_fds(self._socket, 1, 1)
        if not descriptors:
            raise ConnectionError("the learner's inference server refused the connection")
        self._buffers = self._layout.map_buffers(descriptors[0])
        os.close(descriptors[0])
