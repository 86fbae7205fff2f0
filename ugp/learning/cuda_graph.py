"""CUDA graphs, which launch all the kernels of a prediction or an update with one call."""

import threading
from collections.abc import Callable

import torch

CAPTURED_CALL = 3  # counted from 1
# A capture must not overlap another thread's replay, since both use the device's generator.
CAPTURE_LOCK = threading.RLock()


class CudaGraphRunner:
    """Calls `function`, whose inputs and outputs must be tensors that outlive it.

    On a GPU the first calls run eagerly, the next is captured, and later ones replay the graph.
    """

    def __init__(self, function: Callable[[], None], device: torch.device) -> None:
        self._function = function
        self._stream = None
        if device.type == "cuda":  # captured kernels keep the priority of the creator's stream
            self._stream = torch.cuda.Stream(device, torch.cuda.current_stream().priority)
        self._graph: torch.cuda.CUDAGraph | None = None
        self._call_count = 0

    def __call__(self) -> None:
        self._call_count += 1
        if self._stream is None:
            self._function()
        elif self._call_count < CAPTURED_CALL:
            # cuDNN and autograd initialise their state for the stream that will be captured.
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                self._function()
            torch.cuda.current_stream().wait_stream(self._stream)
        else:
            if self._graph is None:
                self._graph = torch.cuda.CUDAGraph()
                capture = torch.cuda.graph(self._graph, stream=self._stream)
                with CAPTURE_LOCK, capture:
                    self._function()
            self._graph.replay()
