"""The trunks: encoders from normalized observations to the features that all heads share.

Most begin with an 8×8 convolution of stride 4. It is computed as a 2×2 convolution over blocks
of 4×4 pixels, which is the same function in a layout that is faster on CPUs and GPUs.

Layer indices and the attribute names of submodules are checkpoint keys.
"""

import math
from collections.abc import Callable, Collection
from itertools import islice

import torch
from torch import Tensor, nn
from torch.nn import functional

from ugp.errors import convert_value_errors
from ugp.models.cores import GruCore
from ugp.models.normalizers import VECTOR_FEATURES, TaskInputs
from ugp.models.planes import FlattenChannelsLast, build_planes_encoder, list_encoder_keys
from ugp.models.sparse_stem import BLOCK_SIZE, convolve_patches, extract_patches
from ugp_envs import user_code
from ugp_envs.errors import wrap_user_errors
from ugp_envs.spec import FRAME_SHAPE, FRAME_STACK, IMAGE_OBSERVATION_SHAPE, TaskSpec


def _space_to_depth(images: Tensor) -> Tensor:
    """Map [N, 4, H, W] to [N, 64, H/4, W/4], channels last and ordered by frame, row, column."""
    if images.element_size() > 1:
        return functional.pixel_unshuffle(images.float(), BLOCK_SIZE)
    count, frames, height, width = images.shape
    # A row of a block moves as one 32-bit word, and two permutations of long runs are
    # faster than one of short runs.
    bands = (
        images.view(torch.int32).view(count, frames, height // BLOCK_SIZE, width).transpose(1, 2)
    )
    words = bands.reshape(-1, frames * BLOCK_SIZE, width // BLOCK_SIZE, 1)
    blocks = words.contiguous(memory_format=torch.channels_last).movedim(1, -1).view(images.dtype)
    return blocks.view(count, height // BLOCK_SIZE, width // BLOCK_SIZE, -1).movedim(-1, 1)


class Trunk(nn.Sequential):
    """Maps normalized observations to `width` features, and holds all other shared weights.

    Its own layers read either images or vectors. `side` reads the other kind, `encoders` turn
    planes into vectors, and `core` is the memory. Each exists only in an agent that needs it.
    """

    is_custom = False
    core: GruCore

    def __init__(self, layers: list[nn.Module], width: int, *, ga3c: bool) -> None:
        output_layers = [nn.ReLU()] if ga3c else [nn.LayerNorm(width), nn.ReLU()]
        super().__init__(*layers, *output_layers)
        self.width, self._layer_count = width, len(self)

    def forward(self, inputs: Tensor) -> Tensor:
        for layer in islice(self, self._layer_count):
            inputs = layer(inputs)
        return inputs

    def add_encoders(self, specs: Collection[TaskSpec], *, vectors: bool, ga3c: bool) -> None:
        """Add what `specs` need beside this trunk's own layers, which read `vectors` or images."""
        self._reads_vectors = vectors
        if any(spec.has_grey_view or bool(spec.vector_size) != vectors for spec in specs):
            other = (_build_columns if vectors else _build_mlp)(ga3c)
            self.side = Trunk([other, nn.Linear(other.width, self.width)], self.width, ga3c=ga3c)
        encoders = {
            key: (planes, spec.history)
            for spec in specs
            for key, planes in zip(list_encoder_keys(spec), spec.planes, strict=True)
        }
        if encoders:
            built = {key: build_planes_encoder(*arguments) for key, arguments in encoders.items()}
            self.encoders = nn.ModuleDict(built)

    def encode_parts(self, parts: TaskInputs, spec: TaskSpec) -> Tensor:
        """Map the parts of N observations laid out as `spec` to features [N, width].

        A picture with a grey view has the mean of both paths' features.
        """
        image_path, vector_path = self, getattr(self, "side", self)
        if self._reads_vectors:
            image_path, vector_path = vector_path, image_path
        if not spec.vector_size:
            return image_path(parts.images)
        pairs = zip(list_encoder_keys(spec), parts.planes, strict=True)
        terms = [self.encoders[key](planes) for key, planes in pairs]
        terms += [] if parts.projected is None else [parts.projected]
        features = vector_path(sum(terms[1:], terms[0]).relu())
        return features if parts.images is None else (features + image_path(parts.images)) / 2


class _CustomTrunk(Trunk):
    """Wraps a user's module, whose inputs are float32 of magnitude about 1."""

    is_custom = True

    def __init__(self, name: str, *, ga3c: bool, vectors: bool) -> None:
        shape = (VECTOR_FEATURES,) if vectors else IMAGE_OBSERVATION_SHAPE
        module_class = user_code.find(name)
        if not (isinstance(module_class, type) and issubclass(module_class, nn.Module)):
            raise ValueError("a trunk must be a subclass of torch.nn.Module")
        module = module_class(shape)
        with torch.no_grad():
            features = module.eval()(torch.zeros(2, *shape))
        if features.ndim != 2 or len(features) != 2:
            raise ValueError(f"a trunk must return [batch, features], got {list(features.shape)}")
        super().__init__([module.train()], features.shape[1], ga3c=ga3c)
        self._scale = 1 if vectors else _get_pixel_scale(ga3c)

    def forward(self, inputs: Tensor) -> Tensor:
        return super().forward(inputs.float() * self._scale)


def _get_pixel_scale(ga3c: bool) -> float:
    return 1 / (128 if ga3c else 96)


class _FirstConvolution(nn.Conv2d):
    """Reads int8 pixels. Scaling the weights rather than the pixels saves a pass over the batch."""

    def __init__(self, inputs: int, channels: int, kernel: int, padding: int, ga3c: bool) -> None:
        super().__init__(inputs, channels, kernel, padding=padding)
        self._scale = _get_pixel_scale(ga3c)

    def forward(self, pixels: Tensor) -> Tensor:
        is_autocast = torch.is_autocast_enabled(pixels.device.type)
        dtype = torch.bfloat16 if is_autocast else self.weight.dtype
        inputs = pixels.to(dtype, memory_format=torch.channels_last)
        return functional.conv2d(inputs, self.weight * self._scale, self.bias, padding=self.padding)


class _Stem(_FirstConvolution):
    def __init__(self, channels: int, *, ga3c: bool) -> None:
        super().__init__(FRAME_STACK * BLOCK_SIZE * BLOCK_SIZE, channels, 2, 0, ga3c)
        self._same_padding = ga3c

    def forward(self, images: Tensor) -> Tensor:
        if self._same_padding:
            images = functional.pad(images, [BLOCK_SIZE // 2] * 4)
        is_cpu_update = images.is_cpu and torch.is_grad_enabled() and self.weight.requires_grad
        has_sparse_dtypes = images.dtype == torch.int8 and not torch.is_autocast_enabled("cpu")
        if is_cpu_update and has_sparse_dtypes and (patches := extract_patches(images.numpy())):
            assert self.bias is not None
            return convolve_patches(patches, self.weight * self._scale, self.bias)
        return super().forward(_space_to_depth(images))


class _ConvStack:
    """Builds a stack of convolutions and ReLUs, and tracks the size of its feature map."""

    def __init__(self, channels: int, *, ga3c: bool) -> None:
        self.layers: list[nn.Module] = [_Stem(channels, ga3c=ga3c), nn.ReLU(inplace=True)]
        self.size = FRAME_SHAPE[0] // BLOCK_SIZE - (0 if ga3c else 1)
        self.channels, self._same_padding = channels, ga3c

    def add(self, channels: int, kernel: int, stride: int, padding: int = 0) -> "_ConvStack":
        if self._same_padding and not padding:  # TensorFlow's SAME, which puts an odd pixel last
            total = (math.ceil(self.size / stride) - 1) * stride + kernel - self.size
            before, after = total // 2, total - total // 2
            self.layers.append(nn.ZeroPad2d((before, after, before, after)))
            self.size += total
        convolution = nn.Conv2d(self.channels, channels, kernel, stride, padding)
        self.layers += [convolution, nn.ReLU(inplace=True)]
        self.size, self.channels = (self.size + 2 * padding - kernel) // stride + 1, channels
        return self

    def add_dense(self, width: int) -> list[nn.Module]:
        inputs = self.channels * self.size**2
        return [*self.layers, FlattenChannelsLast(), nn.Linear(inputs, width)]


class _Columns(nn.Module):
    """Encodes each full column of a feature map, then concatenates two branches.

    `anywhere` is max-pooled across the columns, so it learns a relation between objects once for
    all horizontal positions. `where` keeps the position.
    """

    def __init__(self, channels: int, size: int) -> None:
        super().__init__()
        self.column = nn.Conv2d(channels, 64, (size, 1))
        self.anywhere = nn.Conv2d(64, 128, (1, 5), padding=(0, 2))
        self.where = nn.Conv2d(64, 16, 1)
        self.width = self.anywhere.out_channels + self.where.out_channels * size

    def forward(self, maps: Tensor) -> Tensor:
        columns = self.column(maps).relu_()
        pooled = functional.max_pool2d(self.anywhere(columns), columns.shape[2:])
        positional = self.where(columns).movedim(1, -1)
        return torch.cat([pooled.flatten(1), positional.flatten(1)], 1).relu_()


class _Residual(nn.Sequential):
    def __init__(self, channels: int) -> None:
        first, second = (nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2))
        super().__init__(nn.ReLU(), first, nn.ReLU(inplace=True), second)

    def forward(self, maps: Tensor) -> Tensor:
        return maps + super().forward(maps)


def _build_columns(ga3c: bool) -> Trunk:
    """16 filters of 8×8 and 32 of 3×3, then full-height filters, then 256 units."""
    convolutions = _ConvStack(16, ga3c=ga3c).add(32, 3, 2, padding=1)
    columns = _Columns(convolutions.channels, convolutions.size)
    return Trunk([*convolutions.layers, columns, nn.Linear(columns.width, 256)], 256, ga3c=ga3c)


def _build_paper(ga3c: bool) -> Trunk:
    """Ribeiro et al.'s, from A3C: 16 filters of 8×8, 32 of 4×4, then 256 units."""
    return Trunk(_ConvStack(16, ga3c=ga3c).add(32, 4, 2).add_dense(256), 256, ga3c=ga3c)


def _build_nature(ga3c: bool) -> Trunk:
    """DQN's (Mnih et al., 2015): 32 filters of 8×8, 64 of 4×4, 64 of 3×3, then 512 units."""
    convolutions = _ConvStack(32, ga3c=ga3c).add(64, 4, 2).add(64, 3, 1)
    return Trunk(convolutions.add_dense(512), 512, ga3c=ga3c)


def _build_impala(ga3c: bool) -> Trunk:
    """IMPALA's (Espeholt et al., 2018): three residual stages, then 256 units."""
    convolutions = [
        _FirstConvolution(FRAME_STACK, 16, 3, 1, ga3c),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.Conv2d(32, 32, 3, padding=1),
    ]
    layers: list[nn.Module] = []
    for convolution in convolutions:
        residuals = (_Residual(convolution.out_channels) for _ in range(2))
        layers += [convolution, nn.MaxPool2d(3, 2, padding=1), *residuals]
    size = math.ceil(FRAME_SHAPE[0] / 2 ** len(convolutions))
    layers += [nn.ReLU(), FlattenChannelsLast(), nn.Linear(32 * size**2, 256)]
    return Trunk(layers, 256, ga3c=ga3c)


def _build_mlp(ga3c: bool) -> Trunk:
    """For vectors: two layers, after each task's own projection."""
    width = VECTOR_FEATURES
    layers = [nn.Linear(width, width), nn.ReLU(inplace=True), nn.Linear(width, width)]
    return Trunk(layers, width, ga3c=ga3c)


TRUNKS: dict[str, Callable[[bool], Trunk]] = {
    "columns": _build_columns,
    "paper": _build_paper,
    "nature": _build_nature,
    "impala": _build_impala,
    "mlp": _build_mlp,
}


def build_trunk(name: str, *, ga3c: bool, vectors: bool) -> Trunk:
    if name in TRUNKS:
        return TRUNKS[name](ga3c)
    with convert_value_errors(), wrap_user_errors(name):
        return _CustomTrunk(name, ga3c=ga3c, vectors=vectors)
