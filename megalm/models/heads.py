"""The language-model head, which holds one block of logits at a time, and the scalar head of reward models."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megalm.distributed.collectives import all_gather
from megalm.distributed.context_parallel import gather_sequence
from megalm.distributed.main_grad import MainGrad
from megalm.distributed.sharding import VOCABULARY_MULTIPLE
from megalm.distributed.tensor_parallel import BuildContext, copy_to_tp_region
from megalm.models.config import ModelConfig
from megalm_kernels import VocabShard
from megalm_kernels.matmul import thin_linear

# From some scored tokens' log-probabilities, and which of the scored tokens they are, to each one's scaled loss.
TokenLoss = Callable[[Tensor, slice], Tensor]


class _BlockedLoss(torch.autograd.Function):
    """Both gradients are computed with the loss, while each block of logits is at hand."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, scales: Tensor, kernel: Callable[..., Any], main_grad: MainGrad | None
    ) -> tuple[Tensor, Tensor]:
        grad_weight = main_grad.buffer if main_grad else torch.zeros_like(weight, dtype=torch.float32)
        losses, grad_hidden = kernel(hidden, weight, scales=scales, grad_weight=grad_weight)
        ctx.save_for_backward(grad_hidden, None if main_grad else grad_weight.to(weight.dtype))
        ctx.mark_non_differentiable(losses)
        return (losses * scales).sum(), losses

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        grad_hidden, grad_weight = ctx.saved_tensors
        return grad_hidden * grad, None if grad_weight is None else grad_weight * grad, None, None, None


class _LogProbs(torch.autograd.Function):
    """Keeps no logits: the backward pass makes each block again."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, kernel: Callable[..., Any], main_grad: MainGrad | None
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        ctx.kernel, ctx.main_grad = kernel, main_grad
        return -kernel(hidden, weight)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (hidden, weight), main_grad = ctx.saved_tensors, ctx.main_grad
        grad_weight = main_grad.buffer if main_grad else torch.zeros_like(weight, dtype=torch.float32)
        _, grad_hidden = ctx.kernel(hidden, weight, scales=-grad, grad_weight=grad_weight)
        return grad_hidden, None if main_grad else grad_weight.to(weight.dtype), None, None


def _slopes(token_loss: TokenLoss, rows: slice, entropies: Tensor) -> Tensor:
    """The derivative of each token's loss by its cross entropy."""
    with torch.enable_grad():
        entropies = entropies.detach().clone().requires_grad_()
        return torch.autograd.grad(token_loss(-entropies, rows).sum(), entropies)[0]


class LMHead(nn.Module):
    def __init__(self, config: ModelConfig, build: BuildContext, block_rows: int | None) -> None:
        super().__init__()
        self.weight, self.main_grad, self.mesh = build.parameter("weight"), build.main_grad(), build.mesh
        tp = build.mesh.tp
        gather = (lambda stats: all_gather(stats.unsqueeze(0), tp).wait()) if tp.size > 1 else None
        self.vocab = VocabShard(*build.mesh.tp_rank.span(config.vocab_size, VOCABULARY_MULTIPLE), gather)
        self.kernel = partial(build.kernels.blocked_loss, vocab=self.vocab, block_rows=block_rows)

    def forward(
        self,
        hidden: Tensor,
        scored: Tensor,
        targets: Tensor,
        scales: Tensor | TokenLoss | None,
        temperature: float = 1.0,
    ) -> Any:
        """The sum of scales x cross entropy, and each cross entropy, at the `scored` positions.

        The weight's gradient may be in main_grad already, so scale the sum only through `scales`.
        `log_probs` and `token_loss` come through here too, since under ZeRO-3 the weight exists only in this call.
        """
        hidden = copy_to_tp_region(hidden, self.mesh)
        if len(scored) < len(hidden):
            hidden, targets = hidden.index_select(0, scored), targets.index_select(0, scored)
            scales = scales.index_select(0, scored) if isinstance(scales, Tensor) else scales
        kernel = partial(self.kernel, targets=targets, temperature=temperature)
        if scales is None:
            return _LogProbs.apply(hidden, self.weight, kernel, self.main_grad)
        if not isinstance(scales, Tensor):
            return self._token_loss(hidden, kernel, scales)
        if torch.is_grad_enabled():
            return _BlockedLoss.apply(hidden, self.weight, scales, kernel, self.main_grad)
        losses, _ = kernel(hidden, self.weight, scales=None, grad_weight=None)
        return (losses * scales).sum(), losses

    def log_probs(self, hidden: Tensor, scored: Tensor, targets: Tensor, temperature: float = 1.0) -> Tensor:
        """fp32, of the target at each `scored` position, and differentiable. It takes four matmuls in all."""
        return self(hidden, scored, targets, None, temperature)

    def token_loss(
        self, hidden: Tensor, scored: Tensor, targets: Tensor, loss: TokenLoss, temperature: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        """The sum of `loss` over the scored tokens, and their log-probabilities, detached. It takes three matmuls.

        `loss` is called for each block and then for the whole, and must hold every scale that the sum is to have.
        """
        return self(hidden, scored, targets, loss, temperature)

    def logits(self, hidden: Tensor) -> Tensor:
        """This rank's columns, filler included, for the few rows of one step of generation."""
        return thin_linear(hidden, self.weight)

    def _token_loss(self, hidden: Tensor, kernel: Callable[..., Any], loss: TokenLoss) -> tuple[Tensor, Tensor]:
        # fp16 must know the largest slope before the first block, so it makes the blocks twice.
        if not torch.is_grad_enabled() or hidden.dtype == torch.float16:
            log_probs = _LogProbs.apply(hidden, self.weight, kernel, self.main_grad)
            return loss(log_probs, slice(None)).sum(), log_probs.detach()
        ones = hidden.new_ones(len(hidden), dtype=torch.float32)
        kernel = partial(kernel, reweigh=partial(_slopes, loss))
        carrier, entropies = _BlockedLoss.apply(hidden, self.weight, ones, kernel, self.main_grad)
        # The carrier has the loss's gradient, but not its value.
        return loss(-entropies, slice(None)).sum() + (carrier - carrier.detach()), -entropies


class ScalarHead(nn.Module):
    def __init__(self, build: BuildContext) -> None:
        super().__init__()
        self.weight, self.bias, self.mesh = build.parameter("weight"), build.parameter("bias"), build.mesh

    def forward(self, hidden: Tensor) -> Tensor:
        """fp32 [T, labels] for the whole micro-batch. Every TP and CP rank must compute the same loss from it."""
        scores = F.linear(hidden.float(), self.weight.float(), None if self.bias is None else self.bias.float())
        return gather_sequence(scores, self.mesh)

    def at_ends(self, hidden: Tensor, extras: Mapping[str, Tensor]) -> Tensor:
        """[texts, labels] at the mark `ends`, with no offset taken off. Padding alone gives no rows."""
        scores = self(hidden)
        # Not index_select, whose backward adds repeats in any order on a GPU: TP ranks must get the same bits.
        return scores[extras["ends"]] if extras else scores[:0]

    def once(self, sums: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Every CP rank has the same sums for metrics, and the engine adds the ranks' up."""
        return {name: torch.zeros_like(value) for name, value in sums.items()} if self.mesh.cp.rank else sums
