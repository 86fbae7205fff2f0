"""The retention methods in a learner, with no cluster."""

import numpy as np
import pytest
import torch

from tests.learners import compute_probabilities, make_continued_pair, make_pair, make_plan, train
from tests.learning_envs import (
    BatchNormTrunk,
    DropoutTrunk,
    ImageCue,
    InvertedImageCue,
    InvertedVectorCue,
    ManyActionsEnv,
    SignEnv,
    VectorCue,
    get_task_name,
)
from ugp.learning.learner import Learner
from ugp.storage.checkpoint import Checkpoint
from ugp_envs.registry import make_env_batch

METHODS = ["ewc", "online-ewc", "lwf", "clear"]
SHORT_PHASE = {"tasks": ["CatchMirrored"], "steps": 256, "fisher_states": 50, "recall_steps": 100}


@pytest.fixture(scope="module")
def source():
    return train(*make_pair(tasks=["Catch"], steps=1000)).checkpoint


def select_arrays(checkpoint, prefix):
    return {name: array for name, array in checkpoint.agent.items() if name.startswith(prefix)}


def measure_return(checkpoint, task):
    """Return the greedy policy's mean reward over 100 episodes of a one-step task."""
    envs = make_env_batch(task, protocol="sticky", count=100, seed=[7])
    probabilities = compute_probabilities(checkpoint, task, envs.observations)
    return envs.step(probabilities.argmax(-1).tolist()).rewards.mean()


def train_conflicting_task(source, task, **changes):
    """Continue `source` on `task`, which rewards the opposite action for the same observation.

    For the first 40% of the steps the new heads are tied to the old ones, so the trunk can learn
    the new task only by inverting the old policy. After that, the heads can fit both tasks.
    """
    options = {"fisher_states": 100, "recall_steps": 200, "clear_states": 16}
    options |= {"ewc_lambda": 1e6, "lwf_weight": 10, "policy_cloning": 1}  # to withstand the tie
    collector, learner = make_continued_pair(
        source, tasks=[task], learning_rate=2e-3, **options | changes
    )
    old_state = learner.agent.get_heads(*source.specs).state_dict()
    new_state = learner.agent.get_heads(task).state_dict()
    while learner.counters.steps < 0.4 * changes["steps"]:
        for key, tensor in old_state.items():
            new_state[key][..., : tensor.shape[-1]] = tensor
        if learner.prepare_batch():
            learner.update()
        else:
            learner.add_rollout(collector.collect(learner.get_weights()))
    return train(collector, learner).checkpoint


@pytest.mark.parametrize(
    ("old", "new", "methods", "options"),
    [
        (VectorCue, InvertedVectorCue, ["ewc", "lwf", "clear"], {"steps": 6000}),
        (ImageCue, InvertedImageCue, ["clear"], {"steps": 1600, "batch_size": 48}),
    ],
    ids=["vectors", "images"],
)
def test_a_method_retains_a_task_that_fine_tuning_forgets(old, new, methods, options):
    old, new = get_task_name(old), get_task_name(new)
    returns = {method: [] for method in ("none", *methods)}
    for seed in range(2):
        source = train(*make_pair(tasks=[old], seed=seed, **options)).checkpoint
        for method, results in returns.items():
            after = train_conflicting_task(source, new, retention=method, seed=seed, **options)
            results.append([measure_return(after, old), measure_return(after, new)])
            prefix = f"heads.{old.replace('.', '%2E')}."
            np.testing.assert_equal(select_arrays(after, prefix), select_arrays(source, prefix))
            assert after.reward_scales[old] == source.reward_scales[old]
    old_return, new_return = np.mean(returns.pop("none"), axis=0)
    assert old_return < 0.4 and new_return > 0.85, "a random policy scores 0.5"
    for method, results in returns.items():
        assert np.mean(results, axis=0).min() > 0.85, method


@pytest.mark.parametrize("method", ["ewc", "lwf", "clear"])
@pytest.mark.parametrize("trunk", [BatchNormTrunk, DropoutTrunk])
def test_consolidation_runs_the_trunk_in_evaluation_mode(trunk, method):
    options = {"trunk": get_task_name(trunk), "steps": 256}
    source = train(*make_pair(tasks=[get_task_name(VectorCue)], **options)).checkpoint
    options |= {"tasks": [get_task_name(InvertedVectorCue)], "retention": method}
    # One replayed observation: BatchNorm raises on that in training mode.
    options |= {"fisher_states": 20, "recall_steps": 40, "clear_states": 1}
    collector, learner = make_continued_pair(source, **options)
    inputs, trunk = torch.randn(4, 128), learner.agent.trunk
    generator_state = torch.get_rng_state()
    with learner.agent.use_evaluation_mode():
        features = trunk(inputs)
    learner.retention.draw(np.random.default_rng(0))
    if method != "ewc":
        assert abs(learner.retention.loss(inputs, features)) < 1e-5, "the trunk has not changed"
    assert torch.equal(torch.get_rng_state(), generator_state), "dropout drew no mask"
    consolidated = learner.create_checkpoint()
    np.testing.assert_equal(select_arrays(consolidated, "trunk"), select_arrays(source, "trunk"))
    assert all(module.training for module in trunk.modules())
    after = train(collector, learner).checkpoint
    np.testing.assert_equal(after.retention, consolidated.retention)
    for key, count in select_arrays(after, "trunk.0.1.num_batches_tracked").items():
        assert count == source.agent[key] + after.counters.updates


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_ewc_without_lambda_is_no_retention(preset):
    source = train(*make_pair(tasks=["Catch"], steps=256, preset=preset)).checkpoint

    def train_trunk(**changes):
        _, learner = make_continued_pair(source, **SHORT_PHASE, preset=preset, **changes)
        seeded, _ = make_pair(
            tasks=SHORT_PHASE["tasks"], preset=preset
        )  # resets torch's random state
        return select_arrays(train(seeded, learner).checkpoint, "trunk")

    plain = train_trunk(retention="none")
    np.testing.assert_equal(train_trunk(retention="ewc", ewc_lambda=0), plain)
    with pytest.raises(AssertionError):
        np.testing.assert_equal(train_trunk(retention="ewc", ewc_lambda=100), plain)


def test_the_papers_lambda_is_added_to_the_summed_loss():
    """From RMSProp's m = 1, a small gradient g changes a weight by −α·g / √1.09."""
    source = train(*make_pair(tasks=["Catch"], steps=128, preset="paper")).checkpoint
    options = SHORT_PHASE | {"preset": "paper", "learning_rate": 0.1, "envs": 26}
    (collector, unpenalized), (_, penalized) = (
        make_continued_pair(source, **options, ewc_lambda=n) for n in (0, 100)
    )
    rollout, name = collector.collect(unpenalized.get_weights()), "0.bias"
    for learner in (unpenalized, penalized):
        learner.agent.trunk[0].bias.data += 0.05
        learner.add_rollout(rollout)
        learner.update()
    difference = (
        penalized.get_weights().arrays[f"trunk.{name}"]
        - unpenalized.get_weights().arrays[f"trunk.{name}"]
    )
    fisher = penalized.create_checkpoint().retention[f"fisher/{name}"]
    np.testing.assert_allclose(difference, -0.1 * 100 * fisher * 0.05 / 1.09**0.5, rtol=0.05)


@pytest.mark.parametrize("method", METHODS)
def test_a_resumed_learner_keeps_its_retention_state(source, method, tmp_path):
    options = SHORT_PHASE | {"retention": method, "batch_size": 128, "reuse": 1, "cooldown": 0}
    collector, first = make_continued_pair(source, **options)
    at_start = first.create_checkpoint().retention
    train(collector, first).checkpoint.save(tmp_path / "saved")
    saved = Checkpoint.load(tmp_path / "saved")
    second = Learner(saved.settings, make_plan(saved.settings), collector.get_specs(), saved)
    assert at_start and second.create_checkpoint().origin == source.to_origin()
    np.testing.assert_equal(second.create_checkpoint().retention, at_start)
    rollout = collector.collect(first.get_weights())
    for learner in (first, second):
        learner._retention_rng = np.random.default_rng(0)
        learner.add_rollout(rollout)
        learner.update()
    np.testing.assert_equal(first.get_weights().arrays, second.get_weights().arrays)
    assert second.take_report(checkpoint=False).scalars["retention/loss"] > 0


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        ("ewc", ["Catch", "CatchMirrored"]),
        ("online-ewc", ["CatchMirrored"]),
        ("clear", ["CatchMirrored"]),
        ("lwf", []),
    ],
)
def test_a_third_phase_requests_only_the_tasks_that_its_method_needs(source, method, expected):
    second = train(*make_continued_pair(source, **SHORT_PHASE, retention=method)).checkpoint
    _, third = make_continued_pair(
        second, **SHORT_PHASE | {"tasks": ["Pong"], "envs": 1}, retention=method
    )
    assert list(third.get_recall_quotas()) == expected
    before, after = second.retention, third.create_checkpoint().retention
    if method == "clear":
        np.testing.assert_equal(after["Catch/notes"], before["Catch/notes"])
    elif method == "online-ewc":
        assert (after["fisher/0.bias"] > 0.95 * before["fisher/0.bias"]).any()
        assert (after["fisher/0.bias"] >= 0.9499 * before["fisher/0.bias"]).all()
    if method != "clear":
        anchor = after["0.bias" if method == "lwf" else "anchor/0.bias"]
        np.testing.assert_equal(anchor, second.agent["trunk.0.bias"])


def test_another_method_consolidates_every_old_task(source):
    second = train(*make_continued_pair(source, **SHORT_PHASE, retention="ewc")).checkpoint
    _, third = make_continued_pair(
        second, **SHORT_PHASE | {"tasks": ["Pong"], "envs": 1}, retention="online-ewc"
    )
    assert list(third.get_recall_quotas()) == ["Catch", "CatchMirrored"]


def test_a_revisited_task_keeps_its_background_and_leaves_the_reservoir(source):
    second = train(*make_continued_pair(source, **SHORT_PHASE, retention="clear")).checkpoint
    second.agent["heads.Catch.background"][:] = 7
    third = train(
        *make_continued_pair(second, **SHORT_PHASE | {"tasks": ["Catch"]}, retention="clear")
    ).checkpoint
    assert {name.split("/")[0] for name in third.retention} == {"CatchMirrored"}
    assert (third.agent["heads.Catch.background"] == 7).all()
    assert (third.agent["heads.Catch.policy.bias"] != second.agent["heads.Catch.policy.bias"]).any()


def test_clear_stays_within_its_memory_limit_as_tasks_are_added(source):
    options = SHORT_PHASE | {"retention": "clear", "clear_megabytes": 0.1, "recall_steps": 2000}
    second = train(*make_continued_pair(source, **options)).checkpoint
    third = make_continued_pair(second, **options | {"tasks": ["Pong"], "envs": 1})[
        1
    ].create_checkpoint()
    for checkpoint in (second, third):
        assert 70_000 < sum(array.nbytes for array in checkpoint.retention.values()) <= 100_000
    assert len(third.retention["Catch/notes"]) < 0.6 * len(second.retention["Catch/notes"])


def test_clear_counts_the_targets_of_many_actions_towards_its_memory_limit():
    source = make_pair(tasks=[get_task_name(ManyActionsEnv)])[1].create_checkpoint()
    options = {"tasks": [get_task_name(VectorCue)], "retention": "clear", "clear_megabytes": 0.1}
    state = make_continued_pair(source, **options)[1].create_checkpoint().retention
    assert 95_000 < sum(array.nbytes for array in state.values()) <= 100_000


def test_clear_samples_old_tasks_without_bias_when_they_exceed_its_batch():
    env_types = VectorCue, InvertedVectorCue, SignEnv, ManyActionsEnv
    source = train(*make_pair(tasks=list(map(get_task_name, env_types)), steps=2000)).checkpoint

    def measure_losses(clear_states, draw_count):
        options = {"tasks": ["CartPole-v1"], "retention": "clear", "clear_states": clear_states}
        learner, rng = make_continued_pair(source, **options)[1], np.random.default_rng(0)
        row_counts, losses = set(), []
        learner.agent.trunk.register_forward_hook(lambda _, __, out: row_counts.add(len(out)))
        for scale in (1, -1):
            with torch.no_grad():
                next(learner.agent.trunk.parameters()).mul_(scale)
                for _ in range(draw_count):
                    learner.retention.draw(rng)
                    losses.append(float(learner.retention.loss(None, None)))
        assert row_counts == {clear_states}
        return np.reshape(losses, (2, draw_count))

    unchanged, changed = measure_losses(clear_states=2, draw_count=2000)
    expected = measure_losses(clear_states=400, draw_count=20)[1].mean()
    assert np.abs(unchanged).max() < 1e-3 * expected, "each target matches its task's head"
    assert changed.mean() == pytest.approx(expected, rel=0.1)
