"""The language-model head. It never holds more than one block of logits."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from megalm.config.model import ModelConfig
from megalm.layout.shards import VOCABULARY_MULTIPLE
from megalm.parallel.collectives import all_gather
from megalm.parallel.layers import Site
from megalm.parallel.regions import enter_tp
from megalm.parallel.sinks import Sink
from megalm_kernels import VocabShard


class _BlockedLoss(torch.autograd.Function):
    """Both gradients are computed with the loss, while each block of logits is at hand."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, scales: Tensor, kernel: Callable[..., Any], sink: Sink | None
    ) -> tuple[Tensor, Tensor]:
        grad_weight = sink.buffer if sink else torch.zeros_like(weight, dtype=torch.float32)
        losses, grad_hidden = kernel(hidden, weight, scales=scales, grad_weight=grad_weight)
        ctx.save_for_backward(grad_hidden, None if sink else grad_weight.to(weight.dtype))
        ctx.mark_non_differentiable(losses)
        return (losses * scales).sum(), losses

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        grad_hidden, grad_weight = ctx.saved_tensors
        return grad_hidden * grad, None if grad_weight is None else grad_weight * grad, None, None, None


class LMHead(nn.Module):
    def __init__(self, config: ModelConfig, site: Site, block_rows: int | None) -> None:
        super().__init__()
        self.weight, self.sink, self.mesh = site.parameter("weight"), site.sink(), site.mesh
        tp = site.mesh.tp
        gather = (lambda stats: all_gather(stats.unsqueeze(0), tp).wait()) if tp.size > 1 else None
        vocab = VocabShard(*site.mesh.share.span(config.vocab_size, VOCABULARY_MULTIPLE), gather)
        self.kernel = partial(site.kernels.blocked_loss, vocab=vocab, block_rows=block_rows)

    def forward(self, hidden: Tensor, scored: Tensor, targets: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
        """The sum of scales x cross entropy, and each cross entropy, at the `scored` positions.

        The weight's gradient may have gone to its sink already, so scale the sum through `scales` and in no other way.
        """
        hidden = enter_tp(hidden, self.mesh)
        if len(scored) < len(hidden):
            hidden, targets, scales = (tensor.index_select(0, scored) for tensor in (hidden, targets, scales))
        kernel = partial(self.kernel, targets=targets)
        if torch.is_grad_enabled():
            return _BlockedLoss.apply(hidden, self.weight, scales, kernel, self.sink)
        losses, _ = kernel(hidden, self.weight, scales=None, grad_weight=None)
        return (losses * scales).sum(), losses
