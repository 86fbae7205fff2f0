"""A handler's envs as the agent sees them: with frame stacks, scores, resets and error recovery."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ugp_envs.errors import InvalidEnvOutputError, summarize_error
from ugp_envs.handler import DEFAULT_MAX_STEPS, Handler
from ugp_envs.padding import unpad_action
from ugp_envs.sequential import PartialStepError, SequentialHandler
from ugp_envs.spec import TaskSpec

MAX_CONSECUTIVE_FAILURES = 10  # of one env, with no episode completed in between


@dataclass(frozen=True)
class Episode:
    """One episode, over all lives. `score` is the unclipped return, or the task's `score_key`."""

    env: int
    score: float
    length: int
    is_cut: bool = False  # ended by `stall_steps` or DEFAULT_MAX_STEPS, and not by the task
    info: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class StepResult:
    """The result of one step of N envs. Arrays are [N], and `rewards` are clipped for training."""

    rewards: NDArray[np.float32]
    terminated: NDArray[np.bool_]
    truncated: NDArray[np.bool_]
    life_lost: NDArray[np.bool_]
    episodes: list[Episode]
    # By row, for each truncated env: its last frame, which the reset has since overwritten.
    final_frames: dict[int, np.ndarray]
    # By row, the error of each env that raised. It was rebuilt and reset, so the step is not a
    # transition: its reward is 0, its flags are false, and its episode is discarded.
    errors: dict[int, str]


class EnvBatch:
    """The envs of `build_handler(seeds)`. Each step overwrites `observations` [N, stack, ...].

    With `auto_reset`, an env whose episode ends is reset within the same step, and its first frame
    fills the stack. Without it, an env that ends or raises loses its row, and `indices` has the
    envs that remain. An episode is cut after `stall_steps` steps with no reward and no lost life,
    unless that is 0. A `spec` with `own_sizes` replaces the handler's.
    """

    def __init__(
        self,
        task: str,
        build_handler: Callable[[list[int]], Handler],
        seeds: list[int],
        *,
        auto_reset: bool = True,
        stall_steps: int = 0,
        spec: TaskSpec | None = None,
    ) -> None:
        self._task, self._build_handler = task, build_handler
        self._auto_reset, self._stall_steps = auto_reset, stall_steps
        self._rebuild_rng = np.random.default_rng(seeds)
        self._failure_counts = np.zeros(len(seeds), np.int64)
        self.handler = build_handler(seeds)
        self.spec = spec if spec and spec.own_sizes else self.handler.get_spec()
        self._columns = slice(self.spec.unpadded.vector_size or None)  # the handler's, in a frame
        try:
            self.reset()
        except BaseException:
            self.close()
            raise

    def reset(self) -> None:
        """Start an episode in every env."""
        count = len(self._failure_counts)
        self.indices, self.observations = np.arange(count), self.spec.allocate_observations(count)
        self.lengths, self._idle_steps = np.zeros((2, count), np.int64)
        self._scores = np.zeros(count)
        self.rewards = np.zeros(count, np.float32)  # of the latest step, as in `StepResult`
        self.restart_rows(list(range(count)))

    def restart_rows(self, rows: list[int]) -> None:
        """Discard the episodes of `rows`, and start new ones."""
        self._reset_rows(rows, {})
        self._check_finite("observation", self.observations)

    def step(self, actions: Sequence[Any]) -> StepResult:
        observations = self.observations
        if self.spec.own_sizes:
            actions = [unpad_action(self.spec, action) for action in actions]
        for stack in observations if observations.shape[1] > 1 else ():
            stack[:-1] = stack[1:]
        table, errors = self._step_handler(actions)
        rewards = table[0]
        self._check_finite("reward", rewards)
        terminated, truncated, life_lost = flags = table[1:] != 0
        self._scores += rewards
        self.lengths += 1
        is_cut = self._apply_limits(rewards, terminated, truncated, life_lost)
        ended = [
            row for row in np.flatnonzero(terminated | truncated).tolist() if row not in errors
        ]
        limit = self.handler.reward_limit
        self.rewards = clipped = rewards.clip(-limit, limit).astype(np.float32)
        episodes = [self._summarize_episode(row, bool(is_cut[row])) for row in ended]
        final_frames = {row: observations[row, -1].copy() for row in ended if truncated[row]}
        for frame in final_frames.values():
            self._check_finite("observation", frame)
        if ended or errors:
            self._failure_counts[self.indices[ended]] = 0
            if self._auto_reset:
                self._reset_rows(ended, errors)
            else:
                self._remove_rows([*ended, *errors])
            for row in errors:
                clipped[row], flags[:, row] = 0, False
                final_frames.pop(row, None)
        self._check_finite("observation", self.observations)
        messages = {row: summarize_error(error) for row, error in errors.items()}
        return StepResult(
            clipped, terminated, truncated, life_lost, episodes, final_frames, messages
        )

    def close(self) -> None:
        self.handler.close()

    def _summarize_episode(self, row: int, is_cut: bool) -> Episode:
        env, key = int(self.indices[row]), self.handler.score_key
        info = self.handler.get_episode_info(env)
        if key and key not in info:
            raise InvalidEnvOutputError(
                f"{self._task}: score is {key!r}, but an episode ended without that number in "
                f"its info, whose numbers are {sorted(info)}"
            )
        score = info[key] if key else float(self._scores[row])
        return Episode(env, score, int(self.lengths[row]), is_cut, info)

    def _step_handler(self, actions: Sequence[Any]) -> tuple[np.ndarray, dict[int, Exception]]:
        """Return the fields of `Outcome` as [4, N], and the errors by row."""
        table, errors = np.zeros((4, len(self.indices))), {}
        try:
            outcome = self.handler.step(
                self.indices, actions, self.observations[:, -1, self._columns]
            )
            table[0], table[1], table[2], table[3] = outcome
        except PartialStepError as partial:
            table[0], table[1], table[2], table[3] = partial.outcome
            errors = partial.errors
        except Exception as error:
            errors = dict.fromkeys(range(len(self.indices)), error)
        for one in errors.values():
            self._raise_if_invalid_output(one)
        return table, errors

    def _apply_limits(
        self,
        rewards: np.ndarray,
        terminated: np.ndarray,
        truncated: np.ndarray,
        life_lost: np.ndarray,
    ) -> np.ndarray:
        """Add the length limits to `truncated` in place. Return which rows ugp itself has cut."""
        is_cut = self.lengths >= self.handler.max_steps
        if self.handler.max_steps != DEFAULT_MAX_STEPS:
            truncated |= is_cut  # the task's own time limit
        if self._stall_steps:
            self._idle_steps = np.where((rewards != 0) | life_lost, 0, self._idle_steps + 1)
            is_cut |= self._idle_steps >= self._stall_steps
        is_cut &= ~(terminated | truncated)
        truncated |= is_cut
        truncated &= ~terminated
        return is_cut

    def _reset_rows(self, rows: list[int], errors: dict[int, Exception]) -> None:
        """Rebuild the rows in `errors`, and reset them and `rows`. Adds new failures to it."""
        pending, broken = {*rows, *errors}, dict(errors)
        while pending:
            row = min(broken or pending)
            try:
                if row in broken:
                    for rebuilt in self._rebuild(row):
                        errors.setdefault(rebuilt, errors[row])
                        broken.pop(rebuilt, None)
                        pending.add(rebuilt)
                    continue
                self.handler.reset(
                    int(self.indices[row]), self.observations[row, -1, self._columns]
                )
            except Exception as error:
                self._raise_if_invalid_output(error)
                if self._failure_counts[row] >= MAX_CONSECUTIVE_FAILURES:
                    raise
                broken[row] = errors[row] = error
                continue
            pending.remove(row)
            self.observations[row, :-1] = self.observations[row, -1]
            self._scores[row] = self.lengths[row] = self._idle_steps[row] = 0
        for row, cause in errors.items():
            if self._failure_counts[row] >= MAX_CONSECUTIVE_FAILURES:
                raise cause

    def _rebuild(self, row: int) -> Sequence[int]:
        """Replace the env of `row`, or all envs if they cannot be separated. Return their rows."""
        self._failure_counts[row] += 1
        seeds = self._rebuild_rng.integers(2**31, size=len(self.indices)).tolist()
        if isinstance(self.handler, SequentialHandler):
            self.handler.rebuild(row, seeds[row])
            return [row]
        with suppress(Exception):
            self.handler.close()
        self.handler = self._build_handler(seeds)
        return range(len(seeds))

    def _remove_rows(self, rows: list[int]) -> None:
        self.rewards = np.delete(self.rewards, rows)
        arrays = self.indices, self.observations, self._scores, self.lengths, self._idle_steps
        self.indices, self.observations, self._scores, self.lengths, self._idle_steps = (
            np.delete(array, rows, axis=0) for array in arrays
        )

    def _check_finite(self, name: str, values: np.ndarray) -> None:
        if values.dtype != np.uint8 and not (is_finite := np.isfinite(values)).all():
            position = tuple(np.argwhere(~is_finite)[0])
            where = f" at index {position[-1]}" if name == "observation" else ""
            raise InvalidEnvOutputError(f"{self._task}: the {name} is {values[position]}{where}")

    def _raise_if_invalid_output(self, error: Exception) -> None:
        if isinstance(error, InvalidEnvOutputError):
            raise InvalidEnvOutputError(f"{self._task}: {error}") from error
