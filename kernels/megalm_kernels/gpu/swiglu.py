# mypy: allow-untyped-defs, allow-incomplete-defs
"""SwiGLU in Triton."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from megalm_kernels.gpu.launch import as_rows, cdiv, contiguous_like, launch, operator

BLOCK = 1024


@triton.jit
def _swiglu_kernel(gate_up, stride, grad, grad_stride, out, width, BLOCK: tl.constexpr):
    """Writes the activation or, given `grad`, the gradient of both halves."""
    blocks = tl.cdiv(width, BLOCK)
    row = (tl.program_id(0) // blocks).to(tl.int64)
    cols = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    mask = cols < width
    gate = tl.load(gate_up + row * stride + cols, mask).to(tl.float32)
    up = tl.load(gate_up + row * stride + width + cols, mask).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    silu = gate * sigmoid
    if grad is None:
        tl.store(out + row * width + cols, silu * up, mask)
    else:
        dy = tl.load(grad + row * grad_stride + cols, mask).to(tl.float32)
        tl.store(out + 2 * row * width + cols, dy * up * (sigmoid + silu * (1 - sigmoid)), mask)
        tl.store(out + (2 * row + 1) * width + cols, dy * silu, mask)


def _run(gate_up: Tensor, grad: Tensor | None, out: Tensor) -> Tensor:
    x = as_rows(gate_up)
    width = gate_up.shape[-1] // 2
    grad = None if grad is None else as_rows(grad)
    grad_stride = 0 if grad is None else grad.stride(0)
    grid = (x.shape[0] * cdiv(width, BLOCK),)
    launch(_swiglu_kernel, grid, x, x.stride(0), grad, grad_stride, out, width, BLOCK=BLOCK, num_warps=4)
    return out


def _empty_output(gate_up: Tensor) -> Tensor:
    *rows, width = gate_up.shape
    return gate_up.new_empty(*rows, width // 2)


@operator(lambda gate_up, grad: contiguous_like(gate_up))
def _swiglu_backward(gate_up: Tensor, grad: Tensor) -> Tensor:
    return _run(gate_up, grad, contiguous_like(gate_up))


def _save(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


@operator(_empty_output, _save, lambda ctx, grad: _swiglu_backward(*ctx.saved_tensors, grad))
def _swiglu(gate_up: Tensor) -> Tensor:
    return _run(gate_up, None, _empty_output(gate_up))


def swiglu(gate_up: Tensor) -> Tensor:
    return _swiglu(gate_up)
