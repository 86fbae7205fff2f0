"""Table 5: DCGAN on CIFAR-10."""

import torch
from torch import Tensor

from ugp.data.messages import Arrays
from ugp.errors import DivergedError
from ugp.whathow.experiments import image_scores
from ugp.whathow.experiments.gan import GanTrial
from ugp.whathow.experiments.inception import Inception
from ugp.whathow.experiments.networks import LATENT_SIZE, build_dcgan
from ugp.whathow.experiments.settings import TrialSpec
from ugp.whathow.experiments.trial import Scores

_GRID_IMAGES = 64
_INCEPTION_BATCH_SIZE = 8


def _normalize_images(images: Tensor) -> Tensor:
    """Map uint8 `images` to float32 in [−1, 1]."""
    return images.to(torch.float32, memory_format=torch.channels_last).div_(127.5).sub_(1)


class CifarTrial(GanTrial):
    latent_size = LATENT_SIZE

    def __init__(self, spec: TrialSpec, data: Arrays, device: str) -> None:
        super().__init__(spec, data, device)
        self._data, self._images = data, torch.tensor(data["train-images"], device=device)
        self.build_learners(*build_dcgan(self.settings.width, use_bfloat16=self.use_bfloat16))

    def sample_real(self, count: int) -> Tensor:
        return _normalize_images(self._images[torch.randint(len(self._images), (count,))])

    @torch.no_grad()
    def compute_scores(self) -> Scores:
        settings, fid_count = self.settings, self.settings.inception_images
        bins = image_scores.KMeansBins(self._images, settings.bins)
        real = self._images[torch.randperm(len(self._images))[: fid_count + _GRID_IMAGES]]
        fake = self._generate_images(max(settings.binned_images, fid_count, _GRID_IMAGES))
        self.figure_data |= {"real": real[:_GRID_IMAGES], "fake": fake[:_GRID_IMAGES]}
        held_out = torch.tensor(self._data["held-out-images"], device=self.device)
        expected, scores = bins.count_images(self._images), Scores()
        for prefix, images in {"": fake[: settings.binned_images], "real_": held_out}.items():
            counts = bins.count_images(images)
            scores[f"{prefix}ndb"] = image_scores.count_different_bins(counts, expected)
            scores[f"{prefix}jsd"] = image_scores.compute_jsd(counts, expected)
        if fid_count:
            scores |= self._compute_fid_and_is(fake[:fid_count], real[:fid_count])
        return scores

    def _generate_images(self, count: int) -> Tensor:
        """Return at least `count` uint8 images, with shape [N, 3, 32, 32].

        They are generated at the training batch size, on which batch normalisation depends.
        """
        batches = []
        for _ in range(0, count, self.settings.batch):
            if not (fake := self.sample_fake(self.settings.batch)).sum().isfinite():
                raise DivergedError("the generated images were not finite")
            batches.append(fake.add_(1).mul_(127.5).round_().byte())
        return torch.cat(batches)

    def _compute_fid_and_is(self, fake: Tensor, real: Tensor) -> Scores:
        weights = {
            name.removeprefix("inception/"): torch.tensor(array, device=self.device)
            for name, array in self._data.items()
            if name.startswith("inception/")
        }
        network = Inception(weights, torch.bfloat16 if self.use_bfloat16 else torch.float32)

        def run_inception(images: Tensor) -> list[Tensor]:
            outputs = map(network, map(_normalize_images, images.split(_INCEPTION_BATCH_SIZE)))
            return [torch.cat(parts) for parts in zip(*outputs, strict=True)]

        (features, logits), (real_features, real_logits) = map(run_inception, (fake, real))
        return {
            "fid": image_scores.compute_fid(features, real_features),
            "is": image_scores.compute_inception_score(logits),
            "real_is": image_scores.compute_inception_score(real_logits),
        }
