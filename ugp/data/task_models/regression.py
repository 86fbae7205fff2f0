"""Least-squares models of a vector's next value and of the reward."""

from typing import NamedTuple

import numpy as np

from ugp.data.messages import Arrays
from ugp.data.transitions import Transitions
from ugp_envs.spec import TaskSpec

_MAX_COLUMNS, _MAX_CONTROLS, _MAX_FEATURES = 48, 32, 128
_RIDGE = 1e-7  # relative to each feature's sum of squares
_RELATIVE_RESOLUTION, _RESOLUTION = 1e-4, 1e-9  # smaller errors are rounding
_MIN_SAMPLES_PER_FEATURE = 4
_MAX_TOLERANCE = 100


class Samples(NamedTuple):
    features: np.ndarray  # [M, features]
    targets: np.ndarray  # [M, targets], NaN where a row has none


def extract_samples(transitions: Transitions, spec: TaskSpec) -> tuple[Samples, Samples]:
    """Return the samples for the change of the vector x, and those for the reward.

    The features are the action, x and x², then as many of their products as fit.
    """
    count, actions = len(transitions.ended), transitions.actions
    columns = np.s_[:, :: -(-spec.vector_size // _MAX_COLUMNS)]
    x, after = (one[columns].astype(np.float64) for one in (transitions.before, transitions.after))
    if spec.action_shape:
        controls = actions.clip(-1, 1) if spec.action_kind == "Box" else actions
        controls = controls[:, : _MAX_CONTROLS - 1]
    else:
        size = min(spec.action_count, _MAX_CONTROLS)
        controls = np.eye(size)[actions % size, 1:]
    features = np.c_[np.ones(count), controls, x, x**2]
    pairs = np.indices((controls.shape[1], x.shape[1])).reshape(2, -1)
    own_pairs = np.array(np.triu_indices(x.shape[1], 1))
    for left, right, (i, j) in ((controls, x, pairs), (x, x, own_pairs), (controls, x**2, pairs)):
        if features.shape[1] + len(i) <= _MAX_FEATURES:
            features = np.c_[features, left[:, i] * right[:, j]]
    changes = np.where(transitions.ended[:, None], np.nan, after - x)
    return Samples(features, changes), Samples(features, transitions.rewards[:, None].astype(float))


def measure_local_errors(samples: Samples) -> np.ndarray:
    """Return each target's mean absolute error under a fit to `samples` alone."""
    features, targets = (one[~np.isnan(samples.targets[:, 0])] for one in samples)
    features = features / (np.linalg.norm(features, axis=0) + _RESOLUTION)
    gram = features.T @ features + _RIDGE * np.eye(features.shape[1])
    errors = targets - features @ np.linalg.solve(gram, features.T @ targets)
    return abs(errors).sum(0) / max(1, len(errors))


class Regression:
    """Ridge regression from running sums. The keys of `state` are checkpoint keys."""

    def __init__(self, example: Samples) -> None:
        size, self.target_count = example.features.shape[1], example.targets.shape[1]
        self.state: Arrays = {
            "gram": np.zeros((size, size)),
            "products": np.zeros((size, self.target_count)),
            "sums": np.zeros((3, self.target_count)),  # of the errors, targets and squared targets
            "counts": np.zeros(2, np.int64),  # of the samples in the fit, and in `sums`
        }
        self._inverse: np.ndarray | None = None  # of the regularised Gram matrix

    @property
    def is_ready(self) -> bool:
        return bool(self.state["counts"][1])

    def add_samples(self, samples: Samples) -> None:
        gram, products, sums, counts = self.state.values()
        features, targets = (one[~np.isnan(samples.targets[:, 0])] for one in samples)
        is_determined = counts[0] >= _MIN_SAMPLES_PER_FEATURE * len(gram)
        gram += features.T @ features
        products += features.T @ targets
        counts[0] += len(features)
        self._inverse = None
        if is_determined:
            errors, _ = self.compute_errors(Samples(features, targets))
            sums += errors.sum(0), targets.sum(0), (targets**2).sum(0)
            counts[1] += len(features)

    def compute_errors(self, samples: Samples) -> tuple[np.ndarray, np.ndarray]:
        """Return the absolute errors [M, targets], and each sample's distance [M] from the data.

        The distance is the leverage over the mean leverage. Errors are divided by it, within a
        limit, because an approximate model extrapolates poorly to another policy's samples.
        """
        gram, products, _, counts = self.state.values()
        if self._inverse is None:
            norms = np.sqrt(gram.diagonal()) + _RESOLUTION
            scales = np.outer(norms, norms)
            self._inverse = np.linalg.inv(gram / scales + _RIDGE * np.eye(len(gram))) / scales
        projected = samples.features @ self._inverse
        distances = (projected * samples.features).sum(1) * counts[0] / len(gram)
        errors = abs(samples.targets - projected @ products)
        return errors / distances.clip(1, _MAX_TOLERANCE)[:, None], distances

    def get_typical_errors(self) -> np.ndarray:
        """Return each target's mean error so far, or its resolution if that is more."""
        errors, _, squares = self.state["sums"] / max(1, self.state["counts"][1])
        return np.maximum(errors, _RELATIVE_RESOLUTION * np.sqrt(squares) + _RESOLUTION)

    def get_target_stds(self) -> np.ndarray:
        _, means, squares = self.state["sums"] / max(1, self.state["counts"][1])
        return np.sqrt((squares - means**2).clip(min=0))
