"""Which slots of the replay buffer are written, and which make up a batch."""

import math
from collections import deque

import numpy as np

from ugp.config.schema import Settings


class UniformSampler:
    """A batch has the oldest pending slots, and `reuse` − 1 times as many uniformly replayed ones.

    A slot is free, then pending until its first batch, then replayable until `replay_steps` newer
    steps have been trained on.
    """

    def __init__(self, settings: Settings, envs_per_task: int) -> None:
        self._new_count, self._reuse = settings.new_segment_count, settings.reuse
        replay_steps = settings.replay_steps if settings.reuse > 1 else 0
        replay_count = math.ceil(replay_steps / (len(settings.tasks) * settings.rollout_length))
        self.capacity = replay_count + envs_per_task + self._new_count
        self._free = deque(range(self.capacity))
        self._pending: deque[tuple[int, int]] = deque()  # (slot, weight version)
        self._replayable: deque[int] = deque()
        self._max_replayable = replay_count

    @property
    def has_batch(self) -> bool:
        return len(self._pending) >= self._new_count

    @property
    def pending_count(self) -> int:
        return len(self._pending)

    def allocate_slots(self, count: int, version: int) -> list[int]:
        """Return `count` free slots for a rollout collected with weights of `version`."""
        slots = [self._free.popleft() for _ in range(count)]
        self._pending.extend((slot, version) for slot in slots)
        return slots

    def drop_stale_slots(self, min_version: int) -> int:
        """Free the pending slots older than `min_version`, and return their count."""
        stale = [slot for slot, version in self._pending if version < min_version]
        self._pending = deque(entry for entry in self._pending if entry[1] >= min_version)
        self._free.extendleft(reversed(stale))  # which keeps the next allocation contiguous
        return len(stale)

    def sample_slots(self, rng: np.random.Generator) -> tuple[list[int], float]:
        """Return the slots of a batch, and the mean weight version of its new ones.

        The slots stay valid until the next allocation.
        """
        new, mean_version = self._take_pending_slots()
        self._replayable.extend(new)
        indices = rng.integers(len(self._replayable), size=len(new) * (self._reuse - 1))
        slots = [*new, *(self._replayable[index] for index in indices.tolist())]
        while len(self._replayable) > self._max_replayable:
            self._free.append(self._replayable.popleft())
        return slots, mean_version

    def _take_pending_slots(self) -> tuple[tuple[int, ...], float]:
        new, versions = zip(*(self._pending.popleft() for _ in range(self._new_count)), strict=True)
        return new, sum(versions) / len(versions)


class EpochSampler(UniformSampler):
    """PPO's schedule: `reuse` shuffled epochs of minibatches over each `replay_steps` new steps."""

    def __init__(self, settings: Settings, envs_per_task: int) -> None:
        self._batch_count, self._reuse = settings.segment_count, settings.reuse
        self._new_count = settings.iteration_segment_count
        self.capacity = self._new_count + envs_per_task
        self._free, self._pending = deque(range(self.capacity)), deque()
        self._batches: list[list[int]] = []
        self._mean_version = 0.0

    @property
    def has_batch(self) -> bool:
        return bool(self._batches) or super().has_batch

    def drop_stale_slots(self, min_version: int) -> int:
        return 0 if self._batches else super().drop_stale_slots(min_version)

    def sample_slots(self, rng: np.random.Generator) -> tuple[list[int], float]:
        if not self._batches:
            slots, self._mean_version = self._take_pending_slots()
            epochs = np.array([rng.permutation(slots) for _ in range(self._reuse)])
            self._batches = epochs.reshape(-1, self._batch_count).tolist()
            self._free.extend(slots)  # nothing is allocated while there is a batch
        return self._batches.pop(), self._mean_version


def build_sampler(settings: Settings, envs_per_task: int) -> UniformSampler:
    return (EpochSampler if settings.has_epochs else UniformSampler)(settings, envs_per_task)
