"""The one evaluation procedure, for agents and baseline policies alike.

Episode i of a task has an env seed and a stream of action noise that depend only on the evaluation
seed, the task and i. It runs in a new env, in a batch whose members depend only on i.
"""

import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from statistics import median
from typing import Any, NamedTuple, Protocol

import numpy as np

from ugp_envs.env_batch import EnvBatch
from ugp_envs.errors import InvalidEnvOutputError, summarize_error
from ugp_envs.handler import FrameCallback
from ugp_envs.registry import get_handler_factory, inspect_task, is_built_in
from ugp_envs.seeding import derive_seeds
from ugp_envs.spec import TaskSpec

BATCH_SIZE = 16
MIN_STALL_STEPS = 2000
_EVALUATION_STREAM = 2**63  # training seeds have a step in this position
_SLOW_CONSTRUCTION_SECONDS = 2
_HEARTBEAT_SECONDS = 0.5


class EpisodeResult(NamedTuple):
    """One evaluation episode. If `error` is set, the env failed and there is no score."""

    episode: int
    score: float = 0.0
    length: int = 0
    is_cut: bool = False
    inferred_steps: int | None = None  # the steps at which the agent inferred the task correctly
    error: str | None = None


class Policy(Protocol):
    def select_actions(self, envs: EnvBatch, noise: np.ndarray) -> list[Any]:
        """Return an action for each row of `envs`. `noise` in [0, 1), of the actions' shape, is its
        only randomness.
        """

    def get_inferred_steps(self, env: int) -> int | None:
        """Return how often the task was inferred correctly in the latest episode of `env`."""


@dataclass(frozen=True, kw_only=True)
class EvaluationSetup:
    """Everything but the policy that determines the episodes of one task."""

    task: str
    spec: TaskSpec | None
    protocol: str
    seed: int
    stall_steps: int = 0  # 0 runs whole episodes
    is_serial: bool = False  # one env at a time
    reuses_env: bool = False  # reseed one env for each episode, because construction is slow
    construction_seconds: float = 0.0

    @classmethod
    def create(cls, task: str, spec: TaskSpec | None, **fields: Any) -> "EvaluationSetup":
        """Return the setup for `task`, which is probed unless it is built in."""
        if is_built_in(task):
            return cls(task=task, spec=spec, **fields)
        inspection = inspect_task(task, spec)
        seconds = inspection.construction_seconds
        reuses_env = inspection.reader is not None and seconds > _SLOW_CONSTRUCTION_SECONDS
        return cls(
            task=task,
            spec=inspection.spec,
            is_serial=reuses_env or inspection.uses_global_generators,
            reuses_env=reuses_env,
            construction_seconds=seconds,
            **fields,
        )


def compute_stall_steps(whole_episode_lengths: Sequence[int]) -> int:
    """Return an idle limit that a typical episode, rewarded only at its end, stays within."""
    return max(MIN_STALL_STEPS, int(2 * median(whole_episode_lengths or [0])))


def split_episodes(count: int, max_parts: int) -> list[range]:
    """Split the indices below `count` into at most `max_parts` ranges of whole batches."""
    size = BATCH_SIZE * -(-count // (BATCH_SIZE * max_parts))
    return [range(start, min(count, start + size)) for start in range(0, count, size)]


def run_episodes(
    setup: EvaluationSetup, policy: Policy, indices: range, on_frame: FrameCallback | None = None
) -> Iterator[EpisodeResult | None]:
    """Yield the result of each episode in `indices`, and None as a heartbeat in between.

    Raises `InvalidEnvOutputError` for NaN or malformed output. Other env errors fail one episode.
    """
    with closing(_EpisodeRunner(setup, policy, on_frame)) as runner:
        for start in range(indices.start, indices.stop, BATCH_SIZE):
            batch = range(start, min(indices.stop, start + BATCH_SIZE))
            # A batch that cannot be constructed is run serially: some emulators are singletons.
            if setup.is_serial or len(batch) == 1 or (yield from runner.run_batch(batch)):
                for index in batch:
                    if error := (yield from runner.run_batch([index])):
                        yield EpisodeResult(index, error=error)


def collect_episodes(
    setup: EvaluationSetup, policy: Policy, count: int, on_frame: FrameCallback | None = None
) -> list[EpisodeResult]:
    """Run episodes 0 to `count` - 1 in this process, and return them in order."""
    return sorted(filter(None, run_episodes(setup, policy, range(count), on_frame)))


class _EpisodeRunner:
    def __init__(
        self, setup: EvaluationSetup, policy: Policy, on_frame: FrameCallback | None
    ) -> None:
        self._setup, self._policy = setup, policy
        self._build_handler = get_handler_factory(setup.task, setup.protocol, setup.spec, on_frame)
        self._envs: EnvBatch | None = None

    def run_batch(
        self, indices: Sequence[int]
    ) -> Generator[EpisodeResult | None, None, str | None]:
        """Run one episode for each index. Return the error if the envs could not be started."""
        setup = self._setup
        seeds = [derive_seeds((setup.seed, _EVALUATION_STREAM, i), setup.task, 2) for i in indices]
        try:
            envs = self._start_envs([env_seed for env_seed, _ in seeds])
        except InvalidEnvOutputError:
            raise
        except Exception as error:
            self.close()
            return summarize_error(error)
        generators = [np.random.default_rng(noise_seed) for _, noise_seed in seeds]
        next_heartbeat = 0.0
        while active := envs.indices.tolist():
            if time.monotonic() > next_heartbeat:
                next_heartbeat = time.monotonic() + _HEARTBEAT_SECONDS
                yield None
            noise = np.array([generators[env].random(envs.spec.action_shape) for env in active])
            step = envs.step(self._policy.select_actions(envs, noise))
            for one in step.episodes:
                inferred_steps = self._policy.get_inferred_steps(one.env)
                yield EpisodeResult(
                    indices[one.env], one.score, one.length, one.is_cut, inferred_steps
                )
            for row, message in step.errors.items():
                yield EpisodeResult(indices[active[row]], error=message)
            if step.errors and setup.reuses_env:
                self.close()
        return None

    def _start_envs(self, seeds: list[int]) -> EnvBatch:
        setup = self._setup
        if self._envs and setup.reuses_env:
            handler: Any = self._envs.handler
            handler.envs[0].next_seed = seeds[0]
            self._envs.reset()
        else:
            self.close()
            self._envs = EnvBatch(
                setup.task,
                self._build_handler,
                seeds,
                auto_reset=False,
                stall_steps=setup.stall_steps,
                spec=setup.spec,
            )
        return self._envs

    def close(self) -> None:
        envs, self._envs = self._envs, None
        if envs:
            with suppress(Exception):  # an env that has raised may also fail to close
                envs.close()
