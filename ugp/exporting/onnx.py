"""An agent's policy as one ONNX graph."""

import json
import logging
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ugp.errors import FailedError
from ugp.models.heads import StackedHeads
from ugp.objectives.registry import restore_agent
from ugp.storage.checkpoint import Checkpoint


class _Policy(nn.Module):
    """Maps observations to action probabilities, or to the median of continuous actions."""

    def __init__(self, checkpoint: Checkpoint, tasks: Sequence[str]) -> None:
        super().__init__()
        self.agent = restore_agent(checkpoint)
        self.spec = self.agent.get_batch_spec(tasks)
        for buffer in self.agent.heads.buffers():
            if buffer.dtype == torch.uint8:  # ONNX cannot reinterpret uint8 as int8
                buffer.data = buffer.int()
        groups = [tasks] if self.agent.is_stacked else [[task] for task in tasks]
        self._groups = [self.agent.stack_heads(group) for group in groups]

    def forward(self, inputs: dict[str, Tensor]) -> tuple[Tensor, ...]:
        spec, heads = self.spec, self._groups[0]
        batch = inputs["states"].reshape(1, -1, *spec.observation_shape)
        memory = inputs.get("recurrent_state", batch)[None]
        if len(self._groups) > 1:  # their layers differ, so each is evaluated and one is selected
            results = [self._run_head(batch, memory, one) for one in self._groups]
            width = max(output.shape[-1] for output, *_ in results)
            padded = [(functional.pad(x, (0, width - x.shape[-1])), *rest) for x, *rest in results]
            index = inputs["task"][None]
            return tuple(torch.stack(parts)[index][0] for parts in zip(*padded, strict=True))
        if "task" in inputs:
            heads = heads.select(inputs["task"][None])
        return self._run_head(batch, memory, heads)

    def _run_head(self, batch: Tensor, memory: Tensor, heads: StackedHeads) -> tuple[Tensor, ...]:
        spec = heads.padded_spec
        batch = spec.unpad_observations(batch, self.spec)
        policy: Any
        policy, memory = self.agent.run_step(
            batch if spec.vector_size else batch.int(), memory, heads
        )
        if spec.is_continuous:
            output = policy.transform_noise(torch.zeros_like(policy.mean))
        else:
            output = policy.get_probabilities()
        return (output[0], memory[0]) if self.agent.state_size else (output[0],)


def write_onnx(checkpoint: Checkpoint, tasks: Sequence[str], path: Path) -> None:
    policy = _Policy(checkpoint, tasks).eval()
    spec, state_size = policy.spec, policy.agent.state_size
    dtype = torch.float32 if spec.vector_size else torch.uint8
    inputs = {"states": torch.zeros(2, *spec.state_shape, dtype=dtype)}
    outputs = ["actions" if spec.is_continuous else "probabilities"]
    if len(tasks) > 1:
        inputs["task"] = torch.tensor(0)
    if state_size:
        inputs["recurrent_state"] = torch.zeros(2, state_size)
        outputs.append("next_recurrent_state")
    shapes = {name: {0: "batch"} if value.ndim else None for name, value in inputs.items()}
    # The exporter warns about its own deprecations, and about packages that are not needed.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                policy,
                kwargs={"inputs": inputs},
                input_names=list(inputs),
                output_names=outputs,
                dynamic_shapes={"inputs": shapes},
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise FailedError(f"PyTorch cannot write this trunk as ONNX: {error.__cause__}") from error
    assert program
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, which contain local paths
    program.model.metadata_props["tasks"] = json.dumps(list(tasks))
    program.model.metadata_props["actions"] = json.dumps(
        [checkpoint.specs[task].action_count for task in tasks]
    )
    path.write_bytes(program.model_proto.SerializeToString())
