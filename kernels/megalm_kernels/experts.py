"""The routed SwiGLU experts of a sparse layer: their autograd function, and their two passes in torch.

`up` is [experts x 2 x width, hidden], with each expert's gate before its up projection, and `down` is
[experts x hidden, width]. A pick's weight scales the activation and not the output, which so need not be saved.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from megalm_kernels.autograd import direct
from megalm_kernels.matmul import add_product
from megalm_kernels.routes import Routes


class WeightGrads(NamedTuple):
    """The fp32 buffers that the weight gradients are added to. None leaves that gradient to autograd."""

    up: Tensor | None = None
    down: Tensor | None = None
    run: Callable[[Callable[[], object]], object] = lambda work: work()  # May defer the work that fills the buffers.


@direct
class ExpertsFunction(torch.autograd.Function):
    """Joins an implementation's `forward` and `backward`, which have the signatures of `_forward` and `_backward`."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weights: Tensor,
        up: Tensor,
        down: Tensor,
        routes: Routes,
        grads: WeightGrads,
        passes: tuple[Callable[..., Any], Callable[..., Any]],
    ) -> Tensor:
        out, gate_up = passes[0](x, weights, *_by_expert(routes, up, down), routes)
        ctx.save_for_backward(x, weights, up, down, gate_up)
        ctx.routes = routes
        ctx.grads = grads
        ctx.backward_pass = passes[1]
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weights, up, down, gate_up = ctx.saved_tensors
        routes, given = ctx.routes, ctx.grads
        local = [
            torch.zeros_like(weight, dtype=torch.float32) if trained and buffer is None else None
            for weight, buffer, trained in zip((up, down), given[:2], ctx.needs_input_grad[2:4], strict=True)
        ]
        buffers = [buffer if own is None else own for own, buffer in zip(local, given[:2], strict=True)]
        grads = WeightGrads(*_by_expert(routes, *buffers))
        if all(own is None for own in local):  # Autograd cannot wait for deferred work.
            grads = grads._replace(run=given.run)
        inputs = ctx.backward_pass(grad, gate_up, grads, x, weights, *_by_expert(routes, up, down), routes)
        return *inputs, *(None if own is None else own.to(up.dtype) for own in local), None, None, None


def _by_expert(routes: Routes, *matrices: Tensor | None) -> list[Any]:
    return [None if matrix is None else matrix.unflatten(0, (routes.groups, -1)) for matrix in matrices]


def experts(
    x: Tensor, weights: Tensor, up: Tensor, down: Tensor, routes: Routes, grads: WeightGrads | None = None
) -> Tensor:
    """For each token of `x`, the sum of its picked experts' outputs times their fp32 `weights` [tokens, k]."""
    return ExpertsFunction.apply(x, weights, up, down, routes, grads or WeightGrads(), (_forward, _backward))


def _forward(x: Tensor, weights: Tensor, up: Tensor, down: Tensor, routes: Routes) -> tuple[Tensor, Tensor]:
    """Returns the output, and each row's gate and up projections. One expert's rows at a time stay in the cache."""
    out = torch.zeros_like(x, dtype=torch.float32)
    gate_up = x.new_empty((len(routes.order), up.shape[1]))
    scales = weights.flatten()[routes.order, None]
    parts = zip(*map(routes.split, (routes.tokens, scales, gate_up)), up.mT, down.mT, strict=True)
    for tokens, scale, projected, to_inner, to_hidden in parts:
        if len(tokens):
            gate, linear = torch.mm(x.index_select(0, tokens), to_inner, out=projected).chunk(2, 1)
            out.index_add_(0, tokens, torch.mm(F.silu(gate).mul_(linear).mul_(scale), to_hidden).float())
    return out.to(x.dtype), gate_up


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
    """Returns the gradients of `x` and `weights`, and adds those of the matrices to `grads`."""
    grad_x = torch.zeros_like(x, dtype=torch.float32)
    scales = weights.flatten()[routes.order, None]
    grad_scales = weights.new_zeros(len(scales))
    parts = zip(*map(routes.split, (routes.tokens, scales, grad_scales, gate_up)), strict=True)
    for expert, (tokens, scale, grad_scale, projected) in enumerate(parts):
        if not len(tokens):
            continue
        gate, linear = projected.chunk(2, 1)
        grad_out = grad.index_select(0, tokens)
        grad_inner = torch.mm(grad_out, down[expert])
        activated = F.silu(gate)
        inner = activated * linear
        torch.sum(grad_inner * inner, 1, dtype=torch.float32, out=grad_scale)
        if grads.down is not None:
            grads.run(partial(add_product, grads.down[expert], grad_out.T, inner.mul_(scale)))
        grad_projected = torch.empty_like(projected)
        grad_gate, grad_linear = grad_projected.chunk(2, 1)
        torch.mul(grad_inner.mul_(scale), activated, out=grad_linear)
        torch.ops.aten.silu_backward.grad_input(grad_inner.mul_(linear), gate, grad_input=grad_gate)
        grad_x.index_add_(0, tokens, torch.mm(grad_projected, up[expert]).float())
        if grads.up is not None:
            grads.run(partial(add_product, grads.up[expert], grad_projected.T, x.index_select(0, tokens)))
    grad_weights = weights.new_zeros(weights.numel()).scatter_(0, routes.order, grad_scales)
    return grad_x.to(x.dtype), grad_weights.view_as(weights)
