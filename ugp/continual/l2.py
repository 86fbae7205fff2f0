"""The L2 baseline of Kirkpatrick et al. (2017)."""

import torch

from ugp.continual.consolidation import WeightConsolidation


class L2(WeightConsolidation):
    """Every weight that an earlier phase has trained has the importance 1."""

    def consolidate(self, *_: object) -> None:
        initial = self.context.initial_parameters
        importances = {
            name: torch.full_like(weight, not torch.equal(weight, initial[name]))
            for name, weight in self.weights.items()
        }
        self.penalty.set_anchor(importances, decay=0)
