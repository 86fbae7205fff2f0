"""Gymnasium envs."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec

from ugp_envs.actions import adapt_action_space
from ugp_envs.episode_info import EpisodeInfo, find_score_key
from ugp_envs.errors import InvalidEnvOutputError
from ugp_envs.handler import DEFAULT_MAX_STEPS, VIDEO_FRAME_RATE, FrameCallback
from ugp_envs.observations import restore_reader
from ugp_envs.seeding import seed_global_generators
from ugp_envs.spec import TaskSpec

_DEFAULT_RENDER_FPS = 15


class GymEnv:
    """One env. With `on_frame`, it renders each step if it can, and `is_rendering` is then true."""

    def __init__(
        self,
        spec: EnvSpec,
        task_spec: TaskSpec,
        seed: int,
        *,
        on_frame: FrameCallback | None = None,
    ) -> None:
        self.next_seed: int | None = seed  # later episodes continue the first one's generator
        self._env = make_gym_env(spec, seed)
        can_render = "rgb_array" in self._env.metadata.get("render_modes", ())
        self._on_frame = on_frame if can_render else None
        self.is_rendering = self._on_frame is not None
        if self.is_rendering:
            self._env.close()
            self._env = _make_rendering_env(spec, seed)
        action_spec, self._convert_action = adapt_action_space(self._env.action_space)
        self._reader = restore_reader(self._env.observation_space, action_spec, task_spec)
        self.spec = self._reader.spec
        self.max_steps = find_time_limit(self._env) or DEFAULT_MAX_STEPS
        self.score_key = find_score_key(self._env)
        self._info = EpisodeInfo(self.score_key)

    def reset(self, frame: np.ndarray) -> None:
        seed, self.next_seed = self.next_seed, None
        if seed is not None:
            seed_global_generators(seed)
        self._info.reset()
        observation, info = self._env.reset(seed=seed)
        self._reader(observation, frame, info)

    def step(self, action: Any, frame: np.ndarray) -> tuple[float, bool, bool, bool]:
        result = self._env.step(self._convert_action(action))
        observation, reward, terminated, truncated, info = result
        self._info.update(info or {})
        self._reader(observation, frame, info)
        if self._on_frame:
            rendered: Any = self._env.render()
            if rendered.dtype.kind == "f":  # from 0 to 1, as MinAtar's
                rendered = (rendered * 255).round().astype(np.uint8)
            render_fps = self._env.metadata.get("render_fps") or _DEFAULT_RENDER_FPS
            for _ in range(max(1, round(VIDEO_FRAME_RATE / render_fps))):
                self._on_frame(rendered)
        return convert_reward(reward), bool(terminated), bool(truncated), False

    def get_episode_info(self) -> dict[str, float]:
        return self._info.get_numbers()

    def close(self) -> None:
        self._env.close()


def make_gym_env(spec: EnvSpec, seed: int, **kwargs: Any) -> gymnasium.Env:
    seed_global_generators(seed)
    return gymnasium.make(spec, disable_env_checker=True, **kwargs)


def _make_rendering_env(spec: EnvSpec, seed: int) -> gymnasium.Env:
    try:
        return make_gym_env(spec, seed, render_mode="rgb_array")
    except TypeError:  # a factory or constructor without a `render_mode` parameter
        env = make_gym_env(spec, seed)
        env.unwrapped.render_mode = "rgb_array"
        return env


def list_layers(env: gymnasium.Env) -> list[gymnasium.Env]:
    """Return the unwrapped env, and then its wrappers from the innermost."""
    return [*(list_layers(env.env) if isinstance(env, gymnasium.Wrapper) else ()), env]


def find_time_limit(env: gymnasium.Env) -> int | None:
    """Return the longest `TimeLimit` on `env`, including one that its factory applied."""
    limits = (one for one in list_layers(env) if isinstance(one, gymnasium.wrappers.TimeLimit))
    return max((limit._max_episode_steps for limit in limits), default=None)


def convert_reward(reward: Any) -> float:
    """Return a scalar, or an array with one element, as a float."""
    try:
        return float(reward.item() if isinstance(reward, np.ndarray) else reward)
    except (TypeError, ValueError):
        raise InvalidEnvOutputError(f"the reward is {reward!r:.80}, not one number") from None


def get_registered_ids() -> dict[str, str]:
    """Map lower-case spellings to ids. An id without its version maps to the newest version.

    ALE's ids are excluded, because they would bypass the run's protocol.
    """
    specs = [spec for spec in gymnasium.registry.values() if "ale_py" not in str(spec.entry_point)]
    specs.sort(key=lambda spec: spec.version or 0)
    unversioned = {spec.id.removesuffix(f"-v{spec.version}").lower(): spec.id for spec in specs}
    return unversioned | {spec.id.lower(): spec.id for spec in specs}
