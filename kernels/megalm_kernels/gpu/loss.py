# mypy: allow-untyped-defs, allow-incomplete-defs
"""The softmax of one block of logits, and its gradient in place, in Triton."""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from megalm_kernels import loss
from megalm_kernels.gpu.launch import launch, power_of_two
from megalm_kernels.loss.stabilizers import NO_STABILIZERS, Stabilizers
from megalm_kernels.vocab import VocabShard

MAX_BLOCK = 8192


@triton.jit
def _capped(logits, softcap):
    """The logits in fp32 under the soft cap, if there is one, and the cap's derivative."""
    logits = logits.to(tl.float32)
    slope = 1.0
    if softcap is not None:
        x = logits * (1 / softcap)
        decay = tl.exp(-2 * tl.abs(x))
        magnitude = (1 - decay) / (1 + decay)
        # Near zero, 1 - decay has lost its digits, so the Taylor series takes over.
        near_zero = tl.where(tl.abs(x) < 0.125, x, 0.0)
        square = near_zero * near_zero
        series = near_zero * (1 + square * (-1 / 3 + square * (2 / 15 - square * (17 / 315))))
        tanh = tl.where(tl.abs(x) < 0.125, series, tl.where(x < 0, -magnitude, magnitude))
        logits = tanh * softcap
        slope = 1 - tanh * tanh
    return logits, slope


@triton.jit
def _load_logits(row, cols, width, size, inv_temperature, softcap):
    # Mask the load at the padded width, which is aligned: a mask at an odd vocabulary size would prevent vector loads.
    logits, slope = _capped(tl.load(row + cols, cols < width, 0.0), softcap)
    return tl.where(cols < size, logits * inv_temperature, float("-inf")), slope


@triton.jit(do_not_specialize=["size"], do_not_specialize_on_alignment=["columns", "lses", "targets", "factors"])
def _loss_kernel(
    logits,
    columns,
    lses,
    targets,
    factors,
    width,
    size,
    inv_temperature,
    softcap,
    z_loss_coeff,
    COMPUTE_LSE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Stores one row's log-sum-exp and target logit if COMPUTE_LSE. Given factors, overwrites it with its gradient."""
    index = tl.program_id(0).to(tl.int64)
    row = logits + index * width
    column = tl.load(columns + index)
    lanes = tl.arange(0, BLOCK)
    if COMPUTE_LSE:
        target = _capped(tl.load(row + column, column >= 0, 0.0), softcap)[0]
        tl.store(targets + index, target * inv_temperature)
        row_max = tl.full([], float("-inf"), tl.float32)
        sum_exp = tl.zeros([BLOCK], tl.float32)
        for start in range(0, size, BLOCK):
            values = _load_logits(row, start + lanes, width, size, inv_temperature, softcap)[0]
            new_max = tl.maximum(row_max, tl.max(values, 0))
            sum_exp = sum_exp * tl.exp(row_max - new_max) + tl.exp(values - new_max)
            row_max = new_max
        # The sum is at least 1, unless the shard is all padding: then the maximum and the result are -inf.
        lse = row_max + tl.log(tl.maximum(tl.sum(sum_exp, 0), 1.0, propagate_nan=tl.PropagateNan.ALL))
        tl.store(lses + index, lse)
        tl.debug_barrier()  # No thread may overwrite the target's logit before it has been read.
    else:
        lse = tl.load(lses + index)
    if factors is not None:
        factor = tl.load(factors + index)
        softmax_factor = 1 + 2 * z_loss_coeff * lse
        blocks = tl.cdiv(width, BLOCK)
        for block in range(blocks):
            cols = (blocks - 1 - block) * BLOCK + lanes  # In reverse: the end of the row is most likely in cache.
            capped, slope = _load_logits(row, cols, width, size, inv_temperature, softcap)
            probabilities = tl.exp(capped - lse) * softmax_factor
            grad = tl.where(cols == column.to(tl.int32), probabilities - 1, probabilities)
            tl.store(row + cols, grad * slope * factor, cols < width)


def loss_block(
    logits: Tensor,
    columns: Tensor,
    vocab: VocabShard,
    factors: Tensor | None,
    temperature: float,
    stabilizers: Stabilizers = NO_STABILIZERS,
) -> Tensor:
    rows, width = logits.shape
    block = min(power_of_two(width), MAX_BLOCK)
    softcap = stabilizers.softcap and float(stabilizers.softcap)

    def run(stats: Tensor, factors: Tensor | None, compute_lse: bool) -> None:
        launch(
            _loss_kernel, (rows,), logits, columns, stats[0], stats[1], factors, width, vocab.size, 1 / temperature,
            softcap, float(stabilizers.z_loss_coeff), COMPUTE_LSE=compute_lse, BLOCK=block,
            num_warps=max(block // 512, 1),
        )  # fmt: skip

    stats = logits.new_empty(2, rows, dtype=torch.float32)
    if vocab.gather is None:
        run(stats, factors, compute_lse=True)
    else:
        run(stats, None, compute_lse=True)
        stats = vocab.merge(stats)
        if factors is not None:
            run(stats, factors, compute_lse=False)
    stabilizers.record(stats[0])
    return stats[0] - stats[1]


blocked_loss = partial(loss.blocked_loss, block=loss_block)
