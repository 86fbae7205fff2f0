"""Small tasks with every kind of space. Each pays 1 for a correct answer to a random cue."""

from typing import ClassVar

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple


def get_task_name(definition):
    return f"{__name__}:{definition.__name__}"


class CueEnv(gymnasium.Env):
    """Four steps. The optimal score is 4, and that of the best constant action is at most 2."""

    observation_space, action_space = Discrete(2), Discrete(2)
    length, ends_by_truncation = 4, False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.cue = 0, int(self.np_random.integers(2))
        return self.observe(), self.get_info()

    def step(self, action):
        assert action in self.action_space, action
        reward, self.time = float(self.compute_reward(action)), self.time + 1
        self.cue = self.draw_cue()
        is_last = self.time == self.length
        truncated = is_last and self.ends_by_truncation
        return self.observe(), reward, is_last and not truncated, truncated, self.get_info()

    def draw_cue(self):
        return int(self.np_random.integers(2))

    def observe(self):
        return self.cue

    def get_info(self):
        return {}

    def compute_reward(self, action):
        return action == self.cue


def draw_colour(cue, side):
    """Return a red or a green picture. Both have the same luminance."""
    return np.full((side, side, 3), [(196, 0, 0), (0, 100, 0)][cue], np.uint8)


class ColourEnv(CueEnv):
    observation_space = Box(0, 255, (32, 32, 3), np.uint8)

    def observe(self):
        return draw_colour(self.cue, 32)


class NightfallEnv(CueEnv):
    """Every episode's frame turns from white to grey at the same step."""

    observation_space, length = Box(0, 255, (84, 84), np.uint8), 10_000

    def observe(self):
        return np.full((84, 84), 255 if self.time < 400 else 100, np.uint8)


class StackedFramesEnv(CueEnv):
    """The cue is the order of two frames, which averaging them would lose."""

    observation_space = Box(0, 255, (4, 32, 32), np.uint8)

    def observe(self):
        frames = np.zeros((4, 32, 32), np.uint8)
        frames[self.cue] = 200
        return frames


class PictureAndVectorEnv(CueEnv):
    """The cue is the exclusive or of the picture's colour and the vector's sign."""

    observation_space = Tuple([Box(-1, 1, (1,)), Box(0, 255, (32, 32, 3), np.uint8)])

    def observe(self):
        bit = int(self.np_random.integers(2))
        return np.float32([bit - 0.5]), draw_colour(self.cue ^ bit, 32)


class GridEnv(CueEnv):
    """One cell at a random position has id 5 or 21, which differ in the fifth bit only."""

    observation_space = Box(0, 255, (5, 5), np.uint8)

    def observe(self):
        grid = np.ones((5, 5), np.uint8)
        grid.flat[self.np_random.integers(25)] = 5 + 16 * self.cue
        return grid


class MissionEnv(CueEnv):
    """The two missions have the same words."""

    observation_space = Dict(mission=Text(40), board=Box(0, 1, (2, 5, 5), np.bool_))
    missions: ClassVar = ["put the key next to the ball", "put the ball next to the key"]

    def observe(self):
        return {"mission": self.missions[self.cue], "board": np.zeros((2, 5, 5), np.bool_)}


class ObservationMaskEnv(CueEnv):
    """A random one of actions 2 and 3 is masked, and raises."""

    observation_space = Dict(observation=Discrete(2), action_mask=MultiBinary(4))
    action_space = Discrete(4)

    def draw_mask(self):
        self.mask = np.int8([1, 1, *self.np_random.permutation(2)])
        return self.mask

    def observe(self):
        return {"observation": self.cue, "action_mask": self.draw_mask()}

    def compute_reward(self, action):
        assert self.mask[action]
        return action == self.cue


class InfoMaskEnv(ObservationMaskEnv):
    observation_space = Discrete(2)

    def observe(self):
        return self.cue

    def get_info(self):
        return {"action_mask": self.draw_mask()}


class MultiDiscreteEnv(CueEnv):
    action_space = MultiDiscrete([3, 2], start=[1, -1])

    def compute_reward(self, action):
        return action.tolist() == [1 + 2 * self.cue, -self.cue]


class MultiBinaryEnv(CueEnv):
    action_space = MultiBinary(3)

    def compute_reward(self, action):
        return action.tolist() == [self.cue, 1 - self.cue, 1]


class BoxEnv(CueEnv):
    """The reward falls from 1 to 0 within 4 of the target, in a range of 10 to 20."""

    action_space, ends_by_truncation = Box(10, 20, (1, 2)), True

    def compute_reward(self, action):
        return max(0, 1 - abs(action - (13 + 4 * self.cue)).mean() / 4)


class NarrowBoxEnv(BoxEnv):
    observation_space, action_space = Box(0, 1, (3,)), Box(10, 20, (1,))

    def observe(self):
        return np.float32([0, self.cue, 0])


class UnboundedBoxEnv(BoxEnv):
    action_space = Box(-np.inf, np.inf, (1,))


class ColourBoxEnv(ColourEnv):
    action_space = Box(-1, 1, (1,))

    def compute_reward(self, action):
        return (action[0] > 0) == self.cue


class MemoryEnv(CueEnv):
    """The cue is constant within an episode, and shown only at its first step."""

    observation_space, length, ends_by_truncation = Discrete(3), 5, True

    def draw_cue(self):
        return self.cue

    def observe(self):
        return 2 if self.time else self.cue

    def compute_reward(self, action):
        return self.time > 0 and action == self.cue


class InvertedMemoryEnv(MemoryEnv):
    def compute_reward(self, action):
        return super().compute_reward(1 - action)


class InvertedBoxEnv(BoxEnv):
    def compute_reward(self, action):
        return super().compute_reward(30 - action)
