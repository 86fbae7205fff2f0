"""An id for each Meta-World task, such as `Meta-World/reach-v3`. Its score is its success."""

import functools
from typing import Any

import gymnasium

from ugp_envs.episode_info import ScoreFromInfo

_GOAL_SEED = 42  # every env of a task draws its episodes from the same 50 goals
_MAX_STEPS = 500


def register_tasks() -> None:
    from metaworld.env_dict import ALL_V3_ENVIRONMENTS

    for name in ALL_V3_ENVIRONMENTS:
        gymnasium.register(
            f"Meta-World/{name}",
            f"{__name__}:make_task",
            max_episode_steps=_MAX_STEPS,
            kwargs={"name": name},
        )


def make_task(name: str, **kwargs: Any) -> gymnasium.Env:
    """Return the task `name` of the MT1 benchmark, in which the goal is observed."""
    benchmark = _load_benchmark(name)
    env = _RandomGoal(benchmark.train_classes[name](**kwargs), benchmark.train_tasks)
    return ScoreFromInfo(env, "success")


class _RandomGoal(gymnasium.Wrapper):
    """Meta-World's own wrapper for this ignores the seed of `reset`."""

    def __init__(self, env: gymnasium.Env, goals: list[Any]) -> None:
        super().__init__(env)
        self._goals = goals

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        env: Any = self.env
        if seed is not None:
            env.seed(seed)
        env.set_task(self._goals[env.np_random.integers(len(self._goals))])
        return env.reset()


@functools.cache
def _load_benchmark(name: str) -> Any:
    """Generating the goals takes over a second."""
    import metaworld

    return metaworld.MT1(name, seed=_GOAL_SEED)
