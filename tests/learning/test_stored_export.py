"""An RLlib export that version 0.1.0 wrote still loads, with its weights."""

from pathlib import Path

import pytest
import torch


def test_a_stored_rlmodule_gives_the_outputs_that_it_gave_when_written():
    from ray.rllib.core.rl_module import RLModule

    module = RLModule.from_checkpoint(Path(__file__).parents[1] / "stored" / "rlmodule-1")
    observations = torch.tensor([[0, 0, 0.1, 0.5], [0, 0, -0.1, -0.5]])
    logits = module.forward_inference({"obs": observations})["action_dist_inputs"]
    assert logits.softmax(-1)[:, 1].tolist() == pytest.approx([0.9368, 0.0632], abs=1e-4)
    values = module.agent(observations[None, :1, None], ["task"]).values
    assert values.item() == pytest.approx(0.8616, abs=1e-4)
