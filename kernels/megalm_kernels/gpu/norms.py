# mypy: allow-untyped-defs, allow-incomplete-defs
"""RMSNorm and LayerNorm with the residual add, in Triton. CENTER subtracts the mean, which gives LayerNorm.

A program holds whole rows in registers. Rows wider than WIDEST_ROW need an extra kernel first, for their statistics.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from megalm_kernels.gpu.launch import as_rows, cdiv, contiguous_like, launch, operator, power_of_two, processors

WIDEST_ROW = 8192
TILE = 2048


@triton.jit
def _load_sum(x, x_stride, residual, residual_stride, summed, row, cols, mask):
    value = tl.load(x + row * x_stride + cols, mask, 0.0).to(tl.float32)
    if residual is not None:
        value += tl.load(residual + row * residual_stride + cols, mask, 0.0).to(tl.float32)
        value = value.to(summed.dtype.element_ty).to(tl.float32)  # The backward pass sees only the rounded sum.
    return value


@triton.jit
def _wide_stats_kernel(
    x, x_stride, residual, residual_stride, summed, stats, width, eps, CENTER: tl.constexpr, BLOCK: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    mean = 0.0
    if CENTER:
        totals = tl.zeros([BLOCK], tl.float32)
        for start in range(0, width, BLOCK):
            cols = start + tl.arange(0, BLOCK)
            totals += _load_sum(x, x_stride, residual, residual_stride, summed, row, cols, cols < width)
        mean = tl.sum(totals, 0) / width
    squares = tl.zeros([BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        value = _load_sum(x, x_stride, residual, residual_stride, summed, row, cols, cols < width) - mean
        squares += tl.where(cols < width, value * value, 0.0)
    tl.store(stats + 2 * row, mean)
    tl.store(stats + 2 * row + 1, tl.rsqrt(tl.sum(squares, 0) / width + eps))


@triton.jit(do_not_specialize=["rows"])
def _norm_kernel(
    x, x_stride, residual, residual_stride, summed, stats, weight, bias, out, rows, width, eps, weight_offset,
    CENTER: tl.constexpr, WIDE: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    cols = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    mask = (row < rows) & (cols < width)
    value = _load_sum(x, x_stride, residual, residual_stride, summed, row, cols, mask)
    if residual is not None:
        tl.store(summed + row * width + cols, value, mask)
    if WIDE:
        value -= tl.load(stats + 2 * row, row < rows, 0.0)
        rstd = tl.load(stats + 2 * row + 1, row < rows, 0.0)
    else:
        if CENTER:
            mean = tl.sum(value, 1)[:, None] / width
            tl.store(stats + 2 * row, mean, row < rows)
            value = tl.where(mask, value - mean, 0.0)
        rstd = tl.rsqrt(tl.sum(value * value, 1)[:, None] / width + eps)
        tl.store(stats + 2 * row + 1, rstd, row < rows)
    y = value * rstd * (tl.load(weight + cols, cols < width, 0.0).to(tl.float32) + weight_offset)
    if bias is not None:
        y += tl.load(bias + cols, cols < width, 0.0).to(tl.float32)
    tl.store(out + row * width + cols, y, mask)


@triton.jit
def _load_normed(x, x_stride, stats, row, cols, row_mask, mask, CENTER: tl.constexpr):
    value = tl.load(x + row * x_stride + cols, mask, 0.0).to(tl.float32)
    if CENTER:
        value -= tl.load(stats + 2 * row, row_mask, 0.0)
    rstd = tl.load(stats + 2 * row + 1, row_mask, 0.0)
    return value * rstd, rstd


@triton.jit
def _wide_dots_kernel(
    x, x_stride, grad, grad_stride, weight, stats, dots, width, weight_offset, CENTER: tl.constexpr, BLOCK: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    sum_dy_normed = tl.zeros([BLOCK], tl.float32)
    sum_dy = tl.zeros([BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        normed, _ = _load_normed(x, x_stride, stats, row, cols, row >= 0, cols < width, CENTER)
        scaled = tl.load(grad + row * grad_stride + cols, cols < width, 0.0).to(tl.float32)
        scaled *= tl.load(weight + cols, cols < width, 0.0).to(tl.float32) + weight_offset
        sum_dy_normed += scaled * normed
        sum_dy += scaled
    tl.store(dots + 2 * row, tl.sum(sum_dy_normed, 0))
    tl.store(dots + 2 * row + 1, tl.sum(sum_dy, 0))


@triton.jit(do_not_specialize=["rows"])
def _norm_backward_kernel(
    x, x_stride, grad, grad_stride, weight, stats, dots, skip, skip_stride, out, partials, rows, width, weight_offset,
    CENTER: tl.constexpr, WIDE: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Each program sums the weight gradients of a fixed set of rows, so the result is the same in every run."""
    cols = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    scale = tl.load(weight + cols, cols < width, 0.0)
    grad_weight = tl.zeros([ROWS, BLOCK], tl.float32)
    grad_bias = tl.zeros([ROWS, BLOCK], tl.float32)
    for first in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        row = (first + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        mask = (row < rows) & (cols < width)
        normed, rstd = _load_normed(x, x_stride, stats, row, cols, row < rows, mask, CENTER)
        dy = tl.load(grad + row * grad_stride + cols, mask, 0.0).to(tl.float32)
        grad_weight += dy * normed
        scaled = dy * (scale.to(tl.float32) + weight_offset)
        sum_dy_normed = tl.load(dots + 2 * row, row < rows, 0.0) if WIDE else tl.sum(scaled * normed, 1)[:, None]
        if CENTER:
            grad_bias += dy
            sum_dy = tl.load(dots + 2 * row + 1, row < rows, 0.0) if WIDE else tl.sum(scaled, 1)[:, None]
            scaled -= sum_dy / width
        dx = (scaled - normed * (sum_dy_normed / width)) * rstd
        if skip is not None:
            dx += tl.load(skip + row * skip_stride + cols, mask, 0.0).to(tl.float32)
        tl.store(out + row * width + cols, dx, mask)
    partial_row = partials + tl.program_id(0).to(tl.int64) * (2 if CENTER else 1) * width + cols
    tl.store(partial_row, tl.sum(grad_weight, 0)[None, :], cols < width)
    if CENTER:
        tl.store(partial_row + width, tl.sum(grad_bias, 0)[None, :], cols < width)


@functools.cache
def _tiling(width: int) -> dict[str, int]:
    wide = width > WIDEST_ROW
    block = TILE if wide else power_of_two(width)
    rows = max(TILE // block, 1)
    # Unaligned rows are read an element at a time, and each element's address and mask take registers too.
    per_warp = 512 if width % 16 == 0 else 256
    return {"WIDE": wide, "ROWS": rows, "BLOCK": block, "num_warps": min(rows * block // per_warp, 16)}


def _strided(x: Tensor | None) -> tuple[Tensor | None, int]:
    if x is None:
        return None, 0
    strides = x.stride()
    if len(strides) == 2 and strides[1] == 1:
        return x, strides[0]
    x = as_rows(x)
    return x, x.stride(0)


def _empty_gradients(
    x: Tensor, weight: Tensor, stats: Tensor, grad: Tensor, skip: Tensor | None, center: bool, _: float
) -> Any:
    return contiguous_like(x), weight.new_empty((2 if center else 1) * weight.shape[0])


@operator(_empty_gradients)
def _norm_backward(
    x: Tensor, weight: Tensor, stats: Tensor, grad: Tensor, skip: Tensor | None, center: bool, weight_offset: float
) -> tuple[Tensor, Tensor]:
    """The input gradient plus the residual gradient `skip`, and the weight and (if `center`) bias gradients joined."""
    rows, width = stats.shape[0], weight.shape[0]
    tiling = _tiling(width)
    grad_x = contiguous_like(x)
    dots = torch.empty_like(stats) if tiling["WIDE"] else None
    inputs: Any = (*_strided(x), *_strided(grad), weight.contiguous(), stats, dots)
    if tiling["WIDE"]:
        launch(_wide_dots_kernel, (rows,), *inputs, width, weight_offset, CENTER=center, BLOCK=TILE, num_warps=8)
    # Enough programs to keep 16 warps on every multiprocessor, and no more: each adds a row of partial sums.
    blocks = cdiv(width, tiling["BLOCK"])
    groups = min(cdiv(rows, tiling["ROWS"]), cdiv(16 * processors(x.device), tiling["num_warps"] * blocks))
    partials = stats.new_empty(groups, 2 * width if center else width)
    launch(
        _norm_backward_kernel, (groups, blocks), *inputs, *_strided(skip), grad_x, partials, rows, width,
        weight_offset, CENTER=center, **tiling,
    )  # fmt: skip
    return grad_x, partials.sum(0).to(weight.dtype)


def _empty_outputs(x: Tensor, residual: Tensor | None, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Allocates the output, the residual sum (empty without a residual), and each row's mean and reciprocal std."""
    y = contiguous_like(x)
    if residual is not None and residual.dtype != x.dtype:
        y = y.to(torch.promote_types(x.dtype, residual.dtype))
    summed = y.new_empty(0) if residual is None else torch.empty_like(y)
    return y, summed, x.new_empty(x.numel() // x.shape[-1], 2, dtype=torch.float32)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    x, residual, weight, bias, _, ctx.center, ctx.weight_offset = inputs
    _, summed, stats = output
    ctx.has_residual, ctx.has_bias = residual is not None, bias is not None
    ctx.save_for_backward(summed if ctx.has_residual else x, weight, stats)
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad: Tensor | None, skip: Tensor | None, _: Tensor | None) -> tuple[Tensor | None, ...]:
    grad_x = skip if ctx.has_residual else None
    grad_weight = grad_bias = None
    if grad is not None:
        grad_x, grad_weight = _norm_backward(*ctx.saved_tensors, grad, grad_x, ctx.center, ctx.weight_offset)
        if ctx.center:
            grad_weight, grad_bias = grad_weight.chunk(2)
    grad_residual = grad_x if ctx.has_residual else None
    return grad_x, grad_residual, grad_weight, grad_bias if ctx.has_bias else None, None, None, None


@operator(_empty_outputs, _save, _backward)
def _norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    center: bool,
    weight_offset: float,
) -> tuple[Tensor, Tensor, Tensor]:
    if weight.shape != x.shape[-1:] or (residual is not None and residual.shape != x.shape):
        raise ValueError(f"a norm of {tuple(x.shape)} needs a weight of that width and a residual of that shape")
    y, summed, stats = _empty_outputs(x, residual)
    rows, width = stats.shape[0], weight.shape[0]
    tiling = _tiling(width)
    inputs: Any = (*_strided(x), *_strided(residual), None if residual is None else summed, stats)
    if tiling["WIDE"]:
        launch(_wide_stats_kernel, (rows,), *inputs, width, eps, CENTER=center, BLOCK=TILE, num_warps=8)
    launch(
        _norm_kernel, (cdiv(rows, tiling["ROWS"]), cdiv(width, tiling["BLOCK"])), *inputs, weight.contiguous(),
        None if bias is None else bias.contiguous(), y, rows, width, eps, weight_offset, CENTER=center, **tiling,
    )  # fmt: skip
    return y, summed, stats


def rms_norm(
    x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None, weight_offset: float = 0.0
) -> tuple[Tensor, Tensor]:
    y, summed, _ = _norm(x, residual, weight, None, eps, False, float(weight_offset))
    return y, x if residual is None else summed


def layer_norm(
    x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, residual: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    y, summed, _ = _norm(x, residual, weight, bias, eps, True, 0.0)
    return y, x if residual is None else summed
