"""The language-model head, which holds one block of logits at a time, and the scalar head of reward models."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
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
from megalm.models.spec import HeadSpec
from megalm_kernels import VocabShard
from megalm_kernels.matmul import thin_linear

# From the log-probabilities of a slice of the scored tokens, and that slice, to each token's scaled loss.
TokenLoss = Callable[[Tensor, slice], Tensor]
LossKernel = Callable[..., tuple[Tensor, Tensor]]
EVALUATION_BLOCK_ROWS = 256


def _loss_and_gradients(
    kernel: LossKernel, hidden: Tensor, weight: Tensor, scales: Tensor, main_grad: MainGrad | None, trained: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Each token's cross entropy, the hidden states' gradient, and the weight's unless it went to `main_grad`."""
    local = torch.zeros_like(weight, dtype=torch.float32) if trained and not main_grad else None
    losses, grad_hidden = kernel(hidden, weight, scales=scales, grad_weight=main_grad.buffer if main_grad else local)
    return losses, grad_hidden, None if local is None else local.to(weight.dtype)


class _BlockedLoss(torch.autograd.Function):
    """Computes both gradients in the forward pass, while each block of logits is at hand."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, scales: Tensor, kernel: LossKernel, main_grad: MainGrad | None
    ) -> tuple[Tensor, Tensor]:
        losses, *gradients = _loss_and_gradients(kernel, hidden, weight, scales, main_grad, ctx.needs_input_grad[1])
        ctx.save_for_backward(*gradients)
        ctx.mark_non_differentiable(losses)
        return (losses * scales).sum(), losses

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        grad_hidden, grad_weight = ctx.saved_tensors
        return grad_hidden * grad, None if grad_weight is None else grad_weight * grad, None, None, None


class _LogProbs(torch.autograd.Function):
    """Saves no logits: the backward pass computes each block again."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, kernel: LossKernel, main_grad: MainGrad | None) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        ctx.kernel = kernel
        ctx.main_grad = main_grad
        return -kernel(hidden, weight)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight = ctx.saved_tensors
        _, *gradients = _loss_and_gradients(ctx.kernel, hidden, weight, -grad, ctx.main_grad, ctx.needs_input_grad[1])
        return *gradients, None, None


class _FrozenLogProbs(torch.autograd.Function):
    """With a frozen weight, a token's gradient is known up to a factor, so the forward pass computes it."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, kernel: LossKernel) -> Tensor:
        losses, grad_hidden = kernel(hidden, weight, scales=hidden.new_ones(len(hidden), dtype=torch.float32))
        ctx.save_for_backward(grad_hidden)
        return -losses

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (grad_hidden,) = ctx.saved_tensors
        return (grad_hidden * -grad[:, None]).to(grad_hidden.dtype), None, None


def _slopes(token_loss: TokenLoss, rows: slice, entropies: Tensor) -> Tensor:
    """The derivative of each token's loss with respect to its cross entropy."""
    with torch.enable_grad():
        entropies = entropies.detach().clone().requires_grad_()
        return torch.autograd.grad(token_loss(-entropies, rows).sum(), entropies)[0]


class LMHead(nn.Module):
    """The output layer and its loss. `scored` lists the positions with a loss; `targets` covers all positions."""

    def __init__(
        self, vocab_size: int, build: BuildContext, block_rows: int | None, softcap: float | None = None
    ) -> None:
        super().__init__()
        self.softcap = softcap
        self.weight = build.parameter("weight")
        self.main_grad = build.main_grad()
        self.mesh = build.mesh
        tp = build.mesh.tp
        gather = (lambda stats: all_gather(stats.unsqueeze(0), tp).wait()) if tp.size > 1 else None
        self.vocab = VocabShard(*build.mesh.tp_rank.span(vocab_size, VOCABULARY_MULTIPLE), gather)
        self.kernel = partial(build.kernels.blocked_loss, vocab=self.vocab, block_rows=block_rows, softcap=softcap)
        self.token_rows = build.token_rows()
        if self.token_rows is not None:  # The loss then takes the trained rows for its weight.
            self.table = self.weight
            self.weight = self.token_rows.rows
            self.main_grad = self.token_rows.main_grad
            self.kernel = partial(self.token_rows.loss, self.kernel, self.table)

    def forward(
        self, hidden: Tensor, scored: Tensor, targets: Tensor, scales: Tensor, temperature: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        """Returns the sum of scales x cross entropy, and each scored position's cross entropy.

        The weight's gradient may be in main_grad on return, so scale the sum only through `scales`.
        """
        hidden, kernel = self._select(hidden, scored, targets, temperature)
        scales = scales.index_select(0, scored) if len(scored) < len(scales) else scales
        return self._weighted_sum(hidden, scales, kernel)

    def with_z_loss(
        self, hidden: Tensor, scored: Tensor, targets: Tensor, scales: Tensor, coeff: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """As `forward`, with `coeff` x each position's squared log-sum-exp in the sum. Also returns those squares."""
        hidden, kernel = self._select(hidden, scored, targets, 1.0)
        scales = scales.index_select(0, scored)
        lse = torch.empty_like(scales, dtype=torch.float32)
        value, losses = self._weighted_sum(hidden, scales, partial(kernel, z_loss_coeff=coeff, log_sum_exps=lse))
        squares = lse.square()
        return value + coeff * (squares * scales).sum(), losses, squares  # `value` has the gradient of both terms.

    def log_probs(self, hidden: Tensor, scored: Tensor, targets: Tensor, temperature: float = 1.0) -> Tensor:
        """Each scored target's log-probability, in fp32 and differentiable.

        Forward and backward take four matmuls, or two if the weight is frozen.
        """
        hidden, kernel = self._select(hidden, scored, targets, temperature)
        if torch.is_grad_enabled() and not (self.main_grad or self.weight.requires_grad):
            return _FrozenLogProbs.apply(hidden, self.weight, kernel)
        return _LogProbs.apply(hidden, self.weight, kernel, self.main_grad)

    def token_loss(
        self, hidden: Tensor, scored: Tensor, targets: Tensor, loss: TokenLoss, temperature: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        """Returns the sum of `loss` over the scored tokens, and their detached log-probabilities, in three matmuls.

        `loss` is called for each block and then for all tokens. It must apply every scale that the sum is to have.
        """
        # In fp16 the kernel needs the largest slope before the first block, so there the blocks are computed twice.
        if not torch.is_grad_enabled() or hidden.dtype == torch.float16:
            log_probs = self.log_probs(hidden, scored, targets, temperature)
            return loss(log_probs, slice(None)).sum(), log_probs.detach()
        hidden, kernel = self._select(hidden, scored, targets, temperature)
        kernel = partial(kernel, reweigh=partial(_slopes, loss))
        ones = hidden.new_ones(len(hidden), dtype=torch.float32)
        surrogate, entropies = _BlockedLoss.apply(hidden, self.weight, ones, kernel, self.main_grad)
        # The surrogate has the loss's gradient, but not its value.
        return loss(-entropies, slice(None)).sum() + (surrogate - surrogate.detach()), -entropies

    def log_probs_and_greedy(self, hidden: Tensor, scored: Tensor, targets: Tensor) -> Tensor:
        """For evaluation, as fp32 [scored, 2]: each target's log-probability, and 1 if it is the likeliest token."""
        hidden = copy_to_tp_region(hidden, self.mesh).index_select(0, scored)
        targets = targets.index_select(0, scored)
        # This rank's log-sum-exp, target logit, largest logit, and the id of that.
        stats = hidden.new_zeros((len(hidden), 4), dtype=torch.float32)
        stats[:, ::2] = -torch.inf
        columns = self.vocab.columns(targets)
        for start in range(0, len(hidden) if self.vocab.size else 0, EVALUATION_BLOCK_ROWS):
            rows = slice(start, start + EVALUATION_BLOCK_ROWS)
            logits = self.logits(hidden[rows])[:, : self.vocab.size].float()
            largest, column = logits.max(1)
            target = logits.gather(1, columns[rows, None].clamp(min=0))[:, 0] * (columns[rows] >= 0)
            lse = logits.sub_(largest[:, None]).exp_().sum(1).log_() + largest
            stats[rows] = torch.stack([lse, target, largest, (column + self.vocab.start).float()], 1)
        lse, target, largest, ids = (self.vocab.gather(stats) if self.vocab.gather else stats[None]).unbind(2)
        likeliest = ids.gather(0, largest.argmax(0, keepdim=True))[0]
        return torch.stack([target.sum(0) - lse.logsumexp(0), (likeliest == targets).float()], 1)

    def logits(self, hidden: Tensor) -> Tensor:
        """This TP rank's logits, padding columns included, for a few rows and without gradients."""
        with nullcontext(self.weight) if self.token_rows is None else self.token_rows.written_into(self.table) as table:
            logits = thin_linear(hidden, table)
        return logits.float().div_(self.softcap).tanh_().mul_(self.softcap) if self.softcap else logits

    def _weighted_sum(self, hidden: Tensor, scales: Tensor, kernel: LossKernel) -> tuple[Tensor, Tensor]:
        if torch.is_grad_enabled():
            return _BlockedLoss.apply(hidden, self.weight, scales, kernel, self.main_grad)
        losses, _ = kernel(hidden, self.weight, scales=None, grad_weight=None)
        return (losses * scales).sum(), losses

    def _select(self, hidden: Tensor, scored: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, LossKernel]:
        """The scored positions' hidden states, and the loss kernel for their targets."""
        hidden = copy_to_tp_region(hidden, self.mesh)
        if len(scored) < len(hidden):
            hidden = hidden.index_select(0, scored)
            targets = targets.index_select(0, scored)
        return hidden, partial(self.kernel, targets=targets, temperature=temperature)  # type: ignore[return-value]


class ScalarHead(nn.Module):
    """The head of reward models, raters and value models."""

    def __init__(self, spec: HeadSpec, build: BuildContext) -> None:
        super().__init__()
        self.weight = build.parameter("weight")
        self.bias = build.parameter("bias") if spec.score_bias else None
        self.mesh = build.mesh

    def forward(self, hidden: Tensor) -> Tensor:
        """The scores of the whole micro-batch, as fp32 [tokens, labels]. All TP and CP ranks must use them alike."""
        scores = F.linear(hidden.float(), self.weight.float(), None if self.bias is None else self.bias.float())
        return gather_sequence(scores, self.mesh)

    def at_ends(self, hidden: Tensor, extras: Mapping[str, Tensor]) -> Tensor:
        """The scores at each text's last token, as [texts, labels], without the score offset."""
        scores = self(hidden)
        # Not index_select, whose backward adds repeats in any order on a GPU: TP ranks must get the same bits.
        return scores[extras["ends"]] if extras else scores[:0]

    def once(self, sums: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Zeroes metric sums on all but the first CP rank: each CP rank has the same sums, and they are all-reduced."""
        return {name: torch.zeros_like(value) for name, value in sums.items()} if self.mesh.cp.rank else sums
