"""`--synchronous true` on real Ray, and the central predictor with a core."""

from statistics import fmean

import numpy as np
import pytest

import ugp
from tests import runs
from tests.space_envs import BoxEnv, MemoryEnv
from ugp.storage.run_directory import load_agent_checkpoint


@pytest.mark.usefixtures("ray_session")
class TestOnOneCluster:
    def test_a_seed_gives_identical_runs_with_two_actors(self, tmp_path):
        options = {"synchronous": True, "actors": 2, "steps": "3k", "seed": 4, "device": "cpu"}
        paths = [ugp.train(BoxEnv, run_dir=tmp_path / name, **options).path for name in "ab"]
        first, second = map(load_agent_checkpoint, paths)
        np.testing.assert_equal(first.agent, second.agent)
        episodes = [[(e["step"], e["score"]) for e in runs.read_episodes(path)] for path in paths]
        assert episodes[0] == episodes[1] and len(episodes[0]) > 500

    def test_a_central_predictor_carries_the_recurrent_states(self, tmp_path):
        options = {"replay_steps": 256, "batch_size": 128, "discount": 0.5, "steps": "10k"}
        result = ugp.train(MemoryEnv, run_dir=tmp_path, core="gru", predictor="central", **options)
        scores = [float(episode["score"]) for episode in runs.read_episodes(result.path)]
        assert fmean(scores[-200:]) > 3, "a policy without memory scores 2"
