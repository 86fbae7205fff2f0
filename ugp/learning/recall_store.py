"""The recent observations of each head of a stream, which has no old envs to collect them from."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ugp.config.schema import Settings
from ugp.data.messages import Arrays
from ugp.data.replay_buffer import compute_frame_offsets
from ugp.data.reservoir import CompressedReservoir, Quota, StreamingReservoir
from ugp.data.rollout import DecompressedRollout
from ugp.data.sequences import InputFormat, Sequences
from ugp_envs.spec import TaskSpec

_STRIDE = 4  # steps between two stored observations
_CLEAR_SHARE = 4  # a head's observations take at most `clear_megabytes` over this


class RecallStore:
    """Keeps a sample of each head's last `recall_steps` steps."""

    def __init__(self, settings: Settings, spec: TaskSpec, rng: np.random.Generator) -> None:
        self._format = InputFormat(spec, settings.state_size, settings.recall_length)
        max_bytes = int(settings.clear_megabytes * 10**6) // _CLEAR_SHARE
        self._limits = max_bytes, max(1, settings.recall_steps // _STRIDE)
        self._reservoirs: dict[str, StreamingReservoir] = {}
        self._rng = rng

    def add_rollout(self, head: str, prepared: DecompressedRollout, step: int) -> None:
        reservoir = self._reservoirs.setdefault(head, StreamingReservoir(*self._limits))
        for one in self._select_inputs(prepared):
            reservoir.add(float(step), one.tobytes())  # so that the oldest are evicted

    def sample(self, head: str, quota: Quota) -> CompressedReservoir:
        arrays = self._reservoirs[head].get_arrays()
        stored = CompressedReservoir(arrays["data"], arrays["offsets"])
        out = self._format.allocate(1)
        indices = np.arange(len(stored))[:, None]
        inputs = (stored.decompress(index, self._format, out)[0] for index in indices)
        return CompressedReservoir.sample(inputs, quota, self._rng)

    def get_arrays(self) -> Arrays:
        return {
            f"recall/{head}/{key}": array
            for head, reservoir in self._reservoirs.items()
            for key, array in reservoir.get_arrays().items()
        }

    def load_arrays(self, arrays: Arrays) -> None:
        for head in {name.split("/")[1] for name in arrays if name.startswith("recall/")}:
            reservoir = self._reservoirs[head] = StreamingReservoir(*self._limits)
            reservoir.load_arrays({key: arrays[f"recall/{head}/{key}"] for key in reservoir.KEYS})

    def _select_inputs(self, prepared: DecompressedRollout) -> Iterator[Any]:
        """With a core, yield each segment's first observations, which its stored state precedes."""
        rollout, frames = prepared
        spec, state_size, length = self._format
        resets = np.concatenate([rollout.burn_in_resets[0], rollout.is_reset[0]], 1)
        is_first = np.pad(resets, [(0, 0), (1, 0)])
        offsets = compute_frame_offsets(torch.from_numpy(resets), spec.observation_shape[0]).numpy()
        step_count = resets.shape[1]
        for env, segment in enumerate(frames[0]):
            if state_size:
                steps = (np.arange(length) - max(0, length - step_count - 1)).clip(min=0)
                observations = segment[offsets[env, steps]]
                yield Sequences(observations, is_first[env, steps], rollout.states[0, env])
            else:
                start = self._rng.integers(min(_STRIDE, step_count))
                yield from segment[offsets[env, start:-1:_STRIDE]]
