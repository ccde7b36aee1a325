"""RMSNorm and LayerNorm with the residual add, in torch. Each returns the output and the sum that it normalised."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from megalm_kernels.autograd import Function


def layer_norm(
    x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, residual: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    summed = x if residual is None else x + residual
    if summed.is_cpu and summed.itemsize < 4:
        # The CPU kernel would keep its statistics, and sum the weight gradient, in 16 bits.
        out_fp32 = F.layer_norm(
            summed.float(), weight.shape, weight.float(), None if bias is None else bias.float(), eps
        )
        return out_fp32.to(summed.dtype), summed
    return F.layer_norm(summed, weight.shape, weight, bias, eps), summed


def rms_norm(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
    summed = x if residual is None else x + residual
    if summed.is_cpu and summed.itemsize >= 4 and summed.numel() and not torch.compiler.is_compiling():
        return _CpuRmsNorm.apply(summed, weight, eps), summed
    return F.rms_norm(summed, weight.shape, weight, eps), summed


class _CpuRmsNorm(Function):
    """torch has no fused RMSNorm for CPUs: its own makes a dozen passes and saves two more activations."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        norm = torch.linalg.vector_norm(x, 2, -1, True)
        rstd = torch.full_like(norm, eps).addcmul_(norm, norm, value=1 / x.shape[-1]).rsqrt_()
        ctx.save_for_backward(x, weight, rstd)
        return torch.mul(x, rstd).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight, rstd = ctx.saved_tensors
        grad, rstd = grad.contiguous(), rstd.contiguous()
        # LayerNorm's fused backward with a zero mean differs from RMSNorm's by one term per row, added back below.
        grad_x, grad_weight, _ = torch.ops.aten.native_layer_norm_backward.default(
            grad, x, weight.shape, torch.zeros_like(rstd), rstd, weight, None, [True, ctx.needs_input_grad[1], False]
        )
        return grad_x.addcmul_(torch.matmul(grad, weight).unsqueeze(-1), rstd, value=1 / x.shape[-1]), grad_weight, None
