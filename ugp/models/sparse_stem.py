"""The 8×8 convolution of stride 4 as a sparse product, for float32 updates on a CPU.

Consecutive Atari observations differ in about 2% of their pixels, and a convolution is linear:
conv(x[n]) = conv(x[n − 1]) + conv(x[n] − x[n − 1]). Only the changed pixels are multiplied.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

BLOCK_SIZE = 4
_TAP_COUNT = 4  # a pixel is in the receptive field of 2×2 outputs
_MAX_DENSITY = 0.07  # above this, the dense convolution is faster


class SparsePatches(NamedTuple):
    """The im2col matrix of N images, of which `delta_indices` are relative to their predecessor."""

    matrix: Any  # scipy.sparse.coo_array [N · outputs, kernel size + 1]; the last column is padding
    delta_indices: list[int]
    output_shape: tuple[int, int, int]  # N, height, width


def extract_patches(images: NDArray[np.int8]) -> SparsePatches | None:
    """Return the patches of `images` [N, frames, H, W], or None if they are too dense."""
    pixels = images.reshape(len(images), -1)
    is_entry, is_delta = np.empty(pixels.shape, np.bool_), np.zeros(len(pixels), np.bool_)
    remaining_entries = _MAX_DENSITY * pixels.size
    for index, row in enumerate(pixels):
        nonzero_count = np.count_nonzero(row)
        change_count = np.count_nonzero(np.not_equal(row, pixels[index - 1], out=is_entry[index]))
        if index and change_count < nonzero_count:
            is_delta[index] = True
        else:
            np.not_equal(row, 0, out=is_entry[index])
        remaining_entries -= change_count if is_delta[index] else nonzero_count
        if remaining_entries < 0:
            return None
    from scipy.sparse import coo_array  # takes 0.2 s, and only a learner needs it

    entries = np.flatnonzero(is_entry)
    image_indices = entries // pixels.shape[1]
    offsets = entries - image_indices * pixels.shape[1]
    values = pixels.take(entries).astype(np.float32)
    values -= pixels.take(entries - pixels.shape[1]) * is_delta.take(image_indices)
    count, frames, height, width = images.shape
    output_shape = count, height // BLOCK_SIZE - 1, width // BLOCK_SIZE - 1
    output_count = output_shape[1] * output_shape[2]
    rows, columns = (table.take(offsets, 0) for table in _compute_taps(frames, height, width))
    rows = rows.ravel() + (image_indices * output_count).astype(np.int32).repeat(_TAP_COUNT)
    shape = count * output_count, _TAP_COUNT * frames * BLOCK_SIZE**2 + 1
    matrix = coo_array((values.repeat(_TAP_COUNT), (rows, columns.ravel())), shape=shape)
    return SparsePatches(matrix, np.flatnonzero(is_delta).tolist(), output_shape)


def convolve_patches(patches: SparsePatches, weight: Tensor, bias: Tensor) -> Tensor:
    """Return [N, C, height, width], channels last, for `weight` [C, frames · 16, 2, 2]."""
    return _SparseConvolution.apply(weight.permute(2, 3, 1, 0).flatten(0, 2), bias, patches)


class _SparseConvolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: Tensor, bias: Tensor, patches: SparsePatches) -> Tensor:
        ctx.patches = patches
        padded_kernel = torch.nn.functional.pad(kernel.detach(), (0, 0, 0, 1)).numpy()
        outputs = (patches.matrix @ padded_kernel).reshape(patches.output_shape[0], -1)
        biases = np.tile(bias.detach().numpy(), outputs.shape[1] // len(bias))
        delta_indices = set(patches.delta_indices)
        for index, row in enumerate(outputs):
            row += outputs[index - 1] if index in delta_indices else biases
        return torch.from_numpy(np.moveaxis(outputs.reshape(*patches.output_shape, -1), -1, 1))

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor) -> tuple[Tensor, Tensor, None]:
        patches, gradients = ctx.patches, output_gradients[0].movedim(1, -1)
        sums = gradients.clone(memory_format=torch.contiguous_format).numpy()
        for index in reversed(patches.delta_indices):
            sums[index - 1] += sums[index]
        kernel_gradient = torch.from_numpy(patches.matrix.T @ sums.reshape(-1, sums.shape[-1]))
        bias_gradient = torch.from_numpy(np.delete(sums, patches.delta_indices, 0).sum(0))
        return kernel_gradient[:-1], bias_gradient.sum((0, 1)), None


@functools.cache
def _compute_taps(frames: int, height: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the output position and the kernel row of each pixel's taps, as [pixels, 4]."""
    frame, y, x, tap_y, tap_x = np.indices((frames, height, width, 2, 2), np.int32)
    output_y, output_x = y // BLOCK_SIZE - tap_y, x // BLOCK_SIZE - tap_x
    output_height, output_width = height // BLOCK_SIZE - 1, width // BLOCK_SIZE - 1
    is_inside = (output_y >= 0) & (output_y < output_height)
    is_inside &= (output_x >= 0) & (output_x < output_width)
    block = (tap_y * 2 + tap_x) * frames + frame
    rows = (block * BLOCK_SIZE + y % BLOCK_SIZE) * BLOCK_SIZE + x % BLOCK_SIZE
    rows = np.where(is_inside, rows, _TAP_COUNT * frames * BLOCK_SIZE**2)
    positions = (output_y * output_width + output_x) * is_inside
    return positions.reshape(-1, _TAP_COUNT), rows.reshape(-1, _TAP_COUNT)
