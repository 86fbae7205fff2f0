"""Every ALE game goes through the collector and the learner."""

import numpy as np

from tests.learners import make_pair, train
from ugp_envs.atari import get_atari_roms


def test_every_game_trains():
    for games in np.array_split(list(get_atari_roms()), 8):
        options = {"envs": len(games), "rollout_length": 8, "batch_size": 8, "reuse": 1}
        collector, learner = make_pair(tasks=games.tolist(), steps=4 * 8 * len(games), **options)
        checkpoint = train(collector, learner).checkpoint
        assert checkpoint.counters.updates == 4
        for game in games:
            assert (
                checkpoint.optimiser[f"heads.{game}.policy.weight/square"].any()
                or game == "TicTacToe3D"
            ), game
