"""Atari 2600 games on the Arcade Learning Environment (ALE)."""

import functools
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import cv2
import numpy as np
from ale_py import ALEInterface, LoggerMode, roms
from PIL import Image

from ugp_envs.handler import FrameCallback, Pixels
from ugp_envs.resize import AreaResizer
from ugp_envs.sequential import SingleEnv
from ugp_envs.spec import FRAME_SHAPE, TaskSpec

_NOOP, _FIRE = 0, 1
FULL_ACTION_SET_SUFFIX = "+full"
_TWO_PLAYER_ROMS = {"combat", "joust", "maze_craze", "warlords"}
_TASK_PATTERN = re.compile(r"(\w+)(?:-m(\d+)d(\d+))?")


@dataclass(frozen=True, kw_only=True)
class AtariProtocol:
    """The emulator settings and the preprocessing of a game.

    `preprocessing` is "max-pool" for the maximum of the last two screens, area-averaged; "ga3c" for
    the last screen, contrast-stretched and resized by Pillow's bilinear filter; and "subsample" for
    the last screen under OpenCV's bilinear interpolation, which skips rows.
    """

    sticky_probability: float
    max_noops: int
    preprocessing: Literal["max-pool", "ga3c", "subsample"]
    max_frames: int = 108_000  # 0 for no limit
    max_steps: int = sys.maxsize
    frame_skip: int = 4
    frame_skips: Mapping[str, int] = field(default_factory=dict)  # exceptions, by ROM
    has_full_action_set: bool = False
    # After a reset or a lost life, take actions 1 and 2, if action 1 is FIRE.
    fires_on_reset: bool = False


PROTOCOLS = {
    "sticky": AtariProtocol(sticky_probability=0.25, max_noops=30, preprocessing="max-pool"),
    "deterministic": AtariProtocol(
        sticky_probability=0.0,
        max_noops=0,
        preprocessing="ga3c",
        max_frames=0,
        max_steps=100_000,
        # Its bombs are drawn on alternate frames, so an even skip never shows them.
        frame_skips={"space_invaders": 3},
    ),
    "noop": AtariProtocol(
        sticky_probability=0.0, max_noops=30, preprocessing="max-pool", fires_on_reset=True
    ),
    "cora": AtariProtocol(
        sticky_probability=0.0,
        max_noops=30,
        preprocessing="max-pool",
        max_steps=10_000,
        has_full_action_set=True,
        fires_on_reset=True,
    ),
    "machado": AtariProtocol(
        sticky_probability=0.25,
        max_noops=0,
        preprocessing="max-pool",
        max_frames=18_000,
        frame_skip=5,
        has_full_action_set=True,
    ),
    # For agents stored with `protocol_version` 1.
    "deterministic-v1": AtariProtocol(
        sticky_probability=0.0, max_noops=0, preprocessing="subsample"
    ),
}


def get_protocol(protocol_id: str) -> AtariProtocol:
    """Return the protocol of a key of PROTOCOLS, with or without FULL_ACTION_SET_SUFFIX."""
    name = protocol_id.removesuffix(FULL_ACTION_SET_SUFFIX)
    protocol = PROTOCOLS[name]
    return protocol if name == protocol_id else replace(protocol, has_full_action_set=True)


@functools.cache
def get_atari_roms() -> dict[str, str]:
    """Return the ROM id of every single-player ALE game, by task name."""
    single_player = sorted(set(roms.get_all_rom_ids()) - _TWO_PLAYER_ROMS)
    return {rom.title().replace("_", ""): rom for rom in single_player}


class RomSpec(NamedTuple):
    """A ROM id and its (mode, difficulty). `variant` is None for the ROM's default."""

    rom: str
    variant: tuple[int, int] | None = None

    @classmethod
    def from_task(cls, task: str) -> "RomSpec | None":
        """Return the spec of a canonical task name, or None if it is not an Atari game."""
        if not (match := _TASK_PATTERN.fullmatch(task)) or match[1] not in get_atari_roms():
            return None
        return cls(get_atari_roms()[match[1]], (int(match[2]), int(match[3])) if match[2] else None)

    def load(self, ale: ALEInterface) -> None:
        ale.loadROM(str(roms.get_rom_path(self.rom)))
        if self.variant:  # takes effect at the next reset
            ale.setMode(self.variant[0])
            ale.setDifficulty(self.variant[1])


def format_variant_name(game: str, mode: int | None, difficulty: int | None) -> str:
    """Return a name such as `Freeway-m1d0`, or `game` for its default mode and difficulty."""
    modes, difficulties = _list_variants(game)
    mode = modes[0] if mode is None else mode
    difficulty = 0 if difficulty is None else difficulty
    for name, value, valid in (("mode", mode, modes), ("difficulty", difficulty, difficulties)):
        if value not in valid:
            raise ValueError(f"{game} has no {name} {value}, only {', '.join(map(str, valid))}")
    return game if (mode, difficulty) == (modes[0], 0) else f"{game}-m{mode}d{difficulty}"


@functools.cache
def _list_variants(game: str) -> tuple[list[int], list[int]]:
    RomSpec(get_atari_roms()[game]).load(ale := _create_emulator())
    return ale.getAvailableModes(), sorted({0, *ale.getAvailableDifficulties()})


def _create_emulator() -> ALEInterface:
    ALEInterface.setLoggerMode(LoggerMode.Error)
    return ALEInterface()


class AtariEnv(SingleEnv):
    """One emulator. `on_frame` receives every emulated screen in RGB."""

    def __init__(
        self,
        rom: RomSpec,
        protocol: AtariProtocol,
        seed: int,
        on_frame: FrameCallback | None = None,
    ) -> None:
        self._ale = _create_emulator()
        self._ale.setInt("random_seed", seed)
        self._ale.setFloat("repeat_action_probability", protocol.sticky_probability)
        self._ale.setInt("max_num_frames_per_episode", protocol.max_frames)
        rom.load(self._ale)
        self._protocol, self._on_frame = protocol, on_frame
        self._frame_skip = protocol.frame_skips.get(rom.rom, protocol.frame_skip)
        self._is_max_pooled = protocol.preprocessing == "max-pool"
        self._rng = np.random.default_rng(seed)
        is_full = protocol.has_full_action_set
        actions = self._ale.getLegalActionSet() if is_full else self._ale.getMinimalActionSet()
        self._actions = [action.value for action in actions]
        self._fires_on_reset = protocol.fires_on_reset and self._actions[1] == _FIRE
        self._screen, self._previous_screen = np.zeros((2, *self._ale.getScreenDims()), np.uint8)
        self._resize_by_area = AreaResizer(self._screen.shape, FRAME_SHAPE)
        self._lives = self._pending_reward = 0
        self.spec, self.max_steps = TaskSpec(len(self._actions)), protocol.max_steps
        self.is_rendering = on_frame is not None

    def reset(self, frame: Pixels) -> None:
        self._ale.reset_game()
        if self._protocol.max_noops:
            for _ in range(self._rng.integers(1, self._protocol.max_noops + 1)):
                self._ale.act(_NOOP)
        self._previous_screen.fill(0)
        self._pending_reward = self._repeat_actions(1, 2) if self._fires_on_reset else 0
        self._lives = self._ale.lives()
        self._write_frame(frame)

    def step(self, action: int, frame: Pixels) -> tuple[float, bool, bool, bool]:
        ale, reward = self._ale, self._repeat_actions(action) + self._pending_reward
        self._pending_reward, is_life_lost = 0, ale.lives() < self._lives
        if is_life_lost and self._fires_on_reset:
            reward += self._repeat_actions(0, 1, 2)
        self._lives = ale.lives()
        self._write_frame(frame)
        terminated = ale.game_over(with_truncation=False)
        truncated = ale.game_truncated() and not terminated
        return reward, terminated, truncated, is_life_lost

    def close(self) -> None:
        """The emulator holds only memory."""

    def _repeat_actions(self, *actions: int) -> int:
        """Hold each action for the frame skip, and return the total reward."""
        ale, reward = self._ale, 0
        for action in actions:
            for repeat in range(self._frame_skip):
                if repeat == self._frame_skip - 1 and self._is_max_pooled:
                    ale.getScreenGrayscale(self._previous_screen)
                # After the episode has ended, ALE ignores actions and returns no reward.
                reward += ale.act(self._actions[action])
                if self._on_frame:
                    self._on_frame(ale.getScreenRGB())
        return reward

    def _write_frame(self, frame: Pixels) -> None:
        self._ale.getScreenGrayscale(self._screen)
        if self._is_max_pooled:
            cv2.max(self._screen, self._previous_screen, self._screen)
            self._resize_by_area(self._screen, frame)
        else:
            resize_screen(self._screen, self._protocol, frame)


def resize_screen(screen: Pixels, protocol: AtariProtocol, frame: Pixels) -> None:
    """Write one grey `screen` into `frame`, for a protocol that does not max-pool."""
    if protocol.preprocessing == "subsample":
        cv2.resize(screen, FRAME_SHAPE, frame, interpolation=cv2.INTER_LINEAR)
    else:
        stretched = cv2.normalize(screen, np.empty_like(screen), 0, 255, cv2.NORM_MINMAX)
        resized = Image.fromarray(stretched).resize(FRAME_SHAPE, Image.Resampling.BILINEAR)
        frame[:] = np.asarray(resized)
