"""A learner given fixed rollouts makes the same updates as version 0.1.0 (commit 4336bed).

`stored/reference-updates.npz` holds what that version gave for `summarize(*run_scenario(name))`.
It also pins the stored keys: parameters, optimiser slots, retention state and TensorBoard tags.
"""

import zlib
from pathlib import Path

import numpy as np
import pytest

from tests.learners import LAYOUT, make_plan
from ugp.config.schema import Settings
from ugp.data.compression import CompressedArray
from ugp.data.reservoir import CompressedReservoir
from ugp.data.rollout import Rollout
from ugp.learning.learner import Learner
from ugp_envs.spec import TaskSpec

REFERENCE_PATH = Path(__file__).parents[1] / "stored" / "reference-updates.npz"
SPECS = {
    "images": {"Catch": TaskSpec(3), "Pong": TaskSpec(6), "Phoenix": TaskSpec(8)},
    "vectors": {"A-v0": TaskSpec(3, 5), "B.b-v0": TaskSpec(6, 2), "C-v0": TaskSpec(4, 7)},
}
COMMON = {
    "steps": 10_000,
    "rollout_length": 4,
    "batch_size": 16,
    "reuse": 2,
    "replay_steps": 16,
    "learning_rate": 1e-4,
    "cooldown": 1.0,
    "discount": 0.99,
    "trace_decay": 0.8,
    "precision": "float32",
    "device": "cpu",
    "predictor": "local",
    "fisher_states": 6,
    "clear_states": 4,
    "policy_cloning": 0.01,
    "value_cloning": 1.0,
    "lwf_weight": 0.01,
    "ewc_lambda": 100.0,
}
GA3C = {"loss": "ga3c", "layers": "ga3c", "optimiser": "rmsprop", "max_gradient_norm": 0.0}
LATER_TAGS = ("system/env_failures", "network/")
RECIPES = {"advantage": {"loss": "advantage"}, "vtrace": {"loss": "vtrace"}, "ga3c": GA3C}
SCENARIOS = [
    *(f"{kind}/{recipe}/first" for kind in SPECS for recipe in RECIPES),
    *(f"images/advantage/{method}" for method in ("ewc", "lwf", "clear")),
    *(f"vectors/{recipe}/{method}" for recipe in RECIPES for method in ("ewc", "lwf", "clear")),
    "vectors/advantage/online-ewc",
    "vectors/advantage/none",
]


def draw_frames(rng, spec, *shape):
    shape = (*shape, *spec.observation_shape[1:])
    if spec.vector_size:
        return rng.normal(2, 3, shape).astype(np.float32)
    return rng.integers(256, size=shape, dtype=np.uint8)


def draw_rollout(rng, specs, version):
    shape, widest = (len(specs), 2, 4), max(specs, key=lambda spec: spec.vector_size)
    frames = draw_frames(rng, widest, *shape[:2], widest.observation_shape[0] + shape[2])
    return Rollout(
        frames=CompressedArray.compress(frames),
        burn_in_resets=np.zeros((*shape[:2], 0), bool),
        states=np.zeros((*shape[:2], 0), np.float32),
        actions=rng.integers(3, size=shape),
        log_probs=np.log(rng.uniform(0.1, 0.6, shape)).astype(np.float32),
        rewards=rng.uniform(-1, 1, shape).astype(np.float32),
        terminated=rng.random(shape) < 0.15,
        truncated=np.zeros(shape, bool),
        life_lost=rng.random(shape) < 0.1,
        failed=np.zeros(shape, bool),
        final_observations={},
        env_errors=[],
        episodes=[],
        version=version,
    )


def run_phase(rng, specs, values, source):
    """Train on four rollouts, the third too stale. Return the first weights and the report."""
    layout = LAYOUT | {"envs": 2 * len(specs), "max_lag": 1}
    settings = Settings(**COMMON | layout | values, tasks=tuple(specs))
    learner = Learner(settings, make_plan(settings), specs, None, source)
    recalled = {}
    for task, quota in learner.get_recall_quotas().items():
        spec = source.specs[task]
        observations = draw_frames(rng, spec, 6, spec.observation_shape[0])
        recalled[task] = CompressedReservoir.sample(observations, quota, rng)
    learner.consolidate(recalled)
    for parameter in learner.agent.trunk.parameters() if source else ():
        parameter.data += 0.002  # or the first retention gradient is rounding noise
    initial = learner.get_weights().arrays
    for lag in (0, 0, 2, 0):
        learner.add_rollout(draw_rollout(rng, list(specs.values()), learner.counters.updates - lag))
        while learner.prepare_batch():
            learner.update()
    return initial, learner.take_report(checkpoint=True)


def run_scenario(name):
    kind, recipe, method = name.split("/")
    rng, specs = np.random.default_rng(0), list(SPECS[kind].items())
    trunk = "mlp" if kind == "vectors" else "paper" if recipe == "ga3c" else "columns"
    values = RECIPES[recipe] | {"trunk": trunk}
    result = run_phase(rng, dict(specs[:2]), values, None)
    if method != "first":
        values |= {"source": "earlier", "retention": method}
        result = run_phase(rng, dict(specs[2:]), values, result[1].checkpoint)
    if method == "online-ewc":  # it differs from ewc only from the third phase on
        result = run_phase(rng, dict(specs[:1]), values, result[1].checkpoint)
    return result


def summarize(initial, report):
    """Return each part's keys, and eight random projections of each of its arrays."""
    checkpoint, summary = report.checkpoint, {}
    parts = {
        "agent": {key: array - 1.0 * initial[key] for key, array in checkpoint.agent.items()},
        "optimiser": checkpoint.optimiser,
        "retention": checkpoint.retention,
        "scalars": report.scalars | checkpoint.reward_scales,
    }
    for part, arrays in parts.items():
        keys = sorted(key for key in arrays if not key.startswith(LATER_TAGS))
        projections = np.zeros((len(keys), 8), np.float32)
        for row, key in zip(projections, keys, strict=True):
            values, rng = np.ravel(arrays[key]), np.random.default_rng(zlib.crc32(key.encode()))
            signed = values * rng.choice([-1.0, 1.0], len(values))
            row[:] = np.bincount(np.arange(len(values)) % 8, signed, 8)
        summary |= {f"{part}/keys": np.array(keys, "S"), f"{part}/projections": projections}
    return summary


@pytest.mark.parametrize("name", SCENARIOS)
def test_updates_match_the_reference(name):
    with np.load(REFERENCE_PATH) as reference:
        summary = summarize(*run_scenario(name))
        for part in ("agent", "optimiser", "retention", "scalars"):
            keys = reference[f"{name}/{part}/keys"]
            assert summary[f"{part}/keys"].tolist() == keys.tolist()
            expected = reference[f"{name}/{part}/projections"]
            errors = np.linalg.norm(summary[f"{part}/projections"] - expected, axis=1)
            # Other CPUs round differently, and Adam amplifies that where a gradient is near 0.
            is_close = errors <= 0.03 * np.linalg.norm(expected, axis=1) + 1e-6
            assert is_close.all(), keys[~is_close]
