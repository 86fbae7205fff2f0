"""A bounded sample of observations, each compressed separately. This does not import torch."""

import heapq
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import lz4.block
import numpy as np
from numpy.typing import NDArray

from ugp.data.sequences import InputFormat, Sequences

# The minimum reserved for each observation's offset, and for the targets stored with it.
OVERHEAD_BYTES = 128


class Quota(NamedTuple):
    """The maximum observation count and byte size of a reservoir."""

    states: int
    bytes: int


class StreamingReservoir:
    """Keeps the items of highest priority that fit, at least one, each compressed separately."""

    KEYS = ("data", "offsets", "priorities", "threshold")

    def __init__(self, max_bytes: int, max_count: int = sys.maxsize) -> None:
        self._max_bytes, self._max_count = max_bytes, max_count
        self._heap: list[tuple[float, bytes]] = []
        self._byte_count = 0
        self.threshold = 0.0  # an item of lower priority must be skipped

    def add(self, priority: float, item: bytes) -> None:
        self._add_compressed(priority, lz4.block.compress(item))

    def draw(self, rng: np.random.Generator) -> bytes:
        return lz4.block.decompress(self._heap[rng.integers(len(self._heap))][1])

    def get_arrays(self) -> dict[str, np.ndarray]:
        """Return an array for each of `KEYS`. The items are in order of priority."""
        self._heap.sort()
        parts = [compressed for _, compressed in self._heap]
        return {
            "data": np.frombuffer(b"".join(parts), np.uint8),
            "offsets": np.cumsum([0, *map(len, parts)]),
            "priorities": np.array([priority for priority, _ in self._heap]),
            "threshold": np.array([self.threshold]),
        }

    def load_arrays(self, arrays: Mapping[str, np.ndarray]) -> None:
        self.threshold = float(arrays["threshold"][0])
        bounds = pairwise(arrays["offsets"].tolist())
        for priority, (start, stop) in zip(arrays["priorities"].tolist(), bounds, strict=True):
            self._add_compressed(priority, arrays["data"][start:stop].tobytes())

    def _add_compressed(self, priority: float, compressed: bytes) -> None:
        heapq.heappush(heap := self._heap, (priority, compressed))
        self._byte_count += len(compressed) + OVERHEAD_BYTES
        while len(heap) > 1 and (len(heap) > self._max_count or self._byte_count > self._max_bytes):
            self.threshold, evicted = heapq.heappop(heap)
            self._byte_count -= len(evicted) + OVERHEAD_BYTES


@dataclass(frozen=True)
class CompressedReservoir:
    """Observations in random order, so that any prefix is a uniform sample too."""

    data: NDArray[np.uint8]
    offsets: NDArray[np.int64]  # observation i is data[offsets[i] : offsets[i + 1]]

    @classmethod
    def sample(
        cls, observations: Iterable[np.ndarray | Sequences], quota: Quota, rng: np.random.Generator
    ) -> "CompressedReservoir":
        """Give each observation a random priority, and keep the highest that fit, at least one."""
        reservoir = StreamingReservoir(quota.bytes, quota.states)
        for observation in observations:
            if (priority := rng.random()) >= reservoir.threshold:
                reservoir.add(priority, observation.tobytes())
        arrays = reservoir.get_arrays()
        return cls(arrays["data"], arrays["offsets"])

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def take_prefix(self, max_bytes: int, overhead_bytes: int) -> "CompressedReservoir":
        """Return a copy of the longest prefix that fits `max_bytes`, at least one observation.

        Each observation counts as its compressed size plus `overhead_bytes`.
        """
        sizes = self.offsets + overhead_bytes * np.arange(len(self.offsets))
        count = max(1, int(np.searchsorted(sizes, max_bytes, side="right")) - 1)
        offsets = self.offsets[: count + 1].copy()
        return CompressedReservoir(self.data[: offsets[-1]].copy(), offsets)

    def decompress(self, indices: np.ndarray, input_format: InputFormat, out: Any) -> Any:
        """Write the observations at `indices` into the rows of `out`, and return it."""
        for row, index in enumerate(indices.tolist()):
            compressed = self.data[self.offsets[index] : self.offsets[index + 1]]
            out[row] = input_format.parse(lz4.block.decompress(compressed))
        return out
