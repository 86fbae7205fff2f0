"""The env of every peer: ugp's sticky protocol, built from Gymnasium's own wrappers.

This runs in the peers' virtual environments, under Gymnasium 0.29 as well as 1.x.
"""

import re
import time
from pathlib import Path
from typing import Any

import gymnasium
from ale_py.env import AtariEnv

STEPS_PER_TICK = 20


class _LoggingWrapper(gymnasium.Wrapper):
    """Appends episode scores to `episodes.csv`, and the time of every 20th step to `ticks`."""

    def __init__(self, env: gymnasium.Env, directory: Path) -> None:
        super().__init__(env)
        self._episode_file = (directory / "episodes.csv").open("a", buffering=1)
        self._tick_file = (directory / "ticks").open("a", buffering=1)
        self._score, self._steps = 0.0, 0

    def step(self, action: Any) -> Any:
        outcome = _, reward, terminated, truncated, _ = self.env.step(action)
        self._score += float(reward)
        self._steps += 1
        if self._steps % STEPS_PER_TICK == 0:
            self._tick_file.write(f"{time.time()}\n")
        if terminated or truncated:
            self._episode_file.write(f",,,{self._score},\n")
            self._score = 0
        return outcome


def make_atari_env(name: str, directory: str) -> gymnasium.Env:
    """Return an env of the Atari game `name` with unstacked greyscale 84×84 frames."""
    emulator = AtariEnv(
        re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower(),
        obs_type="grayscale",
        frameskip=1,
        repeat_action_probability=0.25,
        max_num_frames_per_episode=108_000,
    )
    env = gymnasium.wrappers.AtariPreprocessing(emulator, noop_max=30)
    return _LoggingWrapper(env, Path(directory))
