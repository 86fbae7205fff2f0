"""Synthetic data in the layouts of MNIST and CIFAR-10, and minimal trials that use it."""

import gzip
import hashlib
import struct

import numpy as np

from ugp.whathow.experiments.planning import get_experiment_config, get_preset_settings
from ugp.whathow.experiments.settings import EXPERIMENTS, TrialSettings, TrialSpec

ALL_TRIALS = [
    (name, method) for name in EXPERIMENTS for method in get_experiment_config(name)["methods"]
]
_TINY_SETTINGS = {"tasks": 3, "iterations": 6, "batch": 8, "width": 8, "fisher_samples": 5}
_TINY_SETTINGS |= {"bins": 3, "binned_images": 10}


def make_tiny_spec(experiment, method, seed=1, **overrides):
    settings = TrialSettings(
        **get_preset_settings(experiment, "smoke", method, _TINY_SETTINGS | overrides)
    )
    return TrialSpec(experiment=experiment, method=method, seed=seed, settings=settings)


def make_digits(train_count=3000):
    """Return MNIST-like arrays: ten block patterns, with half of each image's pixels zeroed."""
    rng, arrays = np.random.default_rng(0), {}
    patterns = np.kron(rng.random((10, 7, 7)) < 0.3, np.ones((4, 4), bool))
    for split, count in {"train": train_count, "t10k": train_count // 6}.items():
        labels = arrays[f"{split}-labels"] = rng.integers(10, size=count, dtype=np.uint8)
        arrays[f"{split}-images"] = np.uint8(255) * (
            patterns[labels] & (rng.random((count, 28, 28)) < 0.5)
        )
    return arrays


def write_mnist(directory, arrays):
    """Write `arrays` as gzipped IDX files, and return the SHA-256 of each one's content."""
    checksums = {}
    for name, array in arrays.items():
        content = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape)
        content += array.tobytes()
        (directory / f"{name}-idx{array.ndim}-ubyte.gz").write_bytes(gzip.compress(content, 1))
        checksums[f"{name}-idx{array.ndim}-ubyte"] = hashlib.sha256(content).hexdigest()
    return checksums


def make_cifar_batch(seed=0):
    """Return a CIFAR-10 batch file of 10,000 single-colour images."""
    rng = np.random.default_rng(seed)
    colours = rng.integers(1, 256, (10_000, 3), np.uint8).repeat(1024, 1)
    return np.column_stack([rng.integers(10, size=10_000, dtype=np.uint8), colours]).tobytes()


def make_tiny_data(experiment):
    if experiment != "cifar10":
        return make_digits(240)
    images = np.random.default_rng(0).integers(256, size=(90, 3, 32, 32), dtype=np.uint8)
    return {"train-images": images[:70], "held-out-images": images[70:]}
