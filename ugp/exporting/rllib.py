"""An agent's policy as RLlib modules. Exports store the path of `UgpModule`: keep it."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete, Space
from ray.rllib.core.columns import Columns
from ray.rllib.core.distribution.torch.torch_distribution import TorchMultiCategorical
from ray.rllib.core.rl_module import MultiRLModule, RLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule

from ugp.config.schema import Experiment
from ugp.models.agent import Agent
from ugp.objectives.registry import load_objective_class, restore_agent
from ugp.storage.checkpoint import Checkpoint
from ugp_envs.spec import TaskSpec

_TASK = "task"  # exports store their weights under `agent.trunk` and `agent.heads.task`


class UgpModule(TorchRLModule):
    """The trunk and one task's heads. `model_config` holds the agent's experiment."""

    def setup(self) -> None:
        config: Any = self.model_config  # to which an algorithm adds entries of its own
        space: Any = self.observation_space
        actions: Any = self.action_space
        if "spec" in config:
            self._spec = TaskSpec.from_json(config["spec"])
        else:  # exported with checkpoint format 4 or earlier
            self._spec = TaskSpec(int(actions.n), space.shape[0] if len(space.shape) == 1 else 0)
        experiment = Experiment.model_validate(config["experiment"])
        head_type = load_objective_class(experiment.loss).head_type
        self.agent = Agent(experiment, {_TASK: self._spec}, head_type).eval()
        if sizes := list(self._spec.action_sizes):
            distribution: Any = TorchMultiCategorical
            self.action_dist_cls = distribution.get_partial_dist_cls(input_lens=sizes)

    def _forward(self, batch: dict[str, Any], **_: Any) -> dict[str, Any]:
        inputs = batch[Columns.OBS].to(torch.float32 if self._spec.vector_size else torch.uint8)
        observations = inputs.reshape(1, -1, *self._spec.observation_shape).contiguous()
        policy: Any = self.agent.evaluate(observations, self.agent.stack_heads([_TASK]))[0]
        if self._spec.is_continuous:
            return {Columns.ACTION_DIST_INPUTS: torch.cat([policy.mean, policy.log_std], -1)[0]}
        return {Columns.ACTION_DIST_INPUTS: policy.logits[0]}


def _build_spaces(spec: TaskSpec) -> tuple[Space, Space]:
    observations = Box(-np.inf, np.inf, spec.state_shape)
    if not spec.vector_size:
        observations = Box(0, 255, spec.state_shape, np.uint8)
    if spec.is_continuous:
        bound = 1 if spec.action_kind == "Box" else np.inf
        return observations, Box(-bound, bound, spec.action_shape)
    sizes = list(spec.action_sizes)
    return observations, MultiDiscrete(sizes) if sizes else Discrete(spec.action_count)


def write_rlmodule(checkpoint: Checkpoint, tasks: Sequence[str], path: Path) -> None:
    """Write an `RLModule` for one task, or a `MultiRLModule` with a directory for each task."""
    trained = restore_agent(checkpoint)
    experiment = checkpoint.settings.model_dump(include=set(Experiment.model_fields))
    modules = {}
    for task in tasks:
        spec = checkpoint.specs[task]
        config = {"experiment": experiment, "spec": json.loads(json.dumps(spec._asdict()))}
        module: Any = RLModuleSpec(UgpModule, *_build_spaces(spec), model_config=config).build()
        shared = trained.trunk.state_dict()  # which may have encoders for other tasks
        shared |= {k: shared[k] * mask for k, mask in trained.get_heads(task).trunk_mask.items()}
        module.agent.trunk.load_state_dict({k: shared[k] for k in module.agent.trunk.state_dict()})
        module.agent.get_heads(_TASK).load_state_dict(trained.get_heads(task).state_dict())
        modules[re.sub("[:/]", "_", task)] = module  # a module id is a directory name
    if len(modules) > 1:
        module_specs = {name: RLModuleSpec.from_module(one) for name, one in modules.items()}
        module = MultiRLModule(rl_module_specs=module_specs)
        module.set_state({name: one.get_state() for name, one in modules.items()})
    module.save_to_path(path)
