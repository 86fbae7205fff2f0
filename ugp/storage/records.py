"""The records that the learner sends to the driver. This module does not import torch."""

from dataclasses import dataclass, field
from typing import NamedTuple

from ugp.storage.checkpoint import Checkpoint, Counters


class EpisodeRecord(NamedTuple):
    """A row of `episodes.csv`."""

    task: str
    step: int
    seconds: float
    score: float
    length: int


class StreamRecord(NamedTuple):
    """A row of `stream.csv`: from `step` on, `head` acts in the `visit`-th task of the schedule."""

    task: str
    step: int
    visit: int
    head: int


@dataclass(frozen=True, kw_only=True)
class LearnerReport:
    """The events and metrics since the previous report, up to exactly `counters`."""

    counters: Counters
    episodes: list[EpisodeRecord]
    # The tag and value of each number that an env reported for one of `episodes`.
    episode_info: list[tuple[str, float]] = field(default_factory=list)
    # The task and message of each env that raised and was rebuilt.
    env_errors: list[tuple[str, str]] = field(default_factory=list)
    stream_records: list[StreamRecord] = field(default_factory=list)
    scalars: dict[str, float]
    finished: bool
    is_evaluation_point: bool  # whether to evaluate the agent here
    checkpoint: Checkpoint | None
