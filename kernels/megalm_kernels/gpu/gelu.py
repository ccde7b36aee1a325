# mypy: allow-untyped-defs, allow-incomplete-defs
"""GELU with the bias add, in Triton."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from megalm_kernels.gpu.launch import as_rows, cdiv, contiguous_like, launch, operator

BLOCK = 1024
ROWS_PER_PARTIAL = 16


@triton.jit
def gelu_gate(x, TANH: tl.constexpr):
    """GELU is x * gate(x). Returns the gate and its derivative."""
    if TANH:
        # (1 + tanh(u)) / 2 is sigmoid(2u), and 1.5957... is 2 * sqrt(2 / pi).
        gate = tl.sigmoid(1.5957691216057308 * x * (1 + 0.044715 * x * x))
        slope = gate * (1 - gate) * 1.5957691216057308 * (1 + 3 * 0.044715 * x * x)
    else:
        gate = 0.5 + 0.5 * tl.erf(0.7071067811865476 * x)
        slope = 0.3989422804014327 * tl.exp(-0.5 * x * x)
    return gate, slope


@triton.jit
def _gelu_kernel(x, stride, bias, out, width, TANH: tl.constexpr, BLOCK: tl.constexpr):
    blocks = tl.cdiv(width, BLOCK)
    row = (tl.program_id(0) // blocks).to(tl.int64)
    cols = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    mask = cols < width
    value = tl.load(x + row * stride + cols, mask, 0.0).to(tl.float32)
    if bias is not None:
        value += tl.load(bias + cols, mask, 0.0).to(tl.float32)
    gate, _ = gelu_gate(value, TANH)
    tl.store(out + row * width + cols, value * gate, mask)


@triton.jit(do_not_specialize=["rows"])
def _gelu_backward_kernel(
    x, stride, bias, grad, grad_stride, out, partials, rows, width,
    TANH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    group = tl.program_id(0).to(tl.int64)
    cols = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = cols < width
    grad_bias = tl.zeros([BLOCK], tl.float32)
    bias_values = tl.zeros([BLOCK], tl.float32)
    if bias is not None:
        bias_values = tl.load(bias + cols, mask, 0.0).to(tl.float32)
    for step in range(tl.minimum(rows - tl.program_id(0) * ROWS, ROWS)):
        row = group * ROWS + step
        value = tl.load(x + row * stride + cols, mask, 0.0).to(tl.float32) + bias_values
        dy = tl.load(grad + row * grad_stride + cols, mask, 0.0).to(tl.float32)
        gate, slope = gelu_gate(value, TANH)
        dx = dy * (gate + value * slope)
        tl.store(out + row * width + cols, dx, mask)
        grad_bias += dx
    if bias is not None:
        tl.store(partials + group * width + cols, grad_bias, mask)


def _empty_gradients(x: Tensor, bias: Tensor | None, grad: Tensor, tanh: bool) -> tuple[Tensor, Tensor]:
    return contiguous_like(x), x.new_empty(0) if bias is None else contiguous_like(bias)


@operator(_empty_gradients)
def _bias_gelu_backward(x: Tensor, bias: Tensor | None, grad: Tensor, tanh: bool) -> tuple[Tensor, Tensor]:
    grad_x = contiguous_like(x)
    x, grad = as_rows(x), as_rows(grad)
    rows, width = x.shape
    group_rows = 1 if bias is None else ROWS_PER_PARTIAL
    grid = (cdiv(rows, group_rows), cdiv(width, BLOCK))
    partials = x.new_empty(0 if bias is None else grid[0], width, dtype=torch.float32)
    launch(
        _gelu_backward_kernel, grid, x, x.stride(0), None if bias is None else bias.contiguous(), grad, grad.stride(0),
        grad_x, None if bias is None else partials, rows, width, TANH=tanh, ROWS=group_rows, BLOCK=BLOCK, num_warps=4,
    )  # fmt: skip
    return grad_x, x.new_empty(0) if bias is None else partials.sum(0).to(bias.dtype)


def _save(ctx: Any, inputs: tuple[Tensor, Tensor | None, bool], output: Tensor) -> None:
    x, bias, ctx.tanh = inputs
    ctx.save_for_backward(x, bias)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
    x, bias = ctx.saved_tensors
    grad_x, grad_bias = _bias_gelu_backward(x, bias, grad, ctx.tanh)
    return grad_x, None if bias is None else grad_bias, None


@operator(lambda x, bias, tanh: contiguous_like(x), _save, _backward)
def _bias_gelu(x: Tensor, bias: Tensor | None, tanh: bool) -> Tensor:
    out = contiguous_like(x)
    x = as_rows(x)
    rows, width = x.shape
    launch(
        _gelu_kernel, (rows * cdiv(width, BLOCK),), x, x.stride(0), None if bias is None else bias.contiguous(), out,
        width, TANH=tanh, BLOCK=BLOCK, num_warps=4,
    )  # fmt: skip
    return out


def bias_gelu(x: Tensor, bias: Tensor | None, tanh: bool) -> Tensor:
    return _bias_gelu(x, bias, tanh)
