"""Converting Gymnasium observations to frames: grey 84×84 images, or flat arrays."""

import functools
import itertools
import math
import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import cv2
import numpy as np
from gymnasium import spaces

from ugp_envs import layout
from ugp_envs.errors import InvalidEnvOutputError
from ugp_envs.layout import MASK_KEYS, MAX_VECTOR_SIZE, Path
from ugp_envs.spec import FRAME_SHAPE, FRAME_STACK, Encoding, Planes, TaskSpec

Info = Mapping[str, Any] | None

TEXT_SIZE = 128
_MAX_FRAME_SIZE = 2**18
LUMINANCE = (0.299, 0.587, 0.114)
_BYTE_SPACES = (spaces.Discrete, spaces.MultiBinary, spaces.MultiDiscrete)
_MAX_EXACT_INTEGER = 2**24  # in float32
_MIN_LARGE_OFFSET, _MIN_FLOAT32_LEVELS = 2**17, 1000


class ImageReader:
    """Converts an image of any size, range and channel order to grey 84×84."""

    def __init__(self, space: spaces.Box, action_spec: TaskSpec) -> None:
        self._space, self.spec = space, action_spec
        channel_count = layout.move_channels_last(space.low).shape[-1]
        self._low, high = layout.get_bounds(space)
        span, is_float = high - self._low, np.issubdtype(space.dtype, np.floating)
        # Each plane gets its own grey. Binary planes seldom overlap, so they are not averaged.
        weights = np.arange(1, channel_count + 1) / channel_count
        if span > 1 or is_float:
            weights = np.array(LUMINANCE) if channel_count == 3 else weights / weights.sum()
        self._weights = (weights * 255 / span).astype(np.float32)
        self._bounds = self._low, high
        self._is_rgb = space.dtype == np.uint8 and span == 255 and channel_count == 3

    def __call__(self, observation: Any, frame: np.ndarray, info: Info = None) -> None:
        grey = self.convert_to_grey(observation)
        cv2.resize(grey, FRAME_SHAPE, frame, interpolation=cv2.INTER_AREA)

    def convert_to_grey(self, observation: Any) -> np.ndarray:
        image = _cast_to_space(np.asarray(observation), self._space, "observation", self._bounds)
        image = layout.move_channels_last(image)
        if self._is_rgb:
            return cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
        return cv2.convertScaleAbs((image.astype(np.float32) - self._low) @ self._weights)


class FlatReader:
    """Concatenates the parts of an observation, and then its action mask if `has_mask`.

    Discrete values are one-hot, and text is hashed. `choose_encoding(path, leaf, offset)` tells
    which leaves are planes. A picture is downscaled to at most 84×84, and the rest is lossless.
    """

    def __init__(
        self,
        space: spaces.Space,
        action_spec: TaskSpec,
        choose_encoding: Callable[[Path, spaces.Space, int], Encoding | None] = lambda *_: None,
        *,
        has_mask: bool = False,
    ) -> None:
        self._leaves: list[tuple[Path, str, spaces.Space, slice, Callable[..., Any]]] = []
        planes, size, history, is_uint8 = [], 0, 1, True
        for path, leaf in layout.iterate_leaves(space):
            if has_mask and path and path[0] in MASK_KEYS:
                continue
            encoding = choose_encoding(path, leaf, size)
            read, shape = _select_leaf_reader(space, leaf, encoding)
            if encoding:
                is_first = encoding != "picture" and layout.is_channels_first(shape)
                planes.append(Planes(size, (*shape, 1)[:3], encoding, is_first))  # type: ignore[arg-type]
            if encoding == "picture" and not _is_stack(leaf):
                history = FRAME_STACK
            is_uint8 &= encoding == "picture" or _holds_bytes(leaf)
            name = "observation" + "".join(f"[{key!r}]" for key in path)
            start, size = size, size + math.prod(shape)
            self._leaves.append((path, name, leaf, slice(start, size), read))
        self.spec = action_spec._replace(
            vector_size=size + has_mask * action_spec.action_count,
            planes=tuple(planes),
            history=history,
            is_uint8=is_uint8 and bool(planes),
            has_mask=has_mask,
        )
        vector_size = sum(run.stop - run.start for run in self.spec.vector_columns)
        if not size or vector_size > MAX_VECTOR_SIZE or size > _MAX_FRAME_SIZE:
            raise ValueError(
                f"its observations are a {type(space).__name__} of {size:,} values, and a vector "
                f"has 1 to {MAX_VECTOR_SIZE:,}; a picture has bounds of 0 to 255, 0 to 1 or -1 "
                "to 1, and one inside a Dict or Tuple needs --observations native"
            )

    def __call__(self, observation: Any, frame: np.ndarray, info: Info = None) -> None:
        for path, name, space, columns, read in self._leaves:
            frame[columns] = read(get_leaf(observation, path, name), space, name)
        if self.spec.has_mask:
            mask = layout.find_mask(observation, info)
            frame[-self.spec.action_count :] = read_mask(mask, self.spec)

    def check_precision(self, observations: Sequence[Any]) -> None:
        """Raise if values vary so little around so large an offset that float32 merges them."""
        for path, name, space, _, _ in self._leaves:
            if not isinstance(space, spaces.Box) or space.dtype != np.float64:
                continue
            values = np.array([get_leaf(one, path, name) for one in observations], np.float64)
            for low, high in ((space.low, space.high), (values.min(0), values.max(0))):
                with np.errstate(all="ignore"):
                    offset, span = np.minimum(abs(low), abs(high)), high - low
                    resolution = np.spacing(offset.astype(np.float32)) * _MIN_FLOAT32_LEVELS
                is_merged = (offset > _MIN_LARGE_OFFSET) & (span > 0) & (span < resolution)
                if is_merged.any():
                    raise InvalidEnvOutputError(
                        f"the {name} varies by {span[is_merged][0]:g} around "
                        f"{offset[is_merged][0]:g}, which float32 cannot resolve; "
                        "subtract the offset in the env"
                    )


Reader = ImageReader | FlatReader


def restore_reader(space: spaces.Space, action_spec: TaskSpec, stored: TaskSpec) -> Reader:
    """Return the reader that gave `stored`. Its spec differs if `space` has changed since."""
    if (
        not stored.vector_size
        and isinstance(space, spaces.Box)
        and layout.has_uniform_bounds(space)
    ):
        return ImageReader(space, action_spec)
    encodings = {planes.offset: planes.encoding for planes in stored.planes}

    def choose_encoding(_: Path, leaf: spaces.Space, offset: int) -> Encoding | None:
        return encodings.get(offset) if len(leaf.shape or ()) > 1 else None

    action_spec = action_spec._replace(
        is_symbolic=stored.is_symbolic, has_grey_view=stored.has_grey_view
    )
    return FlatReader(space, action_spec, choose_encoding, has_mask=stored.has_mask)


def detect_reader(
    space: spaces.Space,
    action_spec: TaskSpec,
    mode: str,
    samples: Sequence[Any] = (),
    *,
    has_mask: bool = False,
) -> Reader:
    """Return the reader for the `observations` setting `mode`, judging also by `samples`."""
    if mode in ("native", "both"):

        def choose_encoding(path: Path, leaf: spaces.Space, _: int) -> Encoding | None:
            values = [get_leaf(one, path, "observation") for one in samples]
            is_array = len(leaf.shape or ()) > 1
            arrays = [_to_array(value, "observation") for value in values if is_array]
            return layout.detect_encoding(leaf, arrays)

        is_symbolic = all(
            choose_encoding(path, leaf, 0) in ("ids", "binary")
            or (_holds_bytes(leaf) and not isinstance(leaf, spaces.Box))
            for path, leaf in layout.iterate_leaves(space)
        )
        action_spec = action_spec._replace(is_symbolic=is_symbolic)
        reader = FlatReader(space, action_spec, choose_encoding, has_mask=has_mask)
        if mode == "native" or not reader.spec.is_picture:
            return reader
        if isinstance(space, spaces.Box) and reader.spec.planes[0].shape[2] == 1:
            return ImageReader(space, TaskSpec(*action_spec[:4]))  # it has no colour to lose
        reader.spec = reader.spec._replace(has_grey_view=True)
        return reader
    is_image = layout.has_uniform_bounds(space) if mode == "image" else False
    if isinstance(space, spaces.Box) and (is_image or layout.is_picture(space, samples)):
        return ImageReader(space, action_spec)
    return FlatReader(space, action_spec)


def read_mask(mask: Any, spec: TaskSpec) -> np.ndarray:
    """Return `mask` as flat booleans. No mask, or one that allows nothing, allows all."""
    if mask is None:
        return np.ones(spec.action_count, np.bool_)
    flat = _to_array(np.hstack(mask) if isinstance(mask, tuple) else mask, "action_mask").ravel()
    is_allowed, sizes = flat != 0, spec.component_sizes
    if len(flat) != spec.action_count or (is_allowed != flat).any():
        raise InvalidEnvOutputError(
            f"the action_mask is {mask!s:.80}, and should be {spec.action_count} values of 0 or "
            "1, where 1 allows the action"
        )
    starts = list(itertools.accumulate(sizes[:-1], initial=0))
    return is_allowed | ~np.logical_or.reduceat(is_allowed, starts).repeat(sizes)


def get_leaf(observation: Any, path: Path, name: str) -> Any:
    try:
        for key in path:
            observation = observation[key]
    except (LookupError, TypeError) as error:
        raise InvalidEnvOutputError(f"the {name} is missing or ragged") from error
    return observation


def _select_leaf_reader(
    space: spaces.Space, leaf: spaces.Space, encoding: Encoding | None
) -> tuple[Callable[..., Any], tuple[int, ...]]:
    """Return the function from a value of `leaf` to its flat columns, and their shape."""
    if layout.is_text(leaf):
        return _read_text, (TEXT_SIZE,)
    if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
        return _read_one_hot, (spaces.flatdim(leaf),)
    if not isinstance(leaf, spaces.Box | spaces.MultiBinary):
        found = " with ".join(dict.fromkeys(type(one).__name__ for one in (space, leaf)))
        raise ValueError(f"its observations are {found}, and ugp reads arrays and text")
    if encoding == "picture" and isinstance(leaf, spaces.Box):
        shape = layout.get_picture_shape(leaf)
        return functools.partial(_read_picture, shape, layout.get_bounds(leaf)), shape
    return _read_bytes if encoding and _holds_bytes(leaf) else _read_numbers, leaf.shape


def _is_stack(picture: spaces.Space) -> bool:
    """Four channels last are RGBA, and four channels first are a stack of grey frames."""
    shape = picture.shape or ()
    max_channels = 3 if layout.is_channels_first(shape) else 4
    return len(shape) == 4 or layout.move_channels_last(np.empty(shape)).shape[-1] > max_channels


def _holds_bytes(leaf: spaces.Space) -> bool:
    if not isinstance(leaf, spaces.Box):
        return isinstance(leaf, _BYTE_SPACES) or layout.is_text(leaf)
    return leaf.dtype in (np.uint8, np.bool_)


def _read_numbers(value: Any, space: spaces.Space, name: str) -> np.ndarray:
    flat = _check_shape(_to_array(value, name), space, name).ravel()
    if flat.dtype.kind in "iu" and flat.itemsize > 2:
        is_inexact = (flat > _MAX_EXACT_INTEGER) | (flat < -_MAX_EXACT_INTEGER)
        if is_inexact.any():
            raise InvalidEnvOutputError(
                f"the {name} has the integer {flat[is_inexact][0]}, and float32 holds integers "
                f"only up to {_MAX_EXACT_INTEGER:,}; rescale it or split it in the env"
            )
    return flat


def _read_bytes(value: Any, space: spaces.Space, name: str) -> np.ndarray:
    return _cast_to_space(_to_array(value, name), space, name, (0, 255)).ravel()


def _read_picture(
    shape: tuple[int, int, int], bounds: tuple[float, float], value: Any, space: Any, name: str
) -> np.ndarray:
    image = layout.move_channels_last(_cast_to_space(_to_array(value, name), space, name, bounds))
    if image.dtype != np.uint8:
        scaled = (image - bounds[0]) * (255 / (bounds[1] - bounds[0]))
        image = scaled.round().clip(0, 255).astype(np.uint8)
    if image.shape != shape:  # OpenCV's area interpolation takes at most four channels
        groups = [image[..., start : start + 4] for start in range(0, shape[2], 4)]
        size = shape[1], shape[0]
        image = np.dstack([cv2.resize(one, size, interpolation=cv2.INTER_AREA) for one in groups])
    return image.ravel()


def _read_one_hot(
    value: Any, space: spaces.Discrete | spaces.MultiDiscrete, name: str
) -> np.ndarray:
    if isinstance(space, spaces.Discrete) and isinstance(value, int | np.integer):
        one_hot, index = np.zeros(int(space.n), np.float32), int(value) - int(space.start)
        if 0 <= index < len(one_hot):
            one_hot[index] = 1
            return one_hot
    counts = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
    flat = _check_shape(_to_array(value, name), space, name).ravel()
    indices = flat - np.ravel(space.start).astype(np.int64)
    if not ((indices >= 0) & (indices < counts) & (indices % 1 == 0)).all():
        raise InvalidEnvOutputError(
            f"the {name} is {value!s:.80}, which is outside its space {space!s:.120}"
        )
    ends = counts.cumsum(dtype=np.int64)
    one_hot = np.zeros(ends[-1], np.float32)
    one_hot[ends - counts + indices.astype(np.int64)] = 1
    return one_hot


def _read_text(value: Any, _: spaces.Space, name: str) -> np.ndarray:
    if not isinstance(value, str):
        raise InvalidEnvOutputError(f"the {name} is {value!r:.80}, which is not text")
    return hash_words(value)


@functools.lru_cache(maxsize=4096)
def hash_words(text: str) -> np.ndarray:
    """Count each word in two buckets: one for the word, and one for it at its position."""
    words = re.findall(r"\w+|\S", text)
    tokens = [*words, *(f"{position} {word}" for position, word in enumerate(words))]
    buckets = np.array([zlib.crc32(token.encode()) % TEXT_SIZE for token in tokens], np.int64)
    return np.bincount(buckets, minlength=TEXT_SIZE).clip(max=255).astype(np.uint8)


def _to_array(value: Any, name: str) -> np.ndarray:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise InvalidEnvOutputError(f"the {name} is missing or ragged") from error
    if array.dtype.kind not in "biuf":
        raise InvalidEnvOutputError(f"the {name} is {value!r:.80}, which is not numeric")
    return array


def _cast_to_space(
    image: np.ndarray, space: spaces.Space, name: str, bounds: tuple[float, float]
) -> np.ndarray:
    """Cast `image` to the shape and dtype of `space`. Raises for values that this would lose."""
    image = _check_shape(image, space, name).reshape(space.shape or ())
    if image.dtype in (np.uint8, np.bool_) and bounds == (0, 255):
        return image
    tolerance = (bounds[1] - bounds[0]) / 255
    is_valid = (image > bounds[0] - tolerance) & (image < bounds[1] + tolerance)
    if not np.issubdtype(space.dtype, np.floating):
        is_valid &= image % 1 == 0
    if not is_valid.all():
        raise InvalidEnvOutputError(
            f"the {name} has the value {image[~is_valid][0]!s}, which is outside its space {space}"
        )
    return image.astype(space.dtype, copy=False)


def _check_shape(value: np.ndarray, space: spaces.Space, name: str) -> np.ndarray:
    """Return `value`. Axes of length 1 may differ from those of `space`."""
    if value.shape != space.shape:
        assert space.shape is not None
        if value.squeeze().shape != tuple(length for length in space.shape if length != 1):
            raise InvalidEnvOutputError(
                f"the {name} has shape {value.shape}, but its space is {space!s:.120}"
            )
    return value
