"""Per-task transformations from observations to the trunk's inputs.

A normalizer is stateless. It registers each task's state on that task's module, under the
checkpoint keys below, so that the state is saved and frozen with the task's heads.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional

from ugp_envs.observations import LUMINANCE
from ugp_envs.spec import FRAME_SHAPE, FRAME_STACK, TaskSpec

VECTOR_FEATURES = 128
_BACKGROUND_KEY, _MEAN_KEY, _STD_KEY, _PROJECTION_KEY = "background", "mean", "spread", "entry"
_MID_GREY, _FULL_CONTRAST_RANGE = 128, 64  # grey levels


class StackedNormalizer(Protocol):
    """Normalizes K tasks of one kind at once."""

    def stack_state(self, modules: Sequence[nn.Module]) -> tuple[Tensor, ...]:
        """Return the `state` argument of `normalize` for K tasks."""

    def normalize(self, observations: Tensor, *state: Tensor) -> Tensor:
        """Map observations [K, N, history, ...] to the trunk's inputs [K·N, ...]."""


class TaskInputs(NamedTuple):
    """The normalized parts of N observations of one task."""

    images: Tensor | None = None  # [N, 4, 84, 84]
    projected: Tensor | None = None  # [N, VECTOR_FEATURES]: from the values outside the planes
    planes: Sequence[Tensor] = ()  # each [N, C, H, W]


class ImageNormalizer:
    """Subtracts the task's background, or mid-grey with `ga3c`, and returns int8."""

    def __init__(self, *, ga3c: bool) -> None:
        self._ga3c = ga3c

    def register_state(self, module: nn.Module, spec: TaskSpec) -> None:
        background = torch.full(FRAME_SHAPE, _MID_GREY if self._ga3c else 0, dtype=torch.uint8)
        module.register_buffer(_BACKGROUND_KEY, background)

    def calibrate(self, module: nn.Module, frames: Tensor) -> None:
        module.get_buffer(_BACKGROUND_KEY).copy_(frames.median(0).values)

    def stack_state(self, modules: Sequence[nn.Module]) -> tuple[Tensor, ...]:
        backgrounds = torch.stack(_get_buffers(modules, _BACKGROUND_KEY))[:, None, None]
        return (
            backgrounds.clamp(min=_FULL_CONTRAST_RANGE) - _FULL_CONTRAST_RANGE,
            backgrounds.clamp(max=255 - _FULL_CONTRAST_RANGE) + _FULL_CONTRAST_RANGE,
            backgrounds if self._ga3c else backgrounds + (backgrounds >> 2),
        )

    def normalize(self, observations: Tensor, *state: Tensor) -> Tensor:
        """Return clip(x − b, ±64) + x // 4 − b // 4 for background b, or x − b with `ga3c`.

        Full contrast near the background keeps dim sprites visible. Intermediate uint8 sums may
        wrap around, but the result fits int8. The ONNX export passes int32, which never wraps.
        """
        low, high, offset = state
        if self._ga3c:
            inputs = observations - offset
        else:
            inputs = observations.clamp(low, high).add_(observations >> 2).sub_(offset)
        return (inputs.view(torch.int8) if inputs.dtype == torch.uint8 else inputs).flatten(0, 1)


class VectorNormalizer:
    """Standardises a flat frame of any size, and projects it to `VECTOR_FEATURES` values.

    Planes are left out of the projection, and are normalized for their encoders.
    """

    def register_state(self, module: nn.Module, spec: TaskSpec) -> None:
        if size := sum(run.stop - run.start for run in spec.vector_columns):
            module.add_module(_PROJECTION_KEY, nn.Linear(size, VECTOR_FEATURES))
        module.register_buffer(_MEAN_KEY, torch.zeros(spec.vector_size))
        module.register_buffer(_STD_KEY, torch.ones(spec.vector_size))

    def calibrate(self, module: nn.Module, frames: Tensor) -> None:
        std, mean = torch.std_mean(frames.float(), 0, correction=0)
        module.get_buffer(_MEAN_KEY).copy_(mean)
        module.get_buffer(_STD_KEY).copy_(std.where(std > 1e-6 * mean.abs(), 1))

    def stack_state(self, modules: Sequence[nn.Module]) -> tuple[Tensor, ...]:
        projections = [getattr(module, _PROJECTION_KEY) for module in modules]
        return (
            *stack_moments(modules),
            stack_padded([projection.weight for projection in projections], 0).mT,
            torch.stack([projection.bias for projection in projections])[:, None],
        )

    def normalize(self, observations: Tensor, *state: Tensor) -> Tensor:
        """Return relu(W · asinh((x − mean) / std) + b)."""
        means, stds, weights, biases = state
        standardized = standardize(observations.flatten(2), means, stds)
        return torch.baddbmm(biases, standardized, weights).relu().flatten(0, 1)

    def normalize_task(self, observations: Tensor, module: nn.Module, spec: TaskSpec) -> TaskInputs:
        """Normalize [N, history, size]. Only pictures use the frames before the latest."""
        means, stds = module.get_buffer(_MEAN_KEY), module.get_buffer(_STD_KEY)

        def standardize_columns(run: slice) -> Tensor:
            return standardize(observations[:, -1, run], means[run], stds[run])

        projected, all_planes = None, []
        if runs := spec.vector_columns:
            vector = torch.cat([standardize_columns(run) for run in runs], 1)
            projected = getattr(module, _PROJECTION_KEY)(vector)
        for planes in spec.planes:
            run = planes.columns
            if planes.encoding == "picture":
                values = (observations[:, :, run] - means[run]).mul_(1 / _FULL_CONTRAST_RANGE)
            elif planes.encoding == "ids":
                # Transposing before the split moves a fifth of the values.
                ids = observations[:, -1, run].unflatten(1, planes.shape)
                ids = ids if planes.is_channels_first else ids.movedim(3, 1)
                all_planes.append(_split_bits(ids.contiguous().float()).flatten(1, 2))
                continue
            elif planes.encoding == "real":
                values = standardize_columns(run)[:, None]
            else:
                values = observations[:, -1:, run].float()
            maps = values.unflatten(2, planes.shape)
            maps = maps.movedim(2, -1) if planes.is_channels_first else maps
            all_planes.append(maps.movedim(1, 3).flatten(3).movedim(3, 1))
        all_planes = [maps.contiguous(memory_format=torch.channels_last) for maps in all_planes]
        return TaskInputs(projected=projected, planes=all_planes)


def convert_to_grey(frames: Tensor, spec: TaskSpec) -> Tensor:
    """Map flat frames [N, L, size] of one picture to grey levels [N, L, 84, 84].

    A picture that is itself a stack gives four of its channels, from the first to the last.
    """
    pictures = frames.float().unflatten(2, spec.planes[0].shape)
    if spec.history > 1:
        red, green, blue = (pictures[..., i] * weight for i, weight in enumerate(LUMINANCE))
        grey = red + green + blue
    else:
        last = pictures.shape[-1] - 1
        channels = [last * index // (FRAME_STACK - 1) for index in range(FRAME_STACK)]
        grey = torch.cat([pictures[..., channel] for channel in channels], 1)
    return functional.interpolate(grey, FRAME_SHAPE, mode="bilinear").round()


def stack_moments(modules: Sequence[nn.Module]) -> tuple[Tensor, Tensor]:
    """Return the means and the stds [K, 1, size] of K tasks with flat frames."""
    means, stds = (_get_buffers(modules, key) for key in (_MEAN_KEY, _STD_KEY))
    return stack_padded(means, 0)[:, None], stack_padded(stds, 1)[:, None]


def standardize(values: Tensor, means: Tensor, stds: Tensor) -> Tensor:
    """The asinh compresses values far outside the range of the calibration sample."""
    return ((values - means) / stds).asinh()


def _split_bits(ids: Tensor) -> Tensor:
    """Map [N, ...] to [N, 5, ...]: the four lowest bits, and ids // 16."""
    quotients = [ids, *((ids * 0.5**bit).floor_() for bit in range(1, 5))]
    bits = [torch.sub(low, high, alpha=2) for low, high in pairwise(quotients)]
    return torch.stack([*bits, quotients[-1]], 1)


def _get_buffers(modules: Sequence[nn.Module], key: str) -> list[Tensor]:
    return [module.get_buffer(key) for module in modules]


def stack_padded(tensors: Sequence[Tensor], fill: float) -> Tensor:
    size = max(tensor.shape[-1] for tensor in tensors)
    return torch.stack([functional.pad(t, (0, size - t.shape[-1]), value=fill) for t in tensors])
