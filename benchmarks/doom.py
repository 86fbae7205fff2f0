"""ViZDoom's Basic scenario as a user-defined env: screen observations, with frame skip 4."""

import gymnasium
import vizdoom.gymnasium_wrapper  # noqa: F401 (it registers the scenarios)


def make_doom_basic() -> gymnasium.Env:
    env = gymnasium.make("VizdoomBasic-v1", frame_skip=4)
    assert isinstance(env.observation_space, gymnasium.spaces.Dict)
    screen_space = env.observation_space["screen"]
    return gymnasium.wrappers.TransformObservation(env, lambda obs: obs["screen"], screen_space)


gymnasium.register("DoomBasic-v0", make_doom_basic)  # type: ignore[arg-type]
