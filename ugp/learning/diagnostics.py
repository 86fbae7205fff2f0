"""Measures of a network's plasticity, for TensorBoard."""

import torch
from torch import Tensor

from ugp.continual.context import TrainingContext
from ugp.models.hidden_layers import find_dormant_units

_DORMANT_THRESHOLD = 0.025
_RANK_FRACTION = 0.99
_MAX_RANK_ROWS = 512


@torch.no_grad()
def measure_network(context: TrainingContext) -> dict[str, float]:
    """Return the measures on the latest batch, by TensorBoard tag."""
    activity, features = context.measure_activity(with_replay=False)
    rows = features[:: -(-len(features) // _MAX_RANK_ROWS)]
    weight_norm = torch.nn.utils.get_total_norm(context.optimizer.parameters)
    scalars = {
        "network/effective_rank": float(compute_effective_rank(rows.cpu().nan_to_num())),
        "network/weight_norm": weight_norm.item(),
        "network/gradient_norm": context.optimizer.gradient_norm.item(),
    }
    if activity:
        dormant = [find_dormant_units(one, _DORMANT_THRESHOLD) for one in activity.values()]
        scalars["network/dormant_fraction"] = torch.cat(dormant).float().mean().item()
    return scalars


def compute_effective_rank(features: Tensor) -> int:
    """Return how many singular values make up 99% of their sum (Kumar et al., 2021)."""
    sums = torch.linalg.svdvals(features).cumsum(0)
    return int((sums < _RANK_FRACTION * sums[-1]).sum() + (sums[-1] > 0))
