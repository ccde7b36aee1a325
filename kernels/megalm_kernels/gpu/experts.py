# mypy: allow-untyped-defs, allow-incomplete-defs
"""The routed experts' two passes in Triton. No shape depends on the routing, so a CUDA graph can capture them."""

import triton
import triton.language as tl
from torch import Tensor

from megalm_kernels.experts import ExpertsFunction, WeightGrads
from megalm_kernels.gpu.grouped_matmul import add_grouped_products, grouped_matmul
from megalm_kernels.gpu.launch import launch, power_of_two
from megalm_kernels.gpu.routes import combine, permute
from megalm_kernels.routes import Routes

BLOCK = 1024


@triton.jit(do_not_specialize=["groups"])
def _weighted_swiglu_kernel(
    gate_up, weights, order, offsets, groups, inner, grad_gate_up, grad_weights, width, BLOCK: tl.constexpr
):
    """Writes a row's activation times its weight to `inner`.

    Given `grad_gate_up`, it first reads that product's gradient from `inner`, and writes the two inputs' gradients.
    """
    row = tl.program_id(0).to(tl.int64)
    if row >= tl.load(offsets + groups):
        return
    pick = tl.load(order + row)
    weight = tl.load(weights + pick)
    grad_weight = tl.zeros([BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        mask = cols < width
        gate = tl.load(gate_up + 2 * row * width + cols, mask, 0.0).to(tl.float32)
        up = tl.load(gate_up + (2 * row + 1) * width + cols, mask, 0.0).to(tl.float32)
        sigmoid = tl.sigmoid(gate)
        silu = gate * sigmoid
        product = silu * up * weight
        if grad_gate_up is not None:
            grad = tl.load(inner + row * width + cols, mask, 0.0).to(tl.float32)
            grad_weight += grad * silu * up
            grad *= weight
            tl.store(grad_gate_up + 2 * row * width + cols, grad * up * (sigmoid + silu * (1 - sigmoid)), mask)
            tl.store(grad_gate_up + (2 * row + 1) * width + cols, grad * silu, mask)
            tl.debug_barrier()  # Threads may share an element of a narrow row, and all must have read it.
        tl.store(inner + row * width + cols, product, mask)
    if grad_gate_up is not None:
        tl.store(grad_weights + pick, tl.sum(grad_weight, 0))


def _activate(gate_up: Tensor, weights: Tensor, routes: Routes, inner: Tensor, *grads: Tensor | None) -> None:
    rows, width = inner.shape
    arguments = (gate_up, weights.contiguous(), routes.order, routes.offsets, routes.groups, inner, *grads, width)
    launch(_weighted_swiglu_kernel, (rows,), *arguments, BLOCK=min(BLOCK, power_of_two(width)), num_warps=4)


def _forward(x: Tensor, weights: Tensor, up: Tensor, down: Tensor, routes: Routes) -> tuple[Tensor, Tensor]:
    gate_up = grouped_matmul(x, up.mT, routes, by_token=True)
    inner = x.new_empty((len(gate_up), down.shape[2]))
    _activate(gate_up, weights, routes, inner, None, None)
    return combine(grouped_matmul(inner, down.mT, routes), routes), gate_up


def _backward(
    grad: Tensor,
    gate_up: Tensor,
    grads: WeightGrads,
    x: Tensor,
    weights: Tensor,
    up: Tensor,
    down: Tensor,
    routes: Routes,
) -> tuple[Tensor, Tensor]:
    inner = grouped_matmul(grad, down, routes, by_token=True)
    grad_gate_up = gate_up.new_empty(gate_up.shape)
    grad_weights = weights.new_zeros(weights.shape)
    _activate(gate_up, weights, routes, inner, grad_gate_up, grad_weights)
    grad_x = combine(grouped_matmul(grad_gate_up, up, routes), routes)
    # Deferred work permutes late, so that it holds each token once and not k times.
    if (grad_down := grads.down) is not None:
        grads.run(lambda: add_grouped_products(grad_down, permute(grad, routes), inner, routes))
    if (grad_up := grads.up) is not None:
        grads.run(lambda: add_grouped_products(grad_up, grad_gate_up, permute(x, routes), routes))
    return grad_x, grad_weights


def experts(
    x: Tensor, weights: Tensor, up: Tensor, down: Tensor, routes: Routes, grads: WeightGrads | None = None
) -> Tensor:
    return ExpertsFunction.apply(x, weights, up, down, routes, grads or WeightGrads(), (_forward, _backward))
