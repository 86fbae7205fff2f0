"""What an agent must know of a task: the layout of its observations, and its action space."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

FRAME_STACK = 4
FRAME_SHAPE = (84, 84)
IMAGE_OBSERVATION_SHAPE = (FRAME_STACK, *FRAME_SHAPE)

ActionKind = Literal["Discrete", "MultiDiscrete", "Box", "unbounded Box"]
Encoding = Literal["picture", "ids", "binary", "real"]


class Planes(NamedTuple):
    """A picture or a grid, flattened into a frame from column `offset`. Fields are stored keys."""

    offset: int
    shape: tuple[int, int, int]
    encoding: Encoding
    is_channels_first: bool = False

    @property
    def columns(self) -> slice:
        return slice(self.offset, self.offset + math.prod(self.shape))

    @property
    def channels_first_shape(self) -> tuple[int, int, int]:
        first, second, third = self.shape
        return self.shape if self.is_channels_first else (third, first, second)


class TaskSpec(NamedTuple):
    """The field names are stored keys.

    An observation is a stack of the latest frames. A frame is a grey 84×84 image if `vector_size`
    is 0, and otherwise a flat array that holds `planes` among other values and ends in any mask.
    `action_count` is the number of discrete actions, the sum of `action_sizes`, or a Box's size.
    """

    action_count: int
    vector_size: int = 0
    action_kind: ActionKind = "Discrete"
    action_sizes: tuple[int, ...] = ()  # of each component of a MultiDiscrete action
    planes: tuple[Planes, ...] = ()
    history: int = 1  # the flat frames in an observation
    is_uint8: bool = False  # of a flat frame, which is otherwise float32
    has_mask: bool = False
    is_symbolic: bool = False  # whether a flat frame has only discrete values, and no picture
    has_grey_view: bool = False  # whether an image trunk also reads this flat frame's one picture
    own_sizes: tuple[int, ...] = ()  # the env's first two fields, if `pad_specs` has raised them

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "TaskSpec":
        """Invert a JSON round trip of `_asdict()`."""
        spec = cls(**fields)
        planes = tuple(Planes(start, tuple(shape), *rest) for start, shape, *rest in spec.planes)  # type: ignore[arg-type]
        sizes, own_sizes = tuple(spec.action_sizes), tuple(spec.own_sizes)
        return spec._replace(planes=planes, action_sizes=sizes, own_sizes=own_sizes)

    @property
    def unpadded(self) -> "TaskSpec":
        """The env's own spaces."""
        action_count, vector_size = self.own_sizes or self[:2]
        return self._replace(action_count=action_count, vector_size=vector_size, own_sizes=())

    @property
    def observation_shape(self) -> tuple[int, ...]:
        return (self.history, self.vector_size) if self.vector_size else IMAGE_OBSERVATION_SHAPE

    @property
    def state_shape(self) -> tuple[int, ...]:
        """The shape of an observation in an export: without a history axis of length 1."""
        return self.observation_shape[self.observation_shape[0] == 1 :]

    @property
    def dtype(self) -> type[np.generic]:
        return np.float32 if self.vector_size and not self.is_uint8 else np.uint8

    @property
    def frame_size(self) -> int:
        return math.prod(self.observation_shape[1:])

    @property
    def is_vector(self) -> bool:
        return bool(self.vector_size and not self.planes)

    @property
    def is_picture(self) -> bool:
        """Whether a flat frame is one picture and nothing else."""
        parts = [(one.encoding, one.columns) for one in self.planes]
        return parts == [("picture", slice(0, self.vector_size))]

    @property
    def uses_image_trunk(self) -> bool:
        return not self.vector_size or self.has_grey_view

    @property
    def is_continuous(self) -> bool:
        return self.action_kind.endswith("Box")

    @property
    def action_shape(self) -> tuple[int, ...]:
        if self.action_kind == "Discrete":
            return ()
        return (self.action_count if self.is_continuous else len(self.action_sizes),)

    @property
    def component_sizes(self) -> tuple[int, ...]:
        """The number of choices in each component of a discrete action."""
        return self.action_sizes or (self.action_count,)

    @property
    def policy_size(self) -> int:
        """The outputs of a policy head: one per discrete choice, or two per continuous value."""
        return self.action_count * (2 if self.is_continuous else 1)

    @property
    def vector_columns(self) -> list[slice]:
        """The runs of columns that are outside `planes`."""
        inner = [edge for one in self.planes for edge in (one.columns.start, one.columns.stop)]
        edges = [0, *inner, self.vector_size]
        return [slice(a, b) for a, b in zip(edges[::2], edges[1::2], strict=True) if a < b]

    def allocate_observations(self, *batch_shape: int) -> np.ndarray:
        """Return zeros of shape [*batch_shape, *observation_shape]."""
        return np.zeros((*batch_shape, *self.observation_shape), self.dtype)

    def unpad_frames(self, frames: Any, padded: "TaskSpec") -> Any:
        """Return a view of this task's part of `frames`, which are laid out as `padded`."""
        if not padded.vector_size:
            return frames
        own = frames[..., : self.frame_size]
        return own if self.vector_size else own.reshape(*own.shape[:-1], *FRAME_SHAPE)

    def unpad_observations(self, observations: Any, padded: "TaskSpec") -> Any:
        """Like `unpad_frames`, for stacks. A task with a shorter history has the latest frames."""
        if padded.vector_size:
            observations = observations[..., -self.observation_shape[0] :, :]
        return self.unpad_frames(observations, padded)

    def unpad_actions(self, actions: np.ndarray, padded: "TaskSpec") -> np.ndarray:
        if not padded.action_shape:
            return actions
        return actions[..., : self.action_shape[0]] if self.action_shape else actions[..., 0]

    def get_masks(self, observations: Any) -> Any:
        """Return the masks [..., action_count] of `observations`, if `has_mask`."""
        return observations[..., -1, self.vector_size - self.action_count : self.vector_size] != 0

    def has_same_observations(self, other: "TaskSpec") -> bool:
        """Return whether a head for either task can read the other's observations."""
        mine, theirs = (
            (one.observation_shape, one.dtype, one.planes, one.has_mask * one.action_count)
            for one in (self, other)
        )
        return mine == theirs

    def is_interchangeable(self, other: "TaskSpec") -> bool:
        """Return whether a head for either task can act in the other."""
        mine, theirs = (
            (one.action_kind, one.action_sizes, one.action_shape) for one in (self, other)
        )
        return mine == theirs and self.has_same_observations(other)

    def describe_actions(self) -> str:
        if self.action_kind == "Discrete":
            return f"{self.action_count} actions" + " with masks" * self.has_mask
        sizes = list(self.action_sizes) or self.action_count
        return f"{self.action_kind} actions of size {sizes}" + " with masks" * self.has_mask

    def describe_observations(self) -> str:
        if not self.vector_size:
            return "the last 4 frames, grey and 84×84"
        parts = []
        for planes in self.planes:
            channels, height, width = planes.channels_first_shape
            noun = "picture" if planes.encoding == "picture" else f"grid of {planes.encoding}"
            noun += " values" * (planes.encoding in ("binary", "real"))
            parts.append(f"a {height}×{width}×{channels} {noun}")
        if size := sum(run.stop - run.start for run in self.vector_columns):
            parts.append(f"a vector of {size:,} values")
        text = " and ".join(parts) + f", with the last {self.history} pictures" * (self.history > 1)
        return text + ", also read as grey 84×84" * self.has_grey_view

    def __str__(self) -> str:
        return f"{self.describe_actions()} and {self.describe_observations()}"


def get_padded_spec(specs: Sequence[TaskSpec]) -> TaskSpec:
    """Return the layout of a batch of several tasks. Among flat frames, images are flat too.

    Only the shapes and dtypes of the result are meaningful.
    """
    widest = max(specs, key=lambda spec: (spec.action_shape, spec.action_count))
    padded = widest._replace(action_count=max(spec.action_count for spec in specs))
    if not any(spec.vector_size for spec in specs):
        return padded
    return padded._replace(
        vector_size=max(spec.frame_size for spec in specs),
        history=max(spec.observation_shape[0] for spec in specs),
        is_uint8=all(spec.dtype == np.uint8 for spec in specs),
    )
