"""The fused output projection and cross entropy, which never holds the logits of all tokens at once."""

from megalm_kernels.loss.blocked import blocked_loss, loss_block

__all__ = ["blocked_loss", "loss_block"]
