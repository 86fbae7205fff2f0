"""Deciding which parts of a Gymnasium observation are pictures, grids and masks."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from ugp_envs.spec import FRAME_SHAPE, Encoding

MAX_VECTOR_SIZE = 65_536
MASK_KEYS = ("action_mask", "action_masks")
_PIXEL_RANGES = {(0, 255), (0, 1), (-1, 1)}
_MIN_PICTURE_SIDE, _MIN_GRID_SIDE = 32, 5
_MIN_FLOAT_GREY_PICTURE_SIDE = 64  # a smaller float matrix is more often a table of features
_MAX_STACKED_CHANNELS = 32
_MAX_SYMBOL_ID = 31  # a grid whose values stay at or below this holds ids, not intensities
_MAX_IMAGE_RANGE = 2**16

Path = tuple[Any, ...]  # the keys that lead to a part of an observation


def iterate_leaves(space: spaces.Space, path: Path = ()) -> Iterator[tuple[Path, spaces.Space]]:
    """Yield each subspace that is no container with its keys, in `spaces.flatten`'s order."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, subspace in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from iterate_leaves(subspace, (*path, key))
    else:
        yield path, space


def find_mask(observation: Any, info: Mapping[str, Any] | None) -> Any:
    """Return the action mask in a Dict `observation`, or else in `info`, or None."""
    for source in (observation, info):
        for key in MASK_KEYS if isinstance(source, Mapping) else ():
            if key in source:  # type: ignore[operator]
                return source[key]  # type: ignore[index]
    return None


def is_text(space: spaces.Space) -> bool:
    """MiniGrid's `MissionSpace` is recognised by name, because MiniGrid is optional."""
    names = [base.__name__ for base in type(space).__mro__]
    return isinstance(space, spaces.Text) or "MissionSpace" in names


def get_bounds(space: spaces.Box) -> tuple[float, float]:
    return float(space.low.min()), float(space.high.max())


def is_channels_first(shape: tuple[int, ...]) -> bool:
    first, _, last = (*shape, 1)[:3]
    return last not in (1, 3) and (first in (1, 3) or first < last)


def move_channels_last(image: np.ndarray) -> np.ndarray:
    """Return [height, width, channels]. A fourth, leading axis joins the channels."""
    if image.ndim == 4:
        return np.concatenate([move_channels_last(frame) for frame in image], -1)
    return np.moveaxis(image, 0, -1) if is_channels_first(image.shape) else np.atleast_3d(image)


def get_picture_shape(space: spaces.Box) -> tuple[int, int, int]:
    """Return the shape that a picture is stored in. It is never upscaled."""
    height, width, channels = move_channels_last(space.low).shape
    return min(height, FRAME_SHAPE[0]), min(width, FRAME_SHAPE[1]), channels


def has_uniform_bounds(space: spaces.Space, axis_counts: Sequence[int] = (2, 3)) -> bool:
    """Return whether `space` is a `Box` with one finite range, and one of `axis_counts`."""
    if not isinstance(space, spaces.Box) or len(space.shape) not in axis_counts:
        return False
    if not space.low.size or any(one.min() != one.max() for one in (space.low, space.high)):
        return False
    low, high = get_bounds(space)
    return 0 < high - low <= _MAX_IMAGE_RANGE


def is_picture(space: spaces.Space, samples: Sequence[Any] = (), *, stacks: bool = False) -> bool:
    """Return whether `space` holds a rendered picture or, with `stacks`, a stack of them.

    Only a picture survives resizing. Symbolic grids, one-hot boards and feature matrices can have
    a picture's shape, and are told apart by size, range and the values of `samples`.
    """
    if not isinstance(space, spaces.Box) or not has_uniform_bounds(space, (2, 3, 3 + stacks)):
        return False
    *sides, channel_count = move_channels_last(space.low).shape
    bounds, is_float = get_bounds(space), np.issubdtype(space.dtype, np.floating)
    is_float_grey = is_float and channel_count == 1
    min_side = _MIN_FLOAT_GREY_PICTURE_SIDE if is_float_grey else _MIN_PICTURE_SIDE
    is_stack = stacks and channel_count <= _MAX_STACKED_CHANNELS
    is_stack &= bounds == (0, 255) or len(space.shape) == 4
    if not (channel_count in (1, 3, 4) or is_stack) or min(sides) < min_side:
        return False
    if bounds not in (_PIXEL_RANGES if is_float else {(0, 255)}):
        return False
    values = _list_values(samples)
    if bounds[1] == 255:
        has_ids = (values % 1 == 0).all() and 0 < values.max(initial=0) <= _MAX_SYMBOL_ID
    else:
        has_ids = channel_count > 1 and values.tolist() == list(bounds)
    return not has_ids or spaces.flatdim(space) > MAX_VECTOR_SIZE


def detect_encoding(space: spaces.Space, samples: Sequence[Any]) -> Encoding | None:
    """Return how the leaf `space` is encoded as planes, or None if it is part of the vector."""
    if is_picture(space, samples, stacks=True):
        return "picture"
    if not isinstance(space, spaces.Box | spaces.MultiBinary) or len(space.shape) not in (2, 3):
        return None
    is_float = np.issubdtype(space.dtype, np.floating)
    *sides, _ = move_channels_last(np.empty(space.shape, np.bool_)).shape
    is_table = is_float and len(space.shape) == 2  # such as stacked vectors
    if is_table or min(sides) < _MIN_GRID_SIDE or math.prod(space.shape) > MAX_VECTOR_SIZE:
        return None
    low, high = get_bounds(space) if isinstance(space, spaces.Box) else (0, 1)
    if is_float or low < 0 or high > 255:
        return "real"
    if high <= 1:
        return "binary"
    return "ids" if _list_values(samples).max(initial=0) <= _MAX_SYMBOL_ID else "real"


def _list_values(samples: Sequence[Any]) -> np.ndarray:
    return np.unique(np.concatenate([[], *map(np.unique, samples)]))
