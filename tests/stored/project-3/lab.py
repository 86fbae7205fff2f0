import gymnasium
import numpy as np


class SideEnv(gymnasium.Env):
    """One step, which pays for the action that equals the observed side."""

    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side = int(self.np_random.integers(2))
        return self.observe(), {}

    def step(self, action):
        return self.observe(), float(action == self.side), True, False, {}

    def observe(self):
        return np.float32([self.side])


class BoardEnv(SideEnv):
    observation_space = gymnasium.spaces.Box(0, 1, (4, 4, 2), bool)

    def observe(self):
        board = np.zeros((4, 4, 2), bool)
        board[:, :, self.side] = True
        return board
