# mypy: allow-untyped-defs, allow-incomplete-defs
"""SwiGLU and GeGLU in Triton."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from megalm_kernels.gpu.gelu import gelu_gate
from megalm_kernels.gpu.launch import as_rows, cdiv, contiguous_like, launch, operator

BLOCK = 1024


@triton.jit
def _swiglu_kernel(gate_up, stride, grad, grad_stride, out, width, GELU: tl.constexpr, BLOCK: tl.constexpr):
    """Writes the activation or, given `grad`, the gradient of both halves."""
    blocks = tl.cdiv(width, BLOCK)
    row = (tl.program_id(0) // blocks).to(tl.int64)
    cols = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    mask = cols < width
    gate = tl.load(gate_up + row * stride + cols, mask).to(tl.float32)
    up = tl.load(gate_up + row * stride + width + cols, mask).to(tl.float32)
    if GELU:
        share, slope = gelu_gate(gate, True)
        activated = gate * share
        derivative = share + gate * slope
    else:
        share = tl.sigmoid(gate)
        activated = gate * share
        derivative = share + activated * (1 - share)
    if grad is None:
        tl.store(out + row * width + cols, activated * up, mask)
    else:
        dy = tl.load(grad + row * grad_stride + cols, mask).to(tl.float32)
        tl.store(out + 2 * row * width + cols, dy * up * derivative, mask)
        tl.store(out + (2 * row + 1) * width + cols, dy * activated, mask)


def _run(gate_up: Tensor, grad: Tensor | None, out: Tensor, gelu: bool) -> Tensor:
    x = as_rows(gate_up)
    width = gate_up.shape[-1] // 2
    grad = None if grad is None else as_rows(grad)
    grad_stride = 0 if grad is None else grad.stride(0)
    grid = (x.shape[0] * cdiv(width, BLOCK),)
    launch(_swiglu_kernel, grid, x, x.stride(0), grad, grad_stride, out, width, GELU=gelu, BLOCK=BLOCK, num_warps=4)
    return out


def _empty_output(gate_up: Tensor, gelu: bool) -> Tensor:
    *rows, width = gate_up.shape
    return gate_up.new_empty(*rows, width // 2)


@operator(lambda gate_up, grad, gelu: contiguous_like(gate_up))
def _swiglu_backward(gate_up: Tensor, grad: Tensor, gelu: bool) -> Tensor:
    return _run(gate_up, grad, contiguous_like(gate_up), gelu)


def _save(ctx: Any, inputs: tuple[Tensor, bool], output: Tensor) -> None:
    gate_up, ctx.gelu = inputs
    ctx.save_for_backward(gate_up)


@operator(_empty_output, _save, lambda ctx, grad: (_swiglu_backward(*ctx.saved_tensors, grad, ctx.gelu), None))
def _swiglu(gate_up: Tensor, gelu: bool) -> Tensor:
    return _run(gate_up, None, _empty_output(gate_up, gelu), gelu)


def swiglu(gate_up: Tensor) -> Tensor:
    return _swiglu(gate_up, False)


def geglu(gate_up: Tensor) -> Tensor:
    return _swiglu(gate_up, True)
