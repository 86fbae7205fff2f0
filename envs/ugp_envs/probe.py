"""Running a Gymnasium env briefly, to validate it and choose its preprocessing."""

import copy
import random
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any

import cloudpickle
import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.utils.env_checker import data_equivalence

from ugp_envs.actions import ActionConverter, adapt_action_space, select_by_weight
from ugp_envs.errors import InvalidEnvOutputError
from ugp_envs.gym import convert_reward, list_layers, make_gym_env
from ugp_envs.layout import MASK_KEYS, find_mask
from ugp_envs.observations import FlatReader, Reader, detect_reader, read_mask, restore_reader
from ugp_envs.padding import unpad_action
from ugp_envs.seeding import seed_global_generators, snapshot_global_generators
from ugp_envs.spec import TaskSpec

_MAX_STEPS, _MAX_SECONDS = 32, 1.0
_MAX_ATTEMPTS = 3
_NORMALIZERS = (gymnasium.wrappers.NormalizeObservation, gymnasium.wrappers.NormalizeReward)
_GENERATOR_TYPES = (np.random.Generator, np.random.RandomState, random.Random)


@dataclass(frozen=True, kw_only=True)
class TaskInspection:
    """What a probe found. Only a Gymnasium env has an `observation_space` and a `reader`."""

    spec: TaskSpec
    observation_space: gymnasium.Space | None = None
    reader: Reader | None = None
    convert_action: ActionConverter = int
    construction_seconds: float = 0.0
    uses_global_generators: bool = False
    stateful_wrapper: str | None = None  # the class whose output depends on earlier episodes

    def pad_to(self, padded: TaskSpec) -> "TaskInspection":
        """Return this for the spaces `padded`, unless the env's spaces are no longer its own."""
        if self.spec != padded.unpadded:
            return self
        return replace(
            self,
            spec=padded,
            convert_action=lambda action: self.convert_action(unpad_action(padded, action)),
        )


def probe_gym_env(env_spec: EnvSpec, layout: TaskSpec | str) -> TaskInspection:
    """Validate the first steps of an env.

    `layout` is a stored agent's spec, or a value of the `observations` setting, under which the
    reader is chosen from those steps.
    """
    start = time.monotonic()
    with make_gym_env(env_spec, 0) as env:
        construction_seconds, space = time.monotonic() - start, env.observation_space
        action_spec, convert_action = adapt_action_space(env.action_space)

        def build_reader(samples: Sequence[Any] = (), has_mask: bool = False) -> Reader:
            if isinstance(layout, TaskSpec):
                return restore_reader(space, action_spec, layout)
            return detect_reader(space, action_spec, layout, samples, has_mask=has_mask)

        build_reader()  # raises before any step
        recorders = [_ObservationRecorder(layer) for layer in list_layers(env)]
        seed, rewards = _run_with_retries(env, recorders)
        final_snapshot = snapshot_global_generators()
        seed_global_generators(seed)
        uses_global_generators = final_snapshot != snapshot_global_generators()
        observations, masks = recorders[-1].observations, recorders[-1].masks
        stateful_wrapper = _find_stateful_wrapper(env, recorders, seed, len(rewards))
    has_mask = any(mask is not None for mask in masks) and not action_spec.is_continuous
    reader = build_reader(observations, has_mask)
    spec = reader.spec
    frames = spec.allocate_observations(len(observations))[:, -1]
    for observation, frame, mask in zip(observations, frames, masks, strict=True):
        reader(observation, frame, {MASK_KEYS[0]: mask})
    for field, values in (("observation", frames), ("reward", np.array(rewards))):
        if not (is_finite := np.isfinite(values)).all():
            raise InvalidEnvOutputError(f"the {field} is {values[~is_finite][0]}")
    if isinstance(reader, FlatReader):
        reader.check_precision(observations)
    return TaskInspection(
        spec=spec,
        observation_space=space,
        reader=reader,
        convert_action=convert_action,
        construction_seconds=construction_seconds,
        uses_global_generators=uses_global_generators,
        stateful_wrapper=stateful_wrapper,
    )


class _ObservationRecorder:
    """Records what `reset` and `step` of one wrapper, or of the unwrapped env, return."""

    def __init__(self, layer: gymnasium.Env) -> None:
        self.layer, self.observations, self.masks = layer, list[Any](), list[Any]()
        for name in ("reset", "step"):
            setattr(layer, name, self._wrap(getattr(layer, name)))

    def _wrap(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def record(*args: Any, **kwargs: Any) -> Any:
            result = method(*args, **kwargs)
            self.observations.append(copy.deepcopy(result[0]))
            self.masks.append(copy.deepcopy(find_mask(result[0], result[-1])))
            return result

        return record


def _run_with_retries(
    env: gymnasium.Env, recorders: list[_ObservationRecorder]
) -> tuple[int, list[float]]:
    """Return the seed and rewards of the first attempt that completes a step."""
    for seed in range(_MAX_ATTEMPTS):
        rewards: list[float] = []
        try:
            _run_steps(env, recorders, seed, rewards, _MAX_STEPS, _MAX_SECONDS)
        except InvalidEnvOutputError:
            raise
        except Exception:  # training rebuilds an env that raises now and then
            if not rewards and seed == _MAX_ATTEMPTS - 1:
                raise
        if rewards:
            break
    return seed, rewards


def _run_steps(
    env: gymnasium.Env,
    recorders: list[_ObservationRecorder],
    seed: int,
    rewards: list[float],
    step_count: int,
    timeout: float = np.inf,
) -> None:
    """Take seeded random actions, and append to `rewards`."""
    for recorder in recorders:
        recorder.observations, recorder.masks = [], []
    seed_global_generators(seed)
    env.reset(seed=seed)
    spec, convert_action = adapt_action_space(env.action_space)
    deadline = time.monotonic() + timeout
    noises = np.random.default_rng(seed).random((_MAX_STEPS, 1, *spec.action_shape))
    noises[0] = 0.5 * spec.is_continuous  # the first action is the least likely to be invalid
    for noise in noises:
        actions = 2 * noise - 1
        if not spec.is_continuous:
            weights = np.ones(spec.action_count, np.bool_)
            with suppress(InvalidEnvOutputError):  # reported by a reader that uses masks
                weights = read_mask(recorders[-1].masks[-1], spec)
            actions = select_by_weight(spec, weights[None], noise)
        _, reward, terminated, truncated, _ = env.step(convert_action(actions.tolist()[0]))
        rewards.append(convert_reward(reward))
        if len(rewards) >= step_count or time.monotonic() > deadline:
            return
        if terminated or truncated:
            env.reset()


def _find_stateful_wrapper(
    env: gymnasium.Env, recorders: list[_ObservationRecorder], seed: int, step_count: int
) -> str | None:
    """Replay the steps, and name the first wrapper that turns equal inputs into other outputs.

    A wrapper that has a random generator, or whose attributes do not change, only adds noise.
    """
    for layer in list_layers(env):
        if isinstance(layer, _NORMALIZERS) and layer.update_running_mean:
            return type(layer).__name__
    first_pass = [(one.observations, _serialize_state(one.layer)) for one in recorders]
    try:
        _run_steps(env, recorders, seed, [], step_count)
    except Exception:
        return None
    for recorder, (expected, state) in zip(recorders, first_pass, strict=True):
        pairs = zip(recorder.observations, expected, strict=False)
        if not all(data_equivalence(one, other, exact=True) for one, other in pairs):
            layer = recorder.layer
            is_random = any(isinstance(one, _GENERATOR_TYPES) for one in vars(layer).values())
            is_stateless = state is not None and state == _serialize_state(layer)
            is_noise = is_random or is_stateless or layer is env.unwrapped
            return None if is_noise else type(layer).__name__
    return None


def _serialize_state(layer: gymnasium.Env) -> bytes | None:
    """Return a wrapper's own attributes as bytes, or None if they cannot be pickled."""
    if not isinstance(layer, gymnasium.Wrapper):
        return None
    ignored = (gymnasium.Env, gymnasium.Space, FunctionType)
    try:
        return cloudpickle.dumps([v for v in vars(layer).values() if not isinstance(v, ignored)])
    except Exception:
        return None
