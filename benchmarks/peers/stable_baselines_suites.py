"""Stable-Baselines3 outside Atari, at the settings of its RL Zoo for the nearest task.

MiniGrid has the Zoo's MiniGrid PPO, POPGym its recurrent PPO for CartPoleNoVel, MinAtar its Atari
PPO with an MLP, and MuJoCo its PPO or its SAC. The Zoo has no entry for the toy-text tasks and
Meta-World, which get the defaults. Each uses one thread, since its networks are small.
"""

import functools
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from sb3_contrib import RecurrentPPO
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

_TOTAL_STEPS = 10_000_000
_RECURRENT_STEPS = 500_000  # the length of its linear schedules, about 15 minutes
_DEFAULT_MAX_STEPS = 27_000
_MUJOCO_PPO: dict[str, dict[str, Any]] = {
    "HalfCheetah-v5": {
        "batch_size": 64,
        "gamma": 0.98,
        "learning_rate": 2.0633e-5,
        "ent_coef": 4.01762e-4,
        "clip_range": 0.1,
        "n_epochs": 20,
        "gae_lambda": 0.92,
        "max_grad_norm": 0.8,
        "vf_coef": 0.58096,
    },
    "Hopper-v5": {
        "batch_size": 32,
        "gamma": 0.999,
        "learning_rate": 9.80828e-5,
        "ent_coef": 2.29519e-3,
        "n_epochs": 5,
        "gae_lambda": 0.99,
        "max_grad_norm": 0.7,
        "vf_coef": 0.835671,
    },
}


class _ScoreLogger(gymnasium.wrappers.RecordEpisodeStatistics):
    def __init__(self, env: gymnasium.Env, directory: str) -> None:
        super().__init__(env)
        self._file = Path(directory, "episodes.csv").open("a", buffering=1)  # noqa: SIM115
        self._success = 0.0

    def step(self, action: Any) -> Any:
        outcome = super().step(action)
        info = outcome[-1]
        self._success = max(self._success, info.get("success", 0))
        if episode := info.get("episode"):
            self._file.write(f",,,{self._success if 'success' in info else episode['r']},\n")
            self._success = 0.0
        return outcome


def _make_env(task: str, directory: str) -> gymnasium.Env:
    if task.startswith("MiniGrid"):
        env = import_module("minigrid.wrappers").FlatObsWrapper(gymnasium.make(task))
    else:
        max_steps = gymnasium.spec(task).max_episode_steps or _DEFAULT_MAX_STEPS
        env = gymnasium.make(task, max_episode_steps=max_steps)
    if task.startswith(("MinAtar", "popgym")):
        env = gymnasium.wrappers.FlattenObservation(env)
    if task.startswith(("MiniGrid", "popgym")):
        # The rollout buffer has the space's dtype, and integers would truncate normalized values.
        env = gymnasium.wrappers.DtypeObservation(env, np.float32)
    return _ScoreLogger(env, directory)


def main(algorithm: str, task: str, seed: str, directory: str) -> None:
    torch.set_num_threads(1)
    make_env = functools.partial(_make_env, task, directory)
    total_steps = _TOTAL_STEPS
    if task.startswith("Meta-World"):
        import_module("ugp")  # which puts the checkout's `ugp_envs` on the path
        import_module("ugp_envs.metaworld_tasks").register_tasks()
    if task.startswith("MiniGrid"):
        envs = VecNormalize(DummyVecEnv([make_env] * 8))
        model: Any = PPO("MlpPolicy", envs, n_steps=128, learning_rate=2.5e-4, seed=int(seed))
    elif task.startswith("MinAtar"):
        import_module("minatar.gym").register_envs()
        model = PPO(
            "MlpPolicy",
            DummyVecEnv([make_env] * 8),
            n_steps=128,
            n_epochs=4,
            batch_size=256,
            learning_rate=lambda remaining: 2.5e-4 * remaining,
            clip_range=lambda remaining: 0.1 * remaining,
            ent_coef=0.01,
            seed=int(seed),
        )
    elif task.startswith("popgym"):
        import_module("popgym")
        total_steps = _RECURRENT_STEPS
        policy = {"ortho_init": False, "activation_fn": torch.nn.ReLU, "lstm_hidden_size": 64}
        model = RecurrentPPO(
            "MlpLstmPolicy",
            VecNormalize(DummyVecEnv([make_env] * 8), gamma=0.98),
            n_steps=32,
            batch_size=256,
            gae_lambda=0.8,
            gamma=0.98,
            n_epochs=20,
            learning_rate=lambda remaining: 1e-3 * remaining,
            clip_range=lambda remaining: 0.2 * remaining,
            policy_kwargs=policy | {"net_arch": {"pi": [64], "vf": [64]}},
            seed=int(seed),
        )
    elif algorithm == "sac":
        model = SAC("MlpPolicy", make_env(), learning_starts=10_000, seed=int(seed))
    elif tuned := _MUJOCO_PPO.get(task):
        policy = {"ortho_init": False, "activation_fn": torch.nn.ReLU, "log_std_init": -2}
        model = PPO(
            "MlpPolicy",
            VecNormalize(DummyVecEnv([make_env]), gamma=tuned["gamma"]),
            n_steps=512,
            policy_kwargs=policy | {"net_arch": {"pi": [256, 256], "vf": [256, 256]}},
            seed=int(seed),
            **tuned,
        )
    elif task.startswith("Meta-World"):
        model = PPO("MlpPolicy", VecNormalize(DummyVecEnv([make_env])), seed=int(seed))
    else:
        model = PPO("MlpPolicy", make_env(), seed=int(seed))
    model.learn(total_steps)


if __name__ == "__main__":
    main(*sys.argv[1:])
