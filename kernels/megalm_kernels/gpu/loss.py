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
def _load_logits(row, cols, width, size, inv_temperature):
    # Mask the load at the padded width, which is aligned: a mask at an odd vocabulary size would prevent vector loads.
    logits = tl.load(row + cols, cols < width, 0.0).to(tl.float32) * inv_temperature
    return tl.where(cols < size, logits, float("-inf"))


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
    COMPUTE_LSE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Stores one row's log-sum-exp and target logit if COMPUTE_LSE. Given factors, overwrites it with its gradient."""
    index = tl.program_id(0).to(tl.int64)
    row = logits + index * width
    column = tl.load(columns + index)
    lanes = tl.arange(0, BLOCK)
    if COMPUTE_LSE:
        tl.store(targets + index, tl.load(row + column, column >= 0, 0.0).to(tl.float32) * inv_temperature)
        row_max = tl.full([], float("-inf"), tl.float32)
        sum_exp = tl.zeros([BLOCK], tl.float32)
        for start in range(0, size, BLOCK):
            values = _load_logits(row, start + lanes, width, size, inv_temperature)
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
        blocks = tl.cdiv(width, BLOCK)
        for block in range(blocks):
            cols = (blocks - 1 - block) * BLOCK + lanes  # In reverse: the end of the row is most likely in cache.
            probabilities = tl.exp(_load_logits(row, cols, width, size, inv_temperature) - lse)
            grad = tl.where(cols == column.to(tl.int32), probabilities - 1, probabilities)
            tl.store(row + cols, grad * factor, cols < width)


def loss_block(
    logits: Tensor, columns: Tensor, vocab: VocabShard, factors: Tensor | None, temperature: float
) -> Tensor:
    rows, width = logits.shape
    block = min(power_of_two(width), MAX_BLOCK)

    def run(stats: Tensor, factors: Tensor | None, compute_lse: bool) -> None:
        launch(
            _loss_kernel, (rows,), logits, columns, stats[0], stats[1], factors, width, vocab.size, 1 / temperature,
            COMPUTE_LSE=compute_lse, BLOCK=block, num_warps=max(block // 512, 1),
        )  # fmt: skip

    stats = logits.new_empty(2, rows, dtype=torch.float32)
    if vocab.gather is None:
        run(stats, factors, compute_lse=True)
    else:
        run(stats, None, compute_lse=True)
        stats = vocab.merge(stats)
        if factors is not None:
            run(stats, factors, compute_lse=False)
    return stats[0] - stats[1]


blocked_loss = partial(loss.blocked_loss, block=loss_block)
