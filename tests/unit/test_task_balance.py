"""The weights that balance the tasks' gradients."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.learners import make_pair, make_settings, train
from tests.runs import STORED
from ugp.learning.task_balance import TaskBalancer
from ugp.storage.run_directory import load_agent_checkpoint

VECTOR_TASKS = {"tasks": ["CartPole-v1", "Acrobot-v1"], "balance_tasks": True, "batch_size": 64}


def fit_weights(scales):
    """Return the weights after three updates, in which task k's gradient is ±`scales[k]`."""
    balancer = TaskBalancer(len(scales), torch.device("cpu"))
    for _ in range(3):
        weights = balancer.compute_weights()
        rows = (torch.tensor(scales) * weights).repeat_interleave(5)
        balancer.add_gradient(rows[:, None] * torch.tensor([1.0, -1.0]), weights)
    return balancer.compute_weights().numpy()


@given(st.lists(st.floats(0.1, 2), min_size=2, max_size=8), st.sampled_from([1e-8, 1, 1e3]))
def test_each_task_gets_the_mean_gradient(scales, unit):
    weighted = fit_weights([unit * scale for scale in scales]) * scales
    np.testing.assert_allclose(weighted, np.mean(scales), rtol=1e-4)


@pytest.mark.parametrize(
    ("scales", "expected"), [([1.0, 3.0], [2, 2 / 3]), ([0.0, 1.0], [30, 0.5]), ([0.0] * 2, [1, 1])]
)
def test_weights_are_bounded(scales, expected):
    np.testing.assert_allclose(fit_weights(scales), expected, rtol=1e-5)


def test_a_tasks_loss_scale_does_not_change_its_share_of_the_update():
    def train_trunk(factor, **changes):
        collector, learner = make_pair(**VECTOR_TASKS | changes)
        compute_loss, rollout = (
            learner.objective.compute_loss,
            collector.collect(learner.get_weights()),
        )

        def scale_loss(*arguments):
            terms = compute_loss(*arguments)
            return terms._replace(total=terms.total * torch.tensor([factor, 1]))

        learner.objective.compute_loss = scale_loss
        gradients = []
        learner._update_rule.optimizer.step = lambda step, *_, **__: gradients.append(step[0])
        learner.add_rollout(rollout)
        while learner.prepare_batch():
            learner.update()
        return torch.nn.functional.normalize(gradients[-1].flatten(), dim=0)

    assert train_trunk(1.0) @ train_trunk(10.0) == pytest.approx(1, abs=1e-4)
    assert train_trunk(1.0, balance_tasks=False) @ train_trunk(10.0, balance_tasks=False) < 0.99


def test_only_the_default_loss_on_images_is_balanced_by_default():
    requests = {}, {"preset": "paper"}, {"tasks": VECTOR_TASKS["tasks"]}
    assert [make_settings(**one).balance_tasks for one in requests] == [True, False, False]


def test_a_run_of_format_9_resumes_with_its_weights():
    stored = load_agent_checkpoint(STORED / "format-9")
    collector, learner = make_pair(stored, **VECTOR_TASKS, steps=stored.counters.steps + 64)
    expected = stored.optimiser["balance/square"]
    assert expected.all()
    np.testing.assert_equal(learner.create_checkpoint().optimiser["balance/square"], expected)
    assert (train(collector, learner).checkpoint.optimiser["balance/square"] != expected).all()
