"""A handler for platforms that step one env at a time."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ugp_envs.handler import Handler, Outcome
from ugp_envs.spec import TaskSpec


class SingleEnv(Protocol):
    """One env. It writes observations into `frame`, as a `Handler` does."""

    spec: TaskSpec
    max_steps: int
    is_rendering: bool
    score_key: str = ""

    def reset(self, frame: np.ndarray) -> None: ...

    def step(self, action: Any, frame: np.ndarray) -> tuple[float, bool, bool, bool]:
        """Return the fields of `Outcome`."""

    def get_episode_info(self) -> dict[str, float]:
        return {}

    def close(self) -> None: ...


class PartialStepError(Exception):
    """Some envs raised in `step`. `errors` is by row, and `outcome` is valid for the other rows."""

    def __init__(self, outcome: Outcome, errors: dict[int, Exception]) -> None:
        self.outcome, self.errors = outcome, errors


class SequentialHandler(Handler):
    """Steps the envs that `build_env(seed)` returns in turn, and isolates their errors."""

    def __init__(
        self,
        build_env: Callable[[int], SingleEnv],
        seeds: Sequence[int],
        reward_limit: float = math.inf,
    ) -> None:
        self._build_env, self.reward_limit = build_env, reward_limit
        self.envs: list[SingleEnv] = []
        with ExitStack() as on_error:
            on_error.callback(self.close)
            for seed in seeds:
                self.envs.append(build_env(seed))
            on_error.pop_all()
        first = self.envs[0]
        self._spec = first.spec
        self.max_steps, self.is_rendering = first.max_steps, first.is_rendering
        self.score_key = first.score_key

    def get_spec(self) -> TaskSpec:
        return self._spec

    def reset(self, env: int, frame: np.ndarray) -> None:
        self.envs[env].reset(frame)

    def step(self, envs: NDArray[np.int64], actions: Sequence[Any], frames: np.ndarray) -> Outcome:
        rows: list[tuple[float, bool, bool, bool]] = []
        errors = {}
        for env, action, frame in zip(envs.tolist(), actions, frames, strict=True):
            try:
                rows.append(self.envs[env].step(action, frame))
            except Exception as error:
                errors[len(rows)] = error
                rows.append((0.0, False, False, False))
        outcome = Outcome(*np.array(rows, np.float64).T)
        if errors:
            raise PartialStepError(outcome, errors)
        return outcome

    def get_episode_info(self, env: int) -> dict[str, float]:
        return self.envs[env].get_episode_info()

    def rebuild(self, env: int, seed: int) -> None:
        """Replace the env with index `env`, which has raised and may also fail to close."""
        with suppress(Exception):
            self.envs[env].close()
        self.envs[env] = self._build_env(seed)

    def close(self) -> None:
        with ExitStack() as stack:
            for env in self.envs:
                stack.callback(env.close)
