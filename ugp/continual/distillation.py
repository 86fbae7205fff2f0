"""Knowledge distillation (Hinton et al., 2015), for any classifier."""

from torch import Tensor

from ugp.models.distributions import Categorical


def compute_distillation_loss(logits: Tensor, teacher_logits: Tensor) -> Tensor:
    """Return the mean of KL(teacher ‖ student), with classes on the last axis."""
    return Categorical(teacher_logits).kl_divergence(Categorical(logits)).mean()
