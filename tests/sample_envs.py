"""Small Gymnasium envs with known optimal returns, each with one awkward property."""

import os
import random
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

import ugp


def get_task_name(name):
    return f"{__name__}:{name}"


class BitEnv(gymnasium.Env):
    """Rewards 1 for repeating the observed bit. Over 4 steps, random scores 2 and optimal 4."""

    observation_space = Box(0, 1, (1,))
    action_space = Discrete(2)
    episode_length = 4

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = self.match_count = 0
        self.bit = self.sample_bit()
        return self.observe(), {}

    def step(self, action):
        is_match = action == self.bit
        self.step_count, self.match_count = self.step_count + 1, self.match_count + is_match
        reward, self.bit = self.compute_reward(is_match), self.sample_bit()
        return self.observe(), reward, self.step_count == self.episode_length, False, {}

    def sample_bit(self):
        return int(self.np_random.integers(2))

    def observe(self):
        return np.float32([self.bit])

    def compute_reward(self, is_match):
        return float(is_match)


class FlippedBitEnv(BitEnv):
    def compute_reward(self, is_match):
        return float(not is_match)


class ReportingEnv(BitEnv):
    """Its `info` has the return so far, a `success` at the first step only, and a string."""

    def step(self, action):
        info = {"success": self.step_count == 0, "name": "bit"}
        return *super().step(action)[:4], info | {"total": self.match_count}


class FinalRewardEnv(BitEnv):
    """Only the last step is rewarded, with the percentage of matches."""

    episode_length = 2100

    def compute_reward(self, is_match):
        return 100 * self.match_count / self.step_count * (self.step_count == self.episode_length)


class VeryLongEnv(FinalRewardEnv):
    episode_length = 27_100


class NoiseEnv(BitEnv):
    def compute_reward(self, is_match):
        return self.np_random.normal()


class GlobalGeneratorEnv(BitEnv):
    def sample_bit(self):
        return random.getrandbits(1)

    def compute_reward(self, is_match):
        return is_match + np.random.normal()


class FlakyEnv(BitEnv):
    failure_probability = 0.03

    def compute_reward(self, is_match):
        if self.np_random.random() < self.failure_probability:
            raise RuntimeError("the simulator crashed")
        return float(is_match)


class BrokenEnv(FlakyEnv):
    """Never completes an episode."""

    def compute_reward(self, is_match):
        if self.step_count == 3:
            raise RuntimeError("the simulator crashed")
        return 0.0


class LateNanRewardEnv(BitEnv):
    """Its NaN comes after the steps that a probe takes."""

    episode_length = 50

    def compute_reward(self, is_match):
        return np.nan if self.step_count == 40 else 0.0


class LateInfiniteObservationEnv(BitEnv):
    episode_length = 50

    def observe(self):
        return np.float32([np.inf if self.step_count == 40 else self.bit])


class EarlyNanObservationEnv(BitEnv):
    def observe(self):
        return np.float32([np.nan if self.step_count == 2 else self.bit])


class BoxedRewardEnv(BitEnv):
    def compute_reward(self, is_match):
        return np.array([[float(is_match)]])


class TwoRewardsEnv(BitEnv):
    def compute_reward(self, is_match):
        return np.zeros(2)


class TileGridEnv(BitEnv):
    """Two tile ids whose RGB luminance is equal mark the bit."""

    observation_space = Box(0, 255, (5, 5, 3), np.uint8)

    def observe(self):
        grid = np.zeros(self.observation_space.shape, np.uint8)
        grid[2, 2] = (2, 0, 0) if self.bit else (0, 1, 0)
        return grid


class LargeTileGridEnv(TileGridEnv):
    observation_space = Box(0, 255, (40, 40, 3), np.uint8)


class UnscaledPictureEnv(BitEnv):
    observation_space = Box(0, 255, (48, 48, 3), np.uint8)

    def observe(self):
        return np.full((48, 48, 3), 0.25 + self.bit / 2, np.float32)


class DoublePrecisionDictEnv(BitEnv):
    observation_space = Dict(noise=Box(0, 1, (3,), np.float32), bit=Discrete(2))

    def observe(self):
        return {"noise": self.np_random.random(3), "bit": self.bit}


class SingletonEnv(BitEnv):
    instance_count = 0

    def __init__(self):
        if SingletonEnv.instance_count:
            raise RuntimeError("one instance per process")
        SingletonEnv.instance_count += 1

    def close(self):
        SingletonEnv.instance_count = 0


class BannerEnv(BitEnv):
    def __init__(self):
        os.write(1, b"native banner\n")
        print("Python banner")


class HangingEnv(BitEnv):
    """In a Ray worker, blocks once if the file that $HANG_TRIGGER names exists."""

    def reset(self, **options):
        trigger = Path(os.environ["HANG_TRIGGER"])
        if "RAY_RAYLET_PID" in os.environ and trigger.exists():
            trigger.unlink()
            time.sleep(3600)
        return super().reset(**options)


class FlakyHandler(ugp.Handler):
    """Raises on the third step of its life, if its first seed is even."""

    action_count, vector_size = 2, 1

    def __init__(self, seeds):
        self.steps_left = 3 if seeds[0] % 2 == 0 else np.inf

    def reset(self, env, frame):
        frame[:] = 7

    def step(self, envs, actions, frames):
        self.steps_left -= 1
        frames[:] = 1 / self.steps_left
        return ugp.Outcome(1, False)


class RunningMaximum(gymnasium.ObservationWrapper):
    """Divides by a statistic of all earlier episodes."""

    maximum = 1

    def observation(self, observation):
        self.maximum += observation.max()
        return observation / self.maximum


class AddNoise(gymnasium.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.generator = np.random.default_rng(0)

    def observation(self, observation):
        return observation + self.generator.normal(scale=0.01)


def make_plain_cart_pole():
    return gymnasium.make("CartPole-v1").unwrapped


WRAPPERS = {
    "NormalizeObservation": gymnasium.wrappers.NormalizeObservation,
    "NormalizeReward": gymnasium.wrappers.NormalizeReward,
    "RunningMaximum": RunningMaximum,
    "AddNoise": AddNoise,
    "UnseededNoise": lambda env: gymnasium.wrappers.TransformObservation(
        env, lambda observation: observation + np.random.default_rng().normal(), None
    ),
    "FrameStack": lambda env: gymnasium.wrappers.FrameStackObservation(env, 3),
}
for wrapper_name, wrapper in WRAPPERS.items():
    gymnasium.register(f"{wrapper_name}Bit-v0", lambda wrapper=wrapper: wrapper(BitEnv()))
gymnasium.register("PlainCartPole-v0", make_plain_cart_pole, max_episode_steps=30)
gymnasium.register("VeryLongWithLimit-v0", VeryLongEnv, max_episode_steps=28_000)
