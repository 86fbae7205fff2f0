"""RLlib's IMPALA on the paper's trunk, for throughput only."""

import sys
from typing import Any

import gymnasium
import numpy as np

from benchmarks.peers.atari_env import make_atari_env
from ugp.runtime.cluster import connect_cluster


def _make_env(config: dict[str, Any]) -> gymnasium.Env:
    return gymnasium.wrappers.TransformObservation(
        gymnasium.wrappers.FrameStackObservation(make_atari_env(**config), 4),
        lambda observation: np.moveaxis(observation, 0, -1).astype(np.float32) / 255,
        gymnasium.spaces.Box(0, 1, (84, 84, 4)),
    )


def main(mode: str, game: str, seed: str, directory: str) -> None:
    with connect_cluster() as capacity:
        from ray.rllib.algorithms.impala import IMPALAConfig
        from ray.tune import register_env

        register_env(game, _make_env)
        # The last filter covers the whole feature map, which makes it the shared dense layer.
        filters = [[16, 8, 4, "valid"], [32, 4, 2, "valid"], [256, 9, 1, "valid"]]
        config, env_config = IMPALAConfig(), {"name": game, "directory": directory}
        config.environment(game, env_config=env_config, clip_rewards=True)
        config.env_runners(
            num_env_runners=capacity.cores,
            num_envs_per_env_runner=16,
            num_cpus_per_env_runner=0,
            rollout_fragment_length=20,
        )
        config.learners(num_learners=0).training(train_batch_size_per_learner=320)
        config.rl_module(model_config={"conv_filters": filters, "vf_share_layers": True})
        algorithm = config.debugging(seed=int(seed)).build_algo()
        while True:
            algorithm.train()


if __name__ == "__main__":
    main(*sys.argv[1:])
