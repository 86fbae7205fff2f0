"""Small tasks with known optimal policies, for tests of the learning signal."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete
from torch import nn

from tests.learners import compute_probabilities
from ugp_envs.handler import Handler, Outcome
from ugp_envs.layout import MAX_VECTOR_SIZE


def get_task_name(definition):
    return f"{__name__}:{definition.__name__}"


class SignEnv(gymnasium.Env):
    """The observation is (±1, elapsed fraction). Action 1 is correct for +1, and 0 for −1."""

    observation_space, action_space = Box(-1, 1, (2,), np.float32), Discrete(2)
    length, ends_by_truncation = 5, False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        self.time += 1
        is_last = self.time == self.length
        reward = self.compute_reward(action == (self.sign > 0), is_last)
        truncated = is_last and self.ends_by_truncation
        return self.observe(), float(reward), is_last and not truncated, truncated, {}

    def observe(self):
        self.sign = self.np_random.choice([-1, 1])
        return np.float32([self.sign, self.time / self.length])

    def compute_reward(self, is_correct, is_last):
        return is_correct


class RewardAtTruncationEnv(SignEnv):
    ends_by_truncation = True

    def compute_reward(self, is_correct, is_last):
        return is_correct and is_last


class OutlierEnv(SignEnv):
    def compute_reward(self, is_correct, is_last):
        return -1e4 if self.np_random.random() < 5e-4 else is_correct


class SparseEnv(SignEnv):
    def compute_reward(self, is_correct, is_last):
        return is_correct and self.np_random.random() < 0.015


class TinyRewardEnv(SignEnv):
    def compute_reward(self, is_correct, is_last):
        return 1e-4 * is_correct


class HugeRewardEnv(SignEnv):
    def compute_reward(self, is_correct, is_last):
        return 1e4 * is_correct


class JackpotEnv(SignEnv):
    """The wrong action pays 1. The correct one pays 100 in 4% of the steps, so 4 on average."""

    def compute_reward(self, is_correct, is_last):
        return 100 * (self.np_random.random() < 0.04) if is_correct else 1


class RareJackpotEnv(SignEnv):
    """As `JackpotEnv`, with 1,000 in 0.4% of the steps, which is rare enough to be an outlier."""

    def compute_reward(self, is_correct, is_last):
        return 1000 * (self.np_random.random() < 0.004) if is_correct else 1


class ManyActionsEnv(SignEnv):
    action_space = Discrete(500)


def measure_accuracy(checkpoint, times=range(SignEnv.length)):
    """Return how often the likeliest action is correct, for an agent of one `SignEnv`."""
    observations = np.float32([[[sign, t / SignEnv.length]] for sign in (-1, 1) for t in times])
    actions = compute_probabilities(checkpoint, *checkpoint.specs, observations).argmax(-1)
    return np.mean(actions == (observations[:, 0, 0] > 0))


class ImageCounter(Handler):
    """Fills each frame with a distinct level. Env n is truncated every n + 1 steps."""

    action_count = 2

    def __init__(self, seeds):
        self.levels, self.times = 10 * np.arange(len(seeds)), np.zeros(len(seeds), int)

    def reset(self, env, frame):
        self.levels[env] += 100
        self.times[env], frame[:] = 0, self.levels[env] % 256

    def step(self, envs, actions, frames):
        self.levels[envs] += 1
        self.times[envs] += 1
        frames.T[:] = self.levels[envs] % 256
        return Outcome(np.ones(len(envs)), False, truncated=self.times[envs] > envs)


class VectorCounter(ImageCounter):
    vector_size = 3


class WideVectorCounter(ImageCounter):
    vector_size = 5


class Detour(Handler):
    """Episodes start in state 0, 1 or 2, and are truncated after one step.

    In state 0, action 0 pays 0.25 and leads to state 1, and action 1 pays 0 and leads to state 2.
    State 1 terminates with 0 and state 2 with 1, so only bootstrapping from the final observation
    shows that action 1 is better.
    """

    action_count, vector_size, max_steps = 2, 3, 1

    def __init__(self, seeds):
        self.rng, self.states = np.random.default_rng(seeds), np.zeros(len(seeds), int)

    def reset(self, env, frame):
        self.states[env] = self.rng.integers(3)
        frame[:] = np.eye(3)[self.states[env]]

    def step(self, envs, actions, frames):
        states, actions = self.states[envs], np.array(actions)
        frames[:] = np.eye(3)[1 + actions]
        return Outcome(np.where(states == 0, 0.25 * (1 - actions), states == 2), states != 0)


class Board(Handler):
    """The widest vector, sparsely set at random. The first 64 cells show the correct action."""

    action_count, vector_size = 2, MAX_VECTOR_SIZE

    def __init__(self, seeds):
        self.rng, self.cues = np.random.default_rng(seeds), np.zeros(len(seeds), int)

    def reset(self, env, frame):
        self.cues[env], frame[:] = self.rng.integers(2), 0
        frame[self.rng.integers(self.vector_size, size=2)] = 1
        frame[:64] = self.cues[env]

    def step(self, envs, actions, frames):
        return Outcome(self.cues[envs] == actions, True)


class VectorCue(Handler):
    """One step. The observation is noise, but for a prefix that shows the correct action."""

    action_count, vector_size, cue_length, is_inverted = 2, 8, 1, False

    def __init__(self, seeds):
        self.rng, self.cues = np.random.default_rng(seeds), np.zeros(len(seeds), int)

    def reset(self, env, frame):
        self.cues[env] = self.rng.integers(2)
        frame[:] = self.rng.integers(20, size=frame.shape)
        frame[: self.cue_length] = 200 * self.cues[env]

    def step(self, envs, actions, frames):
        return Outcome((self.cues[envs] == actions) != self.is_inverted, True)


class InvertedVectorCue(VectorCue):
    vector_size, is_inverted = 9, True


class ImageCue(VectorCue):
    vector_size, cue_length = 0, 42


class InvertedImageCue(ImageCue):
    is_inverted = True


class BatchNormTrunk(nn.Sequential):
    def __init__(self, shape):
        super().__init__(nn.Linear(*shape, 16), nn.BatchNorm1d(16))


class DropoutTrunk(nn.Sequential):
    def __init__(self, shape):
        super().__init__(nn.Linear(*shape, 16), nn.Dropout(0.5))
