"""Hashing rows of arrays to table indices."""

import functools

import numpy as np

_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)


@functools.cache
def _get_multipliers(count: int) -> np.ndarray:
    """Stored tables depend on these, so they come from a formula and not from a generator."""
    return combine_hashes(np.arange(1, count + 1), 0, 0) | np.uint64(1)


def combine_hashes(first: np.ndarray, *others: np.ndarray | int) -> np.ndarray:
    """Return a uint64 hash of the integers at each position of the broadcast arguments."""
    hashes = first.astype(np.uint64)
    for other in (*others, 0):
        hashes = (hashes ^ (hashes >> np.uint64(29))) * _GOLDEN_RATIO
        hashes = hashes + np.asarray(other).astype(np.uint64)
    return hashes


def hash_rows(rows: np.ndarray) -> np.ndarray:
    """Map an array [M, ...] to a uint64 hash [M] of each row's bytes."""
    data = np.ascontiguousarray(rows).reshape(len(rows), -1).view(np.uint8)
    words = data if data.shape[1] % 4 else data.view(np.uint32)
    return np.einsum("ij,j", words, _get_multipliers(words.shape[1]))


def to_indices(hashes: np.ndarray, bit_count: int) -> np.ndarray:
    """Return the top `bit_count` bits of `hashes`."""
    return (hashes >> np.uint64(64 - bit_count)).astype(np.int64)
