"""Sample Factory: one pass for throughput, its Atari example's settings, or a short run's."""

import functools
import os
import sys
from typing import Any

import gymnasium
from sample_factory.envs import env_wrappers
from sample_factory.envs.env_utils import register_env
from sample_factory.train import run_rl
from sf_examples.atari.train_atari import parse_atari_args

from benchmarks.peers.atari_env import make_atari_env

# `convnet_impala` is Sample Factory's name for 16 filters of 8×8 and 32 of 4×4.
_SMALL_TRUNK_FLAGS = f"""
    --encoder_conv_architecture=convnet_impala --encoder_conv_mlp_layers=256 --async_rl=True
    --num_workers={os.cpu_count()} --worker_num_splits=2
    --decorrelate_envs_on_one_worker=False --decorrelate_experience_max_seconds=0
"""
_FLAGS_BY_MODE = {
    "throughput": f"""{_SMALL_TRUNK_FLAGS} --num_envs_per_worker=16 --rollout=20 --batch_size=320
        --num_epochs=1 --num_batches_per_epoch=1 --normalize_input=False""",
    "short": f"""{_SMALL_TRUNK_FLAGS} --num_envs_per_worker=8 --rollout=32 --batch_size=128
        --num_epochs=3 --learning_rate=7e-4 --lr_schedule=constant --ppo_clip_ratio=0.2
        --gae_lambda=0.9""",
    "score": "",
}


def _make_env(game: str, directory: str, *_: Any, **__: Any) -> gymnasium.Env:
    env = env_wrappers.EpisodicLifeEnv(make_atari_env(game, directory))
    env = env_wrappers.ClipRewardEnv(env_wrappers.FireResetEnv(env))
    return env_wrappers.NumpyObsWrapper(gymnasium.wrappers.FrameStack(env, 4))


def main(mode: str, game: str, seed: str, directory: str) -> None:
    register_env(game, functools.partial(_make_env, game, directory))
    flags = [f"--env={game}", f"--seed={seed}", f"--train_dir={directory}", "--device=cpu"]
    run_rl(parse_atari_args(flags + _FLAGS_BY_MODE[mode].split()))


if __name__ == "__main__":
    main(*sys.argv[1:])
