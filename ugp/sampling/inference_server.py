"""The shared predictor: a thread of the learner's process that serves the actors of its node.

CUDA's stream priorities apply within one process, which is why this is not a Ray actor.
"""

import os
import selectors
import socket
import struct
import tempfile
import threading
import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ugp.config.schema import Settings
from ugp.learning.cuda_graph import CAPTURE_LOCK, CAPTURED_CALL
from ugp.objectives.registry import build_agent
from ugp.sampling.inference_channel import ChannelLayout, GroupBuffers
from ugp.sampling.predictor import MAX_REQUESTS_PER_BATCH, Predictor
from ugp_envs.spec import TaskSpec

_HIGH_PRIORITY = -1  # updates run at CUDA's default of 0
_POLL_SECONDS = 0.2
_CREDENTIALS = struct.Struct("iII")  # process, user and group ids


class _Request(NamedTuple):
    connection: socket.socket
    group: int
    buffers: GroupBuffers


class _Publication(NamedTuple):
    version: int
    copied: Any  # an event on the learner's stream


class InferenceServer:
    """Acts with a copy of the learner's live `state`. `publish_weights` brings it up to date."""

    def __init__(
        self,
        state: Mapping[str, Tensor],
        settings: Settings,
        specs: Mapping[str, TaskSpec],
        envs_per_task: int,
        address: str,
    ) -> None:
        device = next(iter(state.values())).device
        self._backend = torch.get_device_module(device)
        with torch.random.fork_rng(devices=[]):
            replica = build_agent(settings, specs, device.type)
        replica.freeze()
        self._predictor = Predictor(replica, settings.tasks)
        self._live_state = {name: state[name] for name in replica.state_dict()}
        self._snapshot = {name: tensor.clone() for name, tensor in self._live_state.items()}
        self._publication: _Publication | None = None  # while `_snapshot` is not yet loaded
        spec, task_count = replica.get_batch_spec(settings.tasks), len(settings.tasks)
        self._layout = ChannelLayout(spec, task_count, envs_per_task, settings.state_size)
        self._stream = self._backend.Stream(priority=_HIGH_PRIORITY)
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._listener.bind(address)
        self._listener.listen(socket.SOMAXCONN)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._requests: deque[_Request] = deque()
        self._thread = threading.Thread(target=self._serve_forever, daemon=True)
        self._is_closing = False
        self._error: Exception | None = None

    def start(self, version: int) -> None:
        """Load the present weights as `version`, capture any CUDA graphs, and begin to serve."""
        self.publish_weights(version)
        self._backend.synchronize()
        with self._backend.stream(self._stream):
            self._load_published_weights()
            blank = self._layout.map_buffers(-1)[0]
            for count in (
                range(1, MAX_REQUESTS_PER_BATCH + 1) if self._backend is torch.cuda else ()
            ):
                for _ in range(CAPTURED_CALL):
                    self._predict([blank] * count)
        self._thread.start()

    def publish_weights(self, version: int) -> None:
        """Queue a copy of the weights behind the learner's updates, unless one is outstanding."""
        if self._publication is None:
            for name, tensor in self._snapshot.items():
                tensor.copy_(self._live_state[name])
            copied = self._backend.Event()
            copied.record()
            self._publication = _Publication(version, copied)

    def replace_state(self, state: Mapping[str, Tensor], version: int) -> None:
        """Follow other live tensors from now on, and return once they are loaded."""
        self._wait_until_loaded()
        self._live_state = {name: state[name] for name in self._live_state}
        self.publish_weights(version)
        self._wait_until_loaded()

    def _wait_until_loaded(self) -> None:
        while self._publication and self._thread.is_alive():
            time.sleep(_POLL_SECONDS / 20)

    def raise_if_failed(self) -> None:
        if self._error:
            raise self._error

    def close(self) -> None:
        self._is_closing = True
        self._thread.join()

    def _serve_forever(self) -> None:
        try:
            with self._backend.stream(self._stream):
                while not self._is_closing:
                    self._receive_requests()
                    if self._requests:
                        self._serve_batch()
                    elif self._publication:
                        with CAPTURE_LOCK:
                            self._load_published_weights()
        except Exception as error:
            self._error = error
        finally:
            for key in list(self._selector.get_map().values()):
                key.fileobj.close()  # type: ignore[union-attr]
            self._selector.close()

    def _receive_requests(self) -> None:
        for key, _ in self._selector.select(0 if self._requests else _POLL_SECONDS):
            connection: Any = key.fileobj
            if connection is self._listener:
                self._accept_connection()
                continue
            message = b""
            with suppress(ConnectionError):
                message = connection.recv(1)
            if message:
                self._requests.append(_Request(connection, message[0], key.data[message[0]]))
            else:  # the actor has died, or been removed
                self._selector.unregister(connection)
                connection.close()

    def _accept_connection(self) -> None:
        connection, _ = self._listener.accept()
        credentials = connection.getsockopt(
            socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size
        )
        if _CREDENTIALS.unpack(credentials)[1] != os.getuid():  # the address has no file mode
            connection.close()
            return
        self._selector.register(connection, selectors.EVENT_READ, buffers := list[GroupBuffers]())
        with tempfile.TemporaryFile(dir="/dev/shm") as file, suppress(ConnectionError):
            os.posix_fallocate(file.fileno(), 0, self._layout.byte_count)
            buffers += self._layout.map_buffers(file.fileno())
            socket.send_fds(connection, [b"\0"], [file.fileno()])

    def _serve_batch(self) -> None:
        count = min(len(self._requests), MAX_REQUESTS_PER_BATCH)
        batch = [self._requests.popleft() for _ in range(count)]
        with CAPTURE_LOCK:
            self._load_published_weights()
            self._predict([request.buffers for request in batch])
        for request in batch:
            with suppress(OSError):  # the actor has died since it sent the request
                request.connection.send(bytes([request.group]))

    def _predict(self, groups: list[GroupBuffers]) -> None:
        states = np.concatenate([buffers.states for buffers in groups], 1)
        prediction = self._predictor.predict_batch([one.observations for one in groups], states)
        tables = np.split(prediction.table, len(groups), 1)
        for buffers, table in zip(groups, tables, strict=True):
            buffers.table[:], buffers.version[...] = table, prediction.version

    def _load_published_weights(self) -> None:
        """A snapshot that is still queued behind an update is left for a later batch."""
        if (publication := self._publication) and publication.copied.query():
            self._predictor.load_tensors(self._snapshot, publication.version)
            self._predictor.synchronize()
            self._publication = None
