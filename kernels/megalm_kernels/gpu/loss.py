# mypy: allow-untyped-defs, allow-incomplete-defs
"""The softmax of one block of logits, and its gradient in place, in Triton."""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from megalm_kernels import loss
from megalm_kernels.gpu.launch import launch, power_of_two
from megalm_kernels.vocab import VocabShard

MAX_BLOCK = 8192


@triton.jit
def _load_logits(row, cols, width, size, sharpness):
    # The mask is the padded width, which is aligned: one at an odd vocabulary size would forbid vector loads.
    logits = tl.load(row + cols, cols < width, 0.0).to(tl.float32) * sharpness
    return tl.where(cols < size, logits, float("-inf"))


@triton.jit(do_not_specialize=["size"], do_not_specialize_on_alignment=["columns", "log_totals", "targets", "factors"])
def _loss_kernel(
    logits, columns, log_totals, targets, factors, width, size, sharpness, MEASURE: tl.constexpr, BLOCK: tl.constexpr
):
    """For one row: finds its log-sum-exp and target's logit if MEASURE, then writes its gradient if given factors."""
    index = tl.program_id(0).to(tl.int64)
    row = logits + index * width
    column = tl.load(columns + index)
    lanes = tl.arange(0, BLOCK)
    if MEASURE:
        tl.store(targets + index, tl.load(row + column, column >= 0, 0.0).to(tl.float32) * sharpness)
        peak = tl.full([], float("-inf"), tl.float32)
        totals = tl.zeros([BLOCK], tl.float32)
        for start in range(0, size, BLOCK):
            values = _load_logits(row, start + lanes, width, size, sharpness)
            higher = tl.maximum(peak, tl.max(values, 0))
            totals = totals * tl.exp(peak - higher) + tl.exp(values - higher)
            peak = higher
        # A real row sums to 1 or more. With no real columns the peak is -inf, and so is the result.
        log_total = peak + tl.log(tl.maximum(tl.sum(totals, 0), 1.0, propagate_nan=tl.PropagateNan.ALL))
        tl.store(log_totals + index, log_total)
        tl.debug_barrier()  # No thread may overwrite the target's logit before it has been read.
    else:
        log_total = tl.load(log_totals + index)
    if factors is not None:
        factor = tl.load(factors + index)
        blocks = tl.cdiv(width, BLOCK)
        for block in range(blocks):
            cols = (blocks - 1 - block) * BLOCK + lanes  # Last first: that end of the row is the likeliest in cache.
            probabilities = tl.exp(_load_logits(row, cols, width, size, sharpness) - log_total)
            errors = tl.where(cols == column.to(tl.int32), probabilities - 1, probabilities)
            tl.store(row + cols, errors * factor, cols < width)


def loss_block(
    logits: Tensor, columns: Tensor, vocab: VocabShard, factors: Tensor | None, temperature: float
) -> Tensor:
    rows, width = logits.shape
    block = min(power_of_two(width), MAX_BLOCK)

    def run(stats: Tensor, factors: Tensor | None, measure: bool) -> None:
        launch(
            _loss_kernel, (rows,), logits, columns, stats[0], stats[1], factors, width, vocab.size, 1 / temperature,
            MEASURE=measure, BLOCK=block, num_warps=max(block // 512, 1),
        )  # fmt: skip

    stats = logits.new_empty(2, rows, dtype=torch.float32)
    if vocab.gather is None:
        run(stats, factors, measure=True)
    else:
        run(stats, None, measure=True)
        stats = vocab.merge(stats)
        if factors is not None:
            run(stats, factors, measure=False)
    return stats[0] - stats[1]


blocked_loss = partial(loss.blocked_loss, block=loss_block)
