"""The objectives by their `loss` setting, and agents with the heads that each one needs."""

import inspect
from collections.abc import Mapping

import torch

from ugp.config.schema import Settings
from ugp.errors import convert_value_errors
from ugp.models.agent import Agent, has_fast_bfloat16
from ugp.objectives.dueling_q_lambda import DuelingQLambda
from ugp.objectives.ga3c import GA3C
from ugp.objectives.objective import Objective
from ugp.objectives.ppo import PPO
from ugp.objectives.sac import SAC
from ugp.objectives.vtrace import VTrace
from ugp.storage.checkpoint import Checkpoint
from ugp_envs import user_code
from ugp_envs.errors import wrap_user_errors
from ugp_envs.spec import TaskSpec

_OBJECTIVES: dict[str, type[Objective]] = {
    "advantage": DuelingQLambda,
    "vtrace": VTrace,
    "ga3c": GA3C,
    "ppo": PPO,
    "sac": SAC,
}


def load_objective_class(name: str) -> type[Objective]:
    """Return the class of a `loss` setting, which may be a user's `MODULE:CLASS`."""
    with convert_value_errors(), wrap_user_errors(name):
        objective = _OBJECTIVES.get(name) or user_code.find(name)
        if not (isinstance(objective, type) and issubclass(objective, Objective)):
            raise ValueError("a loss must be a subclass of ugp.Objective")
        if inspect.isabstract(objective):
            raise ValueError("a loss must define compute_loss")
    return objective


def build_agent(settings: Settings, specs: Mapping[str, TaskSpec], device: str = "cpu") -> Agent:
    """Return a new agent. It encodes images in bfloat16 if `precision` and `device` allow it."""
    agent = Agent(settings, specs, load_objective_class(settings.loss).head_type).to(device)
    allows_autocast = settings.precision == "mixed" and agent.allows_autocast
    agent.uses_autocast = allows_autocast and has_fast_bfloat16(device)
    return agent


def restore_agent(checkpoint: Checkpoint) -> Agent:
    """Return an inference-only agent on the CPU, without advancing PyTorch's global generator."""
    with torch.random.fork_rng(devices=[]):
        agent = build_agent(checkpoint.settings, checkpoint.specs)
    agent.load_arrays(checkpoint.agent)
    agent.freeze()
    return agent
