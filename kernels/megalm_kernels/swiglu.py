"""SwiGLU and GeGLU on the fused gate and up projections, in torch."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from megalm_kernels.autograd import direct

aten = torch.ops.aten


class _Activation(NamedTuple):
    forward: Callable[..., Tensor]
    forward_into: Callable[..., Tensor]
    backward_into: Callable[..., Tensor]


_SILU = _Activation(F.silu, aten.silu.out, aten.silu_backward.grad_input)
_GELU = _Activation(*(partial(op, approximate="tanh") for op in (F.gelu, aten.gelu.out, aten.gelu_backward.grad_input)))


def swiglu(gate_up: Tensor) -> Tensor:
    """silu(gate) * up, where the last dimension holds the gate half and then the up half."""
    if torch.compiler.is_compiling():
        gate, up = gate_up.chunk(2, dim=-1)
        return F.silu(gate) * up
    return _Gated.apply(gate_up, _SILU)


def geglu(gate_up: Tensor) -> Tensor:
    """`swiglu` with GELU's tanh approximation in place of SiLU."""
    if torch.compiler.is_compiling():
        gate, up = gate_up.chunk(2, dim=-1)
        return F.gelu(gate, approximate="tanh") * up
    return _Gated.apply(gate_up, _GELU)


@direct
class _Gated(torch.autograd.Function):
    """Saves only its input, and writes both halves of the gradient in place."""

    @staticmethod
    def forward(ctx: Any, gate_up: Tensor, activation: _Activation) -> Tensor:
        ctx.save_for_backward(gate_up)
        ctx.activation = activation
        gate, up = gate_up.chunk(2, dim=-1)
        return activation.forward(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (gate_up,) = ctx.saved_tensors
        gate, up = gate_up.chunk(2, dim=-1)
        result = torch.empty_like(gate_up, memory_format=torch.contiguous_format)
        grad_gate, grad_up = result.chunk(2, dim=-1)
        ctx.activation.forward_into(gate, out=grad_up).mul_(grad)
        torch.mul(grad, up, out=grad_gate)
        ctx.activation.backward_into(grad_gate, gate, grad_input=grad_gate)
        return result, None
