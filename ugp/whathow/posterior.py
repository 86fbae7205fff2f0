"""Online variational Bayes with a factorised Gaussian: equations 6 and 7 of He et al. (2020)."""

from functools import lru_cache

import torch
from torch import Tensor, nn

from ugp.errors import DivergedError

_NOISE_OFFSET_COUNT = 2**20


def compute_next_mean(mean: Tensor, sigma: Tensor, delta_mean: Tensor) -> Tensor:
    """Return μ − σ²·Δμ (equation 6), elementwise."""
    return torch.addcmul(mean, sigma * sigma, delta_mean, value=-1)


def compute_next_sigma(sigma: Tensor, delta: Tensor, max_sigma: float | None = None) -> Tensor:
    """Return σ·√(1 + x²) − σ·x with x = ½·σ·Δσ (equation 7), where Δσ is `delta`.

    The result is clamped to at most `max_sigma`.

    For a large x, √(1 + x²) − x cancels to zero in floating point, so it is computed as the equal
    expression 1 / (√(1 + x²) + |x|) + (|x| − x).
    """
    limits = torch.finfo(sigma.dtype)
    x = (sigma * delta).mul_(0.5).clamp_(-(limits.max**0.25), limits.max**0.25)
    abs_x = x.abs()
    factor = (x * x).add_(1).sqrt_().add_(abs_x).reciprocal_().add_(abs_x.sub_(x))
    return factor.mul_(sigma).clamp_(limits.tiny**0.5, max_sigma or limits.max**0.25)


class Posterior(nn.Module):
    """The distribution N(μ, σ²) over the P trainable weights of `model`.

    μ is the model's own parameters. The buffer `sigma` has shape [P], in the order of
    `named_parameters`. The attribute names `model` and `sigma` are `state_dict` keys.
    """

    sigma: Tensor

    def __init__(self, model: nn.Module, sigma: float, *, capped: bool) -> None:
        super().__init__()
        trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
        if len({parameter.dtype for parameter in trainable.values()}) != 1:
            raise ValueError("model must have trainable parameters, all of one dtype")
        self.model, self._max_sigma = model, sigma if capped else None
        self._shapes = {name: parameter.shape for name, parameter in trainable.items()}
        self._sizes = [shape.numel() for shape in self._shapes.values()]
        self.register_buffer("sigma", torch.full_like(self._flatten_mean(), sigma))

    def _apply_update(self, mean: Tensor, delta_mean: Tensor, delta_sigma: Tensor) -> None:
        """Apply equations 6 and 7, or raise `DivergedError` and modify nothing. Shapes are [P]."""
        new_mean = compute_next_mean(mean, self.sigma, delta_mean)
        # A sum is finite only if its terms are, and is far cheaper to test.
        if not (new_mean.sum() + delta_sigma.sum()).isfinite():
            raise DivergedError("the update of μ or σ was not finite, and was not applied")
        self.sigma.copy_(compute_next_sigma(self.sigma, delta_sigma, self._max_sigma))
        torch._foreach_copy_(self._get_parameters(), self._split_weights(new_mean))

    def _sample_noise(self, count: int) -> list[Tensor]:
        """Return `count` read-only vectors ε ~ N(0, I) of shape [P].

        Each is a slice of one shared table at a random offset (Salimans et al., 2017), because
        sampling P normal variates would cost more than a step of SGD.
        """
        size = len(self.sigma)
        table = _get_noise_table(size + _NOISE_OFFSET_COUNT, self.sigma.dtype, self.sigma.device)
        offsets = torch.randint(_NOISE_OFFSET_COUNT, (count,)).tolist()
        return [table[offset : offset + size] for offset in offsets]

    def _get_parameters(self) -> list[Tensor]:
        return [self.model.get_parameter(name) for name in self._shapes]

    def _flatten_mean(self) -> Tensor:
        """Return a copy of μ with shape [P]."""
        return torch.cat([weight.detach().flatten() for weight in self._get_parameters()])

    def _unflatten_weights(self, weights: Tensor) -> dict[str, Tensor]:
        """Split `weights` of shape [..., P] into views with the parameters' names and shapes."""
        parts = zip(self._shapes.items(), weights.split(self._sizes, -1), strict=True)
        return {name: part.view(weights.shape[:-1] + shape) for (name, shape), part in parts}

    def _split_weights(self, weights: Tensor) -> list[Tensor]:
        return list(self._unflatten_weights(weights).values())


@lru_cache(maxsize=4)
def _get_noise_table(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    # With a common seed such as 0, the user's random data could equal these values.
    generator = torch.Generator().manual_seed(0x9E3779B9)
    return torch.randn(size, generator=generator).to(device, dtype)
