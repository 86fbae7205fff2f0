"""The neural networks of the experiments. Attribute names and layer order are stored keys."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

LATENT_SIZE = 100


class AutocastSequential(nn.Sequential):
    """Computes in bfloat16 if `use_bfloat16` is set. Weights and outputs remain float32."""

    def __init__(self, *layers: nn.Module, use_bfloat16: bool) -> None:
        super().__init__(*layers)
        self.use_bfloat16 = use_bfloat16

    def forward(self, inputs: Tensor) -> Tensor:
        if not self.use_bfloat16:
            return super().forward(inputs)
        with torch.autocast(inputs.device.type, torch.bfloat16, cache_enabled=False):
            return super().forward(inputs).float()


def build_mlp(widths: Sequence[int], *, use_bfloat16: bool = False) -> AutocastSequential:
    """Return linear layers of the given `widths`, with a ReLU between each pair."""
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return AutocastSequential(*layers[:-1], use_bfloat16=use_bfloat16)


class Vae(nn.Module):
    """The variational autoencoder of deep generative replay."""

    def __init__(self, pixel_count: int, width: int, *, use_bfloat16: bool) -> None:
        super().__init__()
        hidden = width, width
        self.encoder = build_mlp([pixel_count, *hidden, 2 * LATENT_SIZE], use_bfloat16=use_bfloat16)
        self.decoder = build_mlp([LATENT_SIZE, *hidden, pixel_count], use_bfloat16=use_bfloat16)

    def forward(self, images: Tensor) -> Tensor:
        """Return the negative ELBO per pixel of `images` [N, pixel_count], with shape [N]."""
        mean, log_variance = self.encoder(images).chunk(2, 1)
        logits = self.decoder(mean + (log_variance / 2).exp() * torch.randn_like(mean))
        reconstruction = binary_cross_entropy_with_logits(logits, images, reduction="none")
        kl = (mean.square() + log_variance.exp() - 1 - log_variance).sum(1) / 2
        return (reconstruction.sum(1) + kl) / images.shape[1]


def build_dcgan(width: int, *, use_bfloat16: bool) -> tuple[AutocastSequential, AutocastSequential]:
    """Return the generator and discriminator of Radford et al. (2015), for 32×32 images."""

    def upsample(inputs: int, outputs: int, stride: int = 2) -> list[nn.Module]:
        convolution = nn.ConvTranspose2d(inputs, outputs, 4, stride, stride - 1, bias=False)
        return [convolution, nn.BatchNorm2d(outputs), nn.ReLU()]

    def downsample(inputs: int, outputs: int) -> list[nn.Module]:
        convolution = nn.Conv2d(inputs, outputs, 4, 2, 1, bias=False)
        return [convolution, nn.BatchNorm2d(outputs), nn.LeakyReLU(0.2)]

    generator = AutocastSequential(
        nn.Unflatten(1, (LATENT_SIZE, 1, 1)),
        *upsample(LATENT_SIZE, 4 * width, stride=1),
        *upsample(4 * width, 2 * width),
        *upsample(2 * width, width),
        upsample(width, 3)[0],
        nn.Tanh(),
        use_bfloat16=use_bfloat16,
    )
    discriminator = AutocastSequential(
        *downsample(3, width)[::2],
        *downsample(width, 2 * width),
        *downsample(2 * width, 4 * width),
        nn.Flatten(),
        nn.Linear(16 * 4 * width, 1, bias=False),
        use_bfloat16=use_bfloat16,
    )
    for layer in (*generator, *discriminator):
        if hasattr(layer, "weight"):
            nn.init.normal_(layer.get_parameter("weight"), isinstance(layer, nn.BatchNorm2d), 0.02)
    for network in (generator, discriminator):
        network.to(memory_format=torch.channels_last)
    return generator, discriminator
