"""Output projection and cross entropy, one block of tokens at a time, with the gradients computed in the same pass."""

from collections.abc import Callable

import torch
from torch import Tensor

from megalm_kernels.loss.stabilizers import NO_STABILIZERS, Stabilizers
from megalm_kernels.loss.tiled import LARGEST_CAP, Reweigh, tiled_loss
from megalm_kernels.matmul import add_product, matmul
from megalm_kernels.vocab import VocabShard

GPU_BLOCK_ROWS = 4096
CPU_BLOCK_ROWS = 1024  # Halved for a vocabulary above LARGE_VOCABULARY.
LARGE_VOCABULARY = 1 << 16
LARGEST_LSE = 128  # In fp16, the z-loss's gradient has room for a log-sum-exp of this size.

# (logits, columns, vocab, factors, temperature) -> losses. Given factors, the logits are overwritten with
# factors * (softmax - one_hot), and with zeros in the vocabulary's padding columns. Stabilizers, if any are used,
# are a sixth argument, and change that gradient.
LossBlock = Callable[..., Tensor]


def loss_block(
    logits: Tensor,
    columns: Tensor,
    vocab: VocabShard,
    factors: Tensor | None,
    temperature: float,
    stabilizers: Stabilizers = NO_STABILIZERS,
) -> Tensor:
    unpadded = logits[:, : vocab.size].float()
    if softcap := stabilizers.softcap:
        tanh = unpadded.div_(softcap).tanh_()
        unpadded = tanh * (softcap / temperature)
    elif temperature != 1:
        unpadded.div_(temperature)
    in_shard = (columns >= 0).float()
    index = columns.clamp(min=0).unsqueeze(1)
    if vocab.size:
        target = unpadded.gather(1, index).squeeze(1) * in_shard
        row_max = unpadded.amax(1)
    else:
        target = torch.zeros_like(in_shard)
        row_max = torch.full_like(in_shard, -torch.inf)
    sum_exp = unpadded.sub_(row_max.unsqueeze(1)).exp_().sum(1)
    lse, target = vocab.merge(torch.stack([sum_exp.log() + row_max, target]))
    stabilizers.record(lse)
    if factors is not None:
        if vocab.size:
            unpadded.mul_(((row_max - lse).exp() * stabilizers.softmax_factors(factors, lse)).unsqueeze(1))
            unpadded.scatter_add_(1, index, (-factors * in_shard).unsqueeze(1))
            if softcap:
                unpadded.addcmul_(unpadded, tanh.square_(), value=-1)
            logits[:, : vocab.size].copy_(unpadded)
        logits[:, vocab.size :].zero_()
    return lse - target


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
    softcap: float | None = None,
    z_loss_coeff: float = 0.0,
    log_sum_exps: Tensor | None = None,
    grad_rows: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Each row's fp32 cross entropy of softmax(hidden @ weight.T / temperature), outside autograd.

    With `scales` it also differentiates sum(scales * losses): it returns this shard's part of the gradient of
    `hidden`, and adds the gradient of `weight` into the fp32 `grad_weight`, if that is given. With
    `grad_rows`, only those rows of `weight` get a gradient, and `grad_weight` has a row for each.
    `reweigh(rows, losses)` returns a further factor for each scale, to differentiate a function of the losses.

    `softcap` turns each logit x into softcap * tanh(x / softcap), before the temperature. With `z_loss_coeff`, what is
    differentiated is sum(scales * (losses + z_loss_coeff * lse ** 2)), where lse is each row's log-sum-exp. The
    returned losses stay cross entropies, and the fp32 `log_sum_exps` receives lse.
    """
    if block_rows is None:
        cpu_rows = CPU_BLOCK_ROWS // 2 if len(weight) > LARGE_VOCABULARY else CPU_BLOCK_ROWS
        block_rows = cpu_rows if hidden.is_cpu else GPU_BLOCK_ROWS
    if block_rows < 1 or temperature <= 0:
        raise ValueError(f"block_rows and temperature must be positive, not {block_rows} and {temperature}")
    if scales is None and grad_weight is not None:
        raise ValueError("grad_weight needs scales: without them no gradient is computed")
    if reweigh and (scales is None or hidden.dtype == torch.float16):
        raise ValueError("reweigh needs scales, and not fp16, whose range is chosen before the first block")
    if (softcap is not None and softcap <= 0) or z_loss_coeff < 0:
        raise ValueError(f"softcap must be positive and z_loss_coeff at least 0, not {softcap} and {z_loss_coeff}")
    if reweigh and z_loss_coeff:
        raise ValueError("reweigh cannot be combined with a z-loss, whose gradient it would change too")
    if not 0 <= vocab.size <= len(weight):
        raise ValueError(f"a shard of {vocab.size} ids needs that many rows of weight, not {len(weight)}")
    with torch.no_grad():
        factors = None if scales is None else scales.float() / temperature
        arguments = (hidden, weight, vocab.columns(targets), vocab, factors, grad_weight, block_rows, temperature)
        stabilizers = Stabilizers(softcap, z_loss_coeff, log_sum_exps)
        cpu_fp32 = block is loss_block and hidden.is_cpu and hidden.dtype == torch.float32
        if cpu_fp32 and grad_rows is None and (softcap or 0) <= LARGEST_CAP:
            return tiled_loss(*arguments, reweigh, stabilizers)
        return _untiled_loss(block, grad_rows, *arguments, reweigh, stabilizers)


def _untiled_loss(
    block: LossBlock,
    grad_rows: Tensor | None,
    hidden: Tensor,
    weight: Tensor,
    columns: Tensor,
    vocab: VocabShard,
    factors: Tensor | None,
    grad_weight: Tensor | None,
    block_rows: int,
    temperature: float,
    reweigh: Reweigh | None,
    stabilizers: Stabilizers,
) -> tuple[Tensor, Tensor | None]:
    count = len(hidden)
    losses = hidden.new_empty(count, dtype=torch.float32)
    grad_hidden = None if factors is None else hidden.new_empty(hidden.shape)
    grad_scale = None
    if factors is not None and count and hidden.dtype == torch.float16:
        grad_scale = _fp16_grad_scale(factors * (1 + 2 * stabilizers.z_loss_coeff * LARGEST_LSE))
        factors = factors * grad_scale
        if grad_weight is not None:
            grad_weight *= grad_scale
    buffer = hidden.new_empty(min(block_rows, count), len(weight))
    for start in range(0, count, block_rows):
        rows = slice(start, start + block_rows)
        x = hidden[rows]
        logits = matmul(x, weight.T, out=buffer[: len(x)])
        arguments = (logits, columns[rows], vocab, None if factors is None else factors[rows], temperature)
        losses[rows] = block(*arguments) if stabilizers.unused else block(*arguments, stabilizers.of_rows(rows))
        if grad_hidden is None:
            continue
        if reweigh:
            logits.mul_(reweigh(rows, losses[rows]).unsqueeze(1))
        if grad_scale is None:
            matmul(logits, weight, out=grad_hidden[rows])
        else:
            scaled_grad = x.new_zeros(x.shape, dtype=torch.float32)
            add_product(scaled_grad, logits, weight, may_overflow=True)
            torch.div(scaled_grad, grad_scale, out=grad_hidden[rows])
        if grad_weight is not None:
            grad_logits = logits if grad_rows is None else logits.index_select(1, grad_rows)
            add_product(grad_weight, grad_logits.T, x, may_overflow=grad_scale is not None)
    if grad_weight is not None and grad_scale is not None:
        grad_weight /= grad_scale
    return losses, grad_hidden


def _fp16_grad_scale(factors: Tensor) -> Tensor:
    """The power of two that scales the largest factor near fp16's maximum, so small probabilities do not underflow.

    The scale stays on the device to avoid a sync, so it cannot be a matmul's alpha. The fp32 weight gradient is
    multiplied by it before accumulation and divided afterwards, which is exact.
    """
    exponent = (14 - factors.abs().amax().log2().ceil()).clamp_(-60, 60).nan_to_num_(0)
    return ((exponent.int() + 127) << 23).view(torch.float32)
