"""Figure 3: a GAN on a ring of eight Gaussians, as in Metz et al. (2016)."""

import math

import torch
from torch import Tensor, nn

from ugp.data.messages import Arrays
from ugp.whathow.experiments.gan import GanTrial
from ugp.whathow.experiments.networks import build_mlp
from ugp.whathow.experiments.settings import TrialSpec
from ugp.whathow.experiments.trial import Scores

_MODE_COUNT, _RADIUS, _MODE_STD = 8, 2, 0.02
_SNAPSHOT_COUNT, _SNAPSHOT_POINTS = 6, 512
_SCORED_POINTS = 10_000


def get_mode_centres() -> Tensor:
    """Return the means of the Gaussians, with shape [8, 2]."""
    angles = torch.arange(_MODE_COUNT) * 2 * math.pi / _MODE_COUNT
    return _RADIUS * torch.stack([angles.cos(), angles.sin()], 1)


def compute_mode_coverage(points: Tensor) -> Scores:
    """Return the number of covered modes, and the percentage of good `points` [N, 2].

    A point is good if it is within 3 standard deviations of a mode. A mode is covered if its good
    points are at least 1% of all points.
    """
    distances, nearest = (points.cpu()[:, None] - get_mode_centres()).norm(dim=2).min(1)
    fractions = nearest[distances <= 3 * _MODE_STD].bincount(minlength=_MODE_COUNT) / len(points)
    if not distances.isfinite().all():
        return {"modes": math.nan}
    return {"modes": (fractions >= 0.01).sum().item(), "good_share": 100 * fractions.sum().item()}


class _DivideByFour(nn.Module):
    def forward(self, points: Tensor) -> Tensor:
        return points / 4


class GaussiansTrial(GanTrial):
    latent_size = 256

    def __init__(self, spec: TrialSpec, data: Arrays, device: str) -> None:
        super().__init__(spec, data, device)
        width = self.settings.width
        generator = build_mlp([self.latent_size, width, width, 2])
        discriminator = build_mlp([2, width, 1])
        for layer in (*generator, *discriminator):
            if isinstance(layer, nn.Linear):
                nn.init.orthogonal_(layer.weight, 0.8)
                nn.init.zeros_(layer.bias)
        self.build_learners(generator, nn.Sequential(_DivideByFour(), *discriminator))
        self.period_steps = math.ceil(self.total_steps / (_SNAPSHOT_COUNT - 1))
        self._centres = get_mode_centres().to(device)
        self.figure_data["real"] = self.sample_real(_SNAPSHOT_POINTS)
        initial_points = self.sample_fake(_SNAPSHOT_POINTS).detach()
        snapshot_steps = [*range(0, self.total_steps, self.period_steps), self.total_steps]
        self.figure_data["steps"] = torch.tensor(snapshot_steps)
        self.figure_data["fake"] = initial_points.repeat(len(snapshot_steps), 1, 1)

    def sample_real(self, count: int) -> Tensor:
        means = self._centres[torch.randint(_MODE_COUNT, (count,))]
        return means + _MODE_STD * torch.randn_like(means)

    @torch.no_grad()
    def compute_metrics(self, step: int) -> Scores:
        points = self.sample_fake(_SNAPSHOT_POINTS)
        self.figure_data["fake"][self.figure_data["steps"] == step] = points
        return super().compute_metrics(step) | compute_mode_coverage(points)

    @torch.no_grad()
    def compute_scores(self) -> Scores:
        return compute_mode_coverage(self.sample_fake(_SCORED_POINTS))
