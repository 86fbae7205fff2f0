"""Definitions of tasks that look alike, for the tests of streams."""

CUE = "tests.space_envs:CueEnv"
DEFINITIONS = {
    "HeavyPole": {"id": "CartPole-v1", "attributes": {"gravity": 20.0}},
    "ReversedCue": {"id": CUE, "wrappers": ["ugp_envs.wrappers:ReversedActions"]},
    "NegatedCue": {"id": CUE, "wrappers": ["ugp_envs.wrappers:NegatedRewards"]},
    "SameCue": {"id": CUE},
}
# A head learns the cue within a visit.
CUE_STREAM = {"define": DEFINITIONS, "task_steps": 3072, "discount": 0.5, "learning_rate": 2e-3}
CUE_STREAM |= {"batch_size": 128, "reuse": 2, "loss": "advantage"}
