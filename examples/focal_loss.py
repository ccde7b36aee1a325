"""A custom loss: `megalm pretrain --loss-function examples/focal_loss.py:focal_loss ...`, and the same for `sft`."""

from torch import Tensor

GAMMA = 2.0


def focal_loss(log_probs: Tensor, targets: Tensor) -> Tensor:
    """Each token's cross entropy, weighted down where the model is already sure of the token."""
    return -((1 - log_probs.exp()) ** GAMMA) * log_probs
