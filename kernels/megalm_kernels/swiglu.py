"""SwiGLU on the fused gate and up projections, in torch."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from megalm_kernels.autograd import direct

_silu, _silu_backward = torch.ops.aten.silu.out, torch.ops.aten.silu_backward.grad_input


def swiglu(gate_up: Tensor) -> Tensor:
    """silu(gate) * up, where the last dimension holds the gate half and then the up half."""
    if torch.compiler.is_compiling():
        gate, up = gate_up.chunk(2, dim=-1)
        return F.silu(gate) * up
    return _SwiGlu.apply(gate_up)


@direct
class _SwiGlu(torch.autograd.Function):
    """Saves only its input, and writes both halves of the gradient in place."""

    @staticmethod
    def forward(ctx: Any, gate_up: Tensor) -> Tensor:
        ctx.save_for_backward(gate_up)
        gate, up = gate_up.chunk(2, dim=-1)
        return F.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (gate_up,) = ctx.saved_tensors
        gate, up = gate_up.chunk(2, dim=-1)
        result = torch.empty_like(gate_up, memory_format=torch.contiguous_format)
        grad_gate, grad_up = result.chunk(2, dim=-1)
        _silu(gate, out=grad_up).mul_(grad)
        torch.mul(grad, up, out=grad_gate)
        _silu_backward(grad_gate, gate, grad_input=grad_gate)
        return result
