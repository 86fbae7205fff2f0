"""The optimizers, against PyTorch's Adam and worked values."""

import pytest
import torch

from ugp.learning.optimizers import Adam, RMSProp


@pytest.mark.parametrize("max_norm", [0, 1.0])
def test_adam_matches_pytorch_in_any_memory_layout(max_norm):
    torch.manual_seed(0)
    expected = torch.randn(3, 4, 2, 2, requires_grad=True)
    actual = expected.detach().contiguous(memory_format=torch.channels_last)
    reference = torch.optim.Adam([expected], 0.01, (0.9, 0.99), 1e-7)
    optimizer = Adam({"weight": actual})
    for scale in (1, 10, 0.01, 3):
        expected.grad = scale * torch.randn_like(expected)
        optimizer.step([expected.grad.clone()], torch.tensor(0.01), max_norm=max_norm)
        torch.nn.utils.clip_grad_norm_([expected], max_norm or torch.inf)
        reference.step()
    torch.testing.assert_close(actual, expected.detach())


def test_rmsprop_keeps_epsilon_inside_the_root():
    # The mean square goes from 1 to 0.99 + 0.01·9 = 1.08, then to 1.0692 + 0.01·4 = 1.1092.
    weight = torch.zeros(1)
    optimizer = RMSProp({"weight": weight})
    for gradient in (3.0, -2.0):
        optimizer.step([torch.tensor([gradient])], torch.tensor(0.5))
    assert weight.item() == pytest.approx(-1.5 / 1.18**0.5 + 1 / 1.2092**0.5)
