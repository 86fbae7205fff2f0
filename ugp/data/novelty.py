"""A count-based exploration bonus, over hashed frames (Tang et al., 2017)."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_BUCKET_COUNT = 2**14


class VisitCounts:
    """Each task's visits to each bucket of frames. The bonus is 1 / √count, less its batch mean.

    Where frames seldom repeat, the buckets fill evenly and the bonus vanishes.
    """

    def __init__(self, tasks: Sequence[str], frame_size: int, device: str) -> None:
        self._counts = torch.zeros(len(tasks), _BUCKET_COUNT, device=device)
        self.state = dict(
            zip((f"{task}/visit_counts" for task in tasks), self._counts, strict=True)
        )
        self._multipliers = np.random.default_rng(0).integers(
            2**64, size=frame_size, dtype=np.uint64
        )

    def add_frames(self, frames: np.ndarray) -> np.ndarray:
        """Count `frames` [K, N, T, ...], and return their buckets [K, N, T]."""
        words = frames.view(f"u{frames.itemsize}").reshape(*frames.shape[:3], -1)
        hashes = np.einsum("...i,i", words, self._multipliers)  # modulo 2⁶⁴
        buckets = (hashes // (2**64 // _BUCKET_COUNT)).astype(np.int64)
        indices = torch.from_numpy(buckets).to(self._counts.device).flatten(1)
        self._counts.scatter_add_(1, indices, torch.ones_like(indices, dtype=torch.float32))
        return buckets

    def compute_bonuses(self, buckets: Tensor) -> Tensor:
        """Map buckets [K, S, T] to bonuses, with no host synchronisation."""
        bonuses = self._counts.gather(1, buckets.flatten(1).long()).rsqrt()
        return (bonuses - bonuses.mean(1, keepdim=True)).view(buckets.shape)
