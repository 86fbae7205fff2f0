"""LZ4 compression of arrays. This module does not import torch."""

from dataclasses import dataclass

import lz4.block
import numpy as np


@dataclass(frozen=True)
class CompressedArray:
    """A C-contiguous array under LZ4, which shrinks consecutive Atari frames about thirtyfold."""

    shape: tuple[int, ...]
    dtype: str
    data: bytes

    @classmethod
    def compress(cls, array: np.ndarray) -> "CompressedArray":
        return cls(array.shape, array.dtype.str, lz4.block.compress(array))

    def decompress(self) -> np.ndarray:
        raw = lz4.block.decompress(self.data, return_bytearray=True)
        return np.frombuffer(raw, self.dtype).reshape(self.shape)
