"""Seeds for envs, and the process-global generators that some envs draw from."""

import pickle
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np


def derive_seeds(entropy: Sequence[int], task: str, count: int) -> list[int]:
    """Return `count` 31-bit seeds that depend only on `entropy` and `task`."""
    return np.random.default_rng([*entropy, *task.encode()]).integers(2**31, size=count).tolist()


def seed_global_generators(seed: int) -> None:
    """Seed `random` and `numpy.random`."""
    random.seed(seed)
    np.random.seed(seed)


def snapshot_global_generators() -> bytes:
    """Return a value that changes whenever `random` or `numpy.random` is drawn from."""
    return pickle.dumps((random.getstate(), np.random.get_state()))


@contextmanager
def preserve_global_generators() -> Iterator[None]:
    """Restore `random` and `numpy.random` after a block that runs envs in the user's process."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
