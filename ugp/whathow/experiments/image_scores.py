"""Scores of generated images: NDB and JSD (Richardson and Weiss, 2018), FID and IS."""

import torch
from torch import Tensor

_Z_AT_5_PERCENT = 1.959964
_LLOYD_ITERATIONS = 100
_IS_SPLIT_COUNT = 10


class KMeansBins:
    """K-means clusters of the `real` images, on a random sixth of the pixel dimensions."""

    def __init__(self, real: Tensor, bin_count: int) -> None:
        self._dimensions = torch.randperm(real[0].numel())[: real[0].numel() // 6]
        points = self._project_images(real)
        self._centres = points[torch.randperm(len(points))[:bin_count]]
        assignments = self._assign_bins(points)
        for _ in range(_LLOYD_ITERATIONS):
            sums = torch.zeros_like(self._centres).index_add_(0, assignments, points)
            sizes = assignments.bincount(minlength=len(sums))[:, None]
            self._centres = torch.where(sizes > 0, sums / sizes, self._centres)
            previous, assignments = assignments, self._assign_bins(points)
            if assignments.equal(previous):
                break

    def count_images(self, images: Tensor) -> Tensor:
        """Return the number of `images` in each bin, with shape [bin_count]."""
        assignments = self._assign_bins(self._project_images(images))
        return assignments.bincount(minlength=len(self._centres))

    def _project_images(self, images: Tensor) -> Tensor:
        return images.flatten(1)[:, self._dimensions].float()

    def _assign_bins(self, points: Tensor) -> Tensor:
        return torch.cdist(points, self._centres).argmin(1)


def count_different_bins(counts: Tensor, reference: Tensor) -> int:
    """Return NDB: the number of bins that differ by a pooled, two-tailed z-test at α = 0.05."""
    m, n = counts.sum().double(), reference.sum().double()
    pooled = (counts + reference) / (m + n)
    standard_error = (pooled * (1 - pooled) * (1 / m + 1 / n)).sqrt()
    return int(((counts / m - reference / n).abs() > _Z_AT_5_PERCENT * standard_error).sum())


def compute_jsd(counts: Tensor, reference: Tensor) -> float:
    """Return the Jensen-Shannon divergence between two histograms, in nats."""
    histograms = torch.stack([counts, reference]).double()
    return _compute_mean_kl(histograms / histograms.sum(1, keepdim=True)).item()


def compute_inception_score(logits: Tensor) -> float:
    """Return IS (Salimans et al., 2016): the mean over ten splits of exp E KL(p(y|x) ‖ p(y))."""
    splits = logits.double().softmax(1).chunk(_IS_SPLIT_COUNT)
    return torch.stack([_compute_mean_kl(split).exp() for split in splits]).mean().item()


def compute_fid(features: Tensor, reference: Tensor) -> float:
    """Return FID (Heusel et al., 2017), ‖μ₁ − μ₂‖² + tr(Σ₁ + Σ₂ − 2·√(Σ₁Σ₂)), of two [N, D] sets.

    With each covariance as RᵀR, tr √(Σ₁Σ₂) is the sum of the singular values of R₁R₂ᵀ. That needs
    no matrix square root, and also holds for N < D.
    """
    x1, x2 = features.double(), reference.double()
    r1, r2 = (torch.linalg.qr(x - x.mean(0), "r").R / (len(x) - 1) ** 0.5 for x in (x1, x2))
    trace = r1.square().sum() + r2.square().sum() - 2 * torch.linalg.svdvals(r1 @ r2.T).sum()
    return ((x1.mean(0) - x2.mean(0)).square().sum() + trace).item()


def _compute_mean_kl(distributions: Tensor) -> Tensor:
    """Return the mean KL divergence of the rows of `distributions` from their mean."""
    entropy = torch.special.entr
    return entropy(distributions.mean(0)).sum() - entropy(distributions).sum(1).mean()
