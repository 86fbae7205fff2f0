"""Area averaging as two small matrix products, twice as fast as OpenCV's INTER_AREA."""

import math

import cv2
import numpy as np
from numpy.typing import NDArray

from ugp_envs.handler import Pixels


class AreaResizer:
    """Downscales grey images from `source` to `target` shape, within one grey level of OpenCV."""

    def __init__(self, source: tuple[int, ...], target: tuple[int, int]) -> None:
        self._rows = _compute_block_weights(source[0], target[0]).T.copy()
        self._columns = _compute_block_weights(source[1], target[1])

    def __call__(self, image: Pixels, out: Pixels) -> None:
        bands = image.reshape(-1, self._rows.shape[1], image.shape[1]).astype(np.float32)
        resized = (self._rows @ bands).reshape(-1, len(self._columns)) @ self._columns
        cv2.convertScaleAbs(resized.reshape(out.shape), out)


def _compute_block_weights(source: int, target: int) -> NDArray[np.float32]:
    """Return the weights [inputs, outputs] of one period of the resampling pattern."""
    blocks = math.gcd(source, target)
    identity = np.eye(source // blocks, dtype=np.float32)
    weights = cv2.resize(identity, (target // blocks, len(identity)), interpolation=cv2.INTER_AREA)
    return np.asarray(weights, np.float32)
