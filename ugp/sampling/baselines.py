"""Baseline policies, which ignore observations: uniform random actions, or one constant action."""

from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import replace
from statistics import fmean, stdev
from typing import Any, NamedTuple

import numpy as np

from ugp.errors import FailedError
from ugp.sampling.episodes import EpisodeResult, EvaluationSetup, compute_stall_steps, run_episodes
from ugp_envs.actions import select_by_weight
from ugp_envs.env_batch import EnvBatch
from ugp_envs.registry import make_env_batch

_FALLBACK_WEIGHT = 1e-30
_FINALIST_COUNT = 2
_EPISODES_PER_TRIAL_EPISODE = 10


class BaselineScores(NamedTuple):
    """The mean scores of the random policy and of the best baseline policy."""

    random: float
    best: float
    episodes: int
    random_std: float | None = None  # over episodes
    truncated: int = 0  # the scored episodes that reached ugp's length limit


class UniformPolicy:
    """Takes the `constant` action if there is one and its mask allows it, or else a uniform one.

    The constant of an action with several values is that of each of them.
    """

    def __init__(self, constant: float | None = None) -> None:
        self._constant = constant

    def select_actions(self, envs: EnvBatch, noise: np.ndarray) -> list[Any]:
        spec, constant = envs.spec, self._constant
        if spec.is_continuous:
            return (2 * noise - 1 if constant is None else np.full_like(noise, constant)).tolist()
        weights = np.ones((len(noise), spec.action_count))
        if constant is not None:  # the other actions keep a weight that matters only under a mask
            sizes = np.array(spec.component_sizes)
            weights *= _FALLBACK_WEIGHT
            weights[:, sizes.cumsum() - sizes + np.minimum(int(constant), sizes - 1)] = 1
        if spec.has_mask:
            weights *= spec.get_masks(envs.observations)
        return select_by_weight(spec, weights, noise).tolist()

    def get_inferred_steps(self, env: int) -> None:
        return None


def measure_baselines(task: str, protocol: str, episodes: int) -> BaselineScores:
    """Return the baseline scores of `task` on seed 0, computed in this process."""
    setup = EvaluationSetup.create(task, None, protocol=protocol, seed=0)
    (scores,) = filter(None, run_baselines(setup, episodes))
    return scores


def run_baselines(setup: EvaluationSetup, episodes: int) -> Iterator[BaselineScores | None]:
    """Yield None as a heartbeat, and finally the scores over `episodes` whole episodes.

    Short trials on another seed select the constant actions to score. Only those trials are cut
    when they stall, and an action that stalls without beating the random policy is dropped.
    """
    if (spec := setup.spec) is None:
        with closing(
            make_env_batch(setup.task, protocol=setup.protocol, count=1, seed=[0])
        ) as envs:
            spec = envs.spec
    random = yield from _run_policy(setup, None, episodes)
    if not _is_usable(random, episodes):
        raise FailedError(f"most episodes of the random policy failed on {setup.task}")
    stall_steps = compute_stall_steps([one.length for one in random])
    trial_setup = replace(setup, seed=setup.seed + 1, stall_steps=stall_steps)
    trial_means = {}
    for action in (-1, 0, 1) if spec.is_continuous else range(max(spec.component_sizes)):
        count = max(1, episodes // _EPISODES_PER_TRIAL_EPISODE)
        trial = yield from _run_policy(trial_setup, action, count)
        if trial and (_compute_mean(trial) > _compute_mean(random) or not _count_cut(trial)):
            trial_means[action] = _compute_mean(trial)
    best = random
    for action in sorted(trial_means, key=trial_means.__getitem__)[-_FINALIST_COUNT:]:
        constant = yield from _run_policy(setup, action, episodes)
        if _is_usable(constant, episodes):
            best = max(best, constant, key=_compute_mean)
    std = stdev(one.score for one in random) if len(random) > 1 else None
    cut_count = _count_cut(random) + (0 if best is random else _count_cut(best))
    yield BaselineScores(_compute_mean(random), _compute_mean(best), episodes, std, cut_count)


def _run_policy(
    setup: EvaluationSetup, constant: int | None, episodes: int
) -> Generator[None, None, list[EpisodeResult]]:
    """Yield heartbeats, and return the episodes that did not fail."""
    results = []
    for result in run_episodes(setup, UniformPolicy(constant), range(episodes)):
        if result is None:
            yield None
        elif result.error is None:
            results.append(result)
    return results


def _is_usable(results: list[EpisodeResult], episodes: int) -> bool:
    return 2 * len(results) >= episodes


def _compute_mean(results: list[EpisodeResult]) -> float:
    return fmean(one.score for one in results)


def _count_cut(results: list[EpisodeResult]) -> int:
    return sum(one.is_cut for one in results)
