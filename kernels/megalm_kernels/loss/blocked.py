"""The head and its cross entropy, a block of rows at a time, with the gradients made in the same pass."""

from collections.abc import Callable

import torch
from torch import Tensor

from megalm_kernels.loss.tiled import Reweigh, tiled_loss
from megalm_kernels.matmul import add_product, matmul
from megalm_kernels.vocab import VocabShard

GPU_BLOCK_ROWS = 4096
CPU_BLOCK_ROWS = 1024  # Halved for a vocabulary above LARGE_VOCABULARY.
LARGE_VOCABULARY = 1 << 16

# (logits, columns, vocab, factors, temperature) -> losses. Given factors, the logits are overwritten with
# factors * (softmax - one_hot), and with zeros in the filler columns.
LossBlock = Callable[[Tensor, Tensor, VocabShard, Tensor | None, float], Tensor]


def loss_block(
    logits: Tensor, columns: Tensor, vocab: VocabShard, factors: Tensor | None, temperature: float
) -> Tensor:
    real = logits[:, : vocab.size].float()
    if temperature != 1:
        real.div_(temperature)
    here, index = (columns >= 0).float(), columns.clamp(min=0).unsqueeze(1)
    if vocab.size:
        target = real.gather(1, index).squeeze(1) * here
        peak = real.amax(1)
    else:
        target, peak = torch.zeros_like(here), torch.full_like(here, -torch.inf)
    total = real.sub_(peak.unsqueeze(1)).exp_().sum(1)
    log_total, target = vocab.merge(torch.stack([total.log() + peak, target]))
    if factors is not None:
        if vocab.size:
            real.mul_(((peak - log_total).exp() * factors).unsqueeze(1))
            real.scatter_add_(1, index, (-factors * here).unsqueeze(1))
            logits[:, : vocab.size].copy_(real)
        logits[:, vocab.size :].zero_()
    return log_total - target


def blocked_loss(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    vocab: VocabShard,
    *,
    scales: Tensor | None = None,
    grad_weight: Tensor | None = None,
    block_rows: int | None = None,
    temperature: float = 1.0,
    reweigh: Reweigh | None = None,
    block: LossBlock = loss_block,
) -> tuple[Tensor, Tensor | None]:
    """Each row's fp32 cross entropy of softmax(hidden @ weight.T / temperature), outside autograd.

    With `scales` it also differentiates sum(scales * losses): it returns this shard's part of the gradient of
    `hidden`, and adds the gradient of `weight` into the fp32 `grad_weight`, if that is given.
    `reweigh` multiplies the scales by what it makes of each block's losses, to differentiate a function of them.
    """
    if block_rows is None:
        block_rows = CPU_BLOCK_ROWS // (1 + (len(weight) > LARGE_VOCABULARY)) if hidden.is_cpu else GPU_BLOCK_ROWS
    if block_rows < 1 or temperature <= 0:
        raise ValueError(f"block_rows and temperature must be positive, not {block_rows} and {temperature}")
    if scales is None and grad_weight is not None:
        raise ValueError("grad_weight needs scales: without them no gradient is computed")
    if reweigh and (scales is None or hidden.dtype == torch.float16):
        raise ValueError("reweigh needs scales, and not fp16, whose range is chosen before the first block")
    if not 0 <= vocab.size <= len(weight):
        raise ValueError(f"a shard of {vocab.size} ids needs that many rows of weight, not {len(weight)}")
    with torch.no_grad():
        factors = None if scales is None else scales.float() / temperature
        arguments = (hidden, weight, vocab.columns(targets), vocab, factors, grad_weight, block_rows, temperature)
        if block is loss_block and hidden.is_cpu and hidden.dtype == torch.float32:
            return tiled_loss(*arguments, reweigh)
        return _whole_rows(block, *arguments, reweigh)


def _whole_rows(
    block: LossBlock,
    hidden: Tensor,
    weight: Tensor,
    columns: Tensor,
    vocab: VocabShard,
    factors: Tensor | None,
    grad_weight: Tensor | None,
    block_rows: int,
    temperature: float,
    reweigh: Reweigh | None = None,
) -> tuple[Tensor, Tensor | None]:
    count = len(hidden)
    losses = hidden.new_empty(count, dtype=torch.float32)
    grad_hidden = None if factors is None else hidden.new_empty(hidden.shape)
    lift = None
    if factors is not None and count and hidden.dtype == torch.float16:
        lift = _lift(factors)
        factors = factors * lift
        if grad_weight is not None:
            grad_weight *= lift
    buffer = hidden.new_empty(min(block_rows, count), len(weight))
    for start in range(0, count, block_rows):
        rows = slice(start, start + block_rows)
        x = hidden[rows]
        logits = matmul(x, weight.T, out=buffer[: len(x)])
        losses[rows] = block(logits, columns[rows], vocab, None if factors is None else factors[rows], temperature)
        if grad_hidden is None:
            continue
        if reweigh:
            logits.mul_(reweigh(rows, losses[rows]).unsqueeze(1))
        if lift is None:
            matmul(logits, weight, out=grad_hidden[rows])
        else:
            lifted = x.new_zeros(x.shape, dtype=torch.float32)
            add_product(lifted, logits, weight)
            torch.div(lifted, lift, out=grad_hidden[rows])
        if grad_weight is not None:
            add_product(grad_weight, logits.T, x)
    if grad_weight is not None and lift is not None:
        grad_weight /= lift
    return losses, grad_hidden


def _lift(factors: Tensor) -> Tensor:
    """The power of two that takes the largest factor near the top of fp16, so that small probabilities survive.

    It stays on the device, so it cannot be a matmul's alpha: the fp32 gradient is scaled by it and back, exactly.
    """
    exponent = (14 - factors.abs().amax().log2().ceil()).clamp_(-60, 60).nan_to_num_(0)
    return ((exponent.int() + 127) << 23).view(torch.float32)
