"""Stable-Baselines3: A2C for throughput, PPO at its RL Zoo's settings, or PPO for a short run."""

import functools
import sys

import gymnasium
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.atari_wrappers import ClipRewardEnv, EpisodicLifeEnv, FireResetEnv
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv
from torch import Tensor, nn

from benchmarks.peers.atari_env import make_atari_env

_TOTAL_STEPS = 10_000_000


class _PaperTrunk(BaseFeaturesExtractor):
    def __init__(self, space: gymnasium.Space) -> None:
        super().__init__(space, 256)
        self.layers = nn.Sequential(
            *(nn.Conv2d(4, 16, 8, 4), nn.ReLU(), nn.Conv2d(16, 32, 4, 2), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(32 * 9 * 9, 256), nn.ReLU()),
        )

    def forward(self, observations: Tensor) -> Tensor:
        return self.layers(observations)


def _make_env(game: str, directory: str) -> gymnasium.Env:
    env = FireResetEnv(EpisodicLifeEnv(make_atari_env(game, directory)))
    return gymnasium.wrappers.FrameStackObservation(ClipRewardEnv(env), 4)


def main(mode: str, game: str, seed: str, directory: str) -> None:
    make_env = functools.partial(_make_env, game, directory)
    if mode == "throughput":
        model = A2C(
            "CnnPolicy",
            SubprocVecEnv([make_env] * 32, "fork"),
            n_steps=10,
            policy_kwargs={"features_extractor_class": _PaperTrunk},
            seed=int(seed),
        )
    elif mode == "short":
        model = PPO(
            "CnnPolicy",
            DummyVecEnv([make_env] * 16),
            n_steps=32,
            n_epochs=3,
            batch_size=128,
            learning_rate=7e-4,
            clip_range=0.2,
            gae_lambda=0.9,
            ent_coef=0.01,
            policy_kwargs={"features_extractor_class": _PaperTrunk},
            seed=int(seed),
        )
    else:
        model = PPO(
            "CnnPolicy",
            DummyVecEnv([make_env] * 8),
            n_steps=128,
            n_epochs=4,
            batch_size=256,
            learning_rate=lambda remaining: 2.5e-4 * remaining,
            clip_range=lambda remaining: 0.1 * remaining,
            vf_coef=0.5,
            ent_coef=0.01,
            seed=int(seed),
        )
    model.learn(_TOTAL_STEPS)


if __name__ == "__main__":
    main(*sys.argv[1:])
