"""The agent learns Gymnasium envs with vector observations."""

import gymnasium
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import ugp
from tests.learners import make_pair, make_settings, run_agent, score, train
from tests.sample_envs import DoublePrecisionDictEnv, get_task_name
from ugp.config.task_selection import check_task_specs
from ugp.errors import BadInputError
from ugp.objectives.registry import build_agent
from ugp_envs.spec import TaskSpec


class ArgmaxEnv(gymnasium.Env):
    """One step: `reward` for the action, counted from 5, that indexes the largest value."""

    def __init__(self, size, reward):
        self.observation_space, self._reward = spaces.Box(900, 1100, (size,)), reward
        self.action_space = spaces.Discrete(size, start=5)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._values = self.np_random.uniform(900, 1100, self.observation_space.shape)
        return self._values, {}

    def step(self, action):
        return self._values, self._reward * (action - 5 == self._values.argmax()), True, False, {}


gymnasium.register("Argmax-v0", ArgmaxEnv, kwargs={"size": 2, "reward": 1e-4})
gymnasium.register("Dotted.Argmax-v0", ArgmaxEnv, kwargs={"size": 3, "reward": 1e4})


@given(order=st.permutations(["short", "long", "longer"]))
def test_a_vector_task_has_the_same_outputs_beside_wider_ones(order):
    specs = {"short": TaskSpec(2, 1), "long": TaskSpec(3, 4), "longer": TaskSpec(2, 9)}
    agent = build_agent(make_settings(tasks="Argmax-v0"), specs)
    observations = torch.randn(3, 5, 1, 9)
    together = agent(observations, order)
    for k, task in enumerate(order):
        alone = agent(observations[k : k + 1, ..., : specs[task].vector_size], [task])
        torch.testing.assert_close(together.values[k], alone.values[0])


def test_vectors_of_any_size_and_rewards_of_any_scale_are_learned_together():
    checkpoint = train(*make_pair(tasks=["Argmax-v0", "Dotted.Argmax-v0"], steps="12k")).checkpoint
    assert checkpoint.settings.trunk == "mlp"
    assert score(checkpoint, "Argmax-v0") > 0.8e-4, "random scores 0.5e-4"
    assert score(checkpoint, "Dotted.Argmax-v0") > 0.7e4, "random scores 0.33e4"


@pytest.mark.parametrize("name", ["TileGridEnv", "LargeTileGridEnv", "BoxedRewardEnv", "FlakyEnv"])
def test_an_awkward_env_is_learned(name):
    checkpoint = train(
        *make_pair(tasks=get_task_name(name), steps="4k", replay_steps=256, discount=0.5)
    ).checkpoint
    scores = [one.score for one in run_agent(checkpoint, get_task_name(name), 100) if not one.error]
    assert sum(scores) / len(scores) > 3.5, "random scores 2"


def test_act_accepts_the_observations_that_training_accepted(tmp_path):
    task, env = get_task_name("DoublePrecisionDictEnv"), DoublePrecisionDictEnv()
    train(*make_pair(tasks=task, steps="4k")).checkpoint.save(tmp_path / "agent")
    agent = ugp.load(tmp_path / "agent", seed=0)
    observations = [env.reset(seed=seed)[0] for seed in range(50)]
    assert observations[0] not in env.observation_space
    assert sum(agent.act(one) == one["bit"] for one in observations) > 42


def test_a_task_whose_spaces_have_changed_is_refused():
    with pytest.raises(
        BadInputError, match=r"now has 2 actions and a vector of 2 values, but .* of 4"
    ):
        check_task_specs({"Argmax-v0": TaskSpec(2, 4)})
