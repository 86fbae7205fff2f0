"""The recurrent core, between the trunk's layers and the heads."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


class GruCore(nn.GRUCell):
    """A GRU (Cho et al., 2014) whose state is zeroed at the start of each episode."""

    def unroll(self, inputs: Tensor, is_first: Tensor, state: Tensor) -> Tensor:
        """Map `inputs` [B, L, features] and `state` [B, H] to the state after each step."""
        keeps = (~is_first).to(inputs.dtype).T[..., None]
        if len(keeps) == 1:
            return self(inputs[:, 0], state * keeps[0])[:, None]
        projected = functional.linear(inputs.transpose(0, 1), self.weight_ih, self.bias_ih)
        states = _Recurrence.apply(projected, keeps, state, self.weight_hh, self.bias_hh)
        return states.transpose(0, 1).contiguous()


class _Recurrence(torch.autograd.Function):
    """The recurrence of `nn.GRUCell`, with time as the first axis.

        r, z = σ(x_rz + u_rz),   n = tanh(x_n + r·u_n),   h' = n + z·(h − n),   u = W·h + b

    Its backward pass has one matrix product in each step, and takes the gates' derivatives and the
    gradient of W for all steps at once. The initial state gets no gradient.
    """

    @staticmethod
    def forward(
        context: Any, inputs: Tensor, keeps: Tensor, state: Tensor, weight: Tensor, bias: Tensor
    ) -> Tensor:
        size, transposed = state.shape[-1], weight.T.contiguous()
        hidden, gates = torch.empty_like(inputs), inputs.clone()
        previous, states = inputs.new_empty(2, len(inputs), *state.shape).unbind()
        sigmoids, candidates = gates.split([2 * size, size], -1)
        series = keeps, previous, states, hidden, *hidden.split([2 * size, size], -1)
        series += sigmoids, *sigmoids.split(size, -1), candidates
        for keep, h, output, u, u_rz, u_n, rz, r, z, n in zip(*series, strict=True):
            torch.addmm(bias, torch.mul(state, keep, out=h), transposed, out=u)
            rz.add_(u_rz).sigmoid_()
            state = torch.lerp(n.addcmul_(r, u_n).tanh_(), h, z, out=output)
        context.save_for_backward(keeps, weight, previous, hidden, gates)
        return states.clone()

    @staticmethod
    def backward(context: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        keeps, weight, previous, hidden, gates = context.saved_tensors
        r, z, n = gates.chunk(3, -1)
        # The derivatives of h' with respect to the three parts of x, and then of u.
        by_n = (1 - z) * (1 - n * n)
        by_r, by_z = by_n * hidden.chunk(3, -1)[2] * r * (1 - r), (previous - n) * z * (1 - z)
        by_u = torch.stack([by_r, by_z, by_n * r], -2)
        totals = output_gradients[0].clone(memory_format=torch.contiguous_format)
        series = totals, totals[:, :, None], by_u, by_u.flatten(2), z, keeps
        steps = list(zip(*series, strict=True))
        for t in reversed(range(len(steps))):
            total, broadcast_total, parts, u_gradient, update_gate, keep = steps[t]
            parts.mul_(broadcast_total)
            if t:
                steps[t - 1][0].addcmul_((total * update_gate).addmm_(u_gradient, weight), keep)
        u_gradients = by_u.flatten(2).flatten(0, 1)
        weight_gradient, bias_gradient = u_gradients.T @ previous.flatten(0, 1), u_gradients.sum(0)
        torch.mul(totals, by_n, out=by_u[:, :, 2])  # which makes it the gradient of x
        return by_u.flatten(2), None, None, weight_gradient, bias_gradient
