"""RMSNorm and LayerNorm with the residual add, in torch. Each returns the output and the sum that it normalised."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from megalm_kernels.autograd import direct

_layer_norm_backward = torch.ops.aten.native_layer_norm_backward.default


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


def rms_norm(
    x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None, weight_offset: float = 0.0
) -> tuple[Tensor, Tensor]:
    """The gain is `weight + weight_offset`. That sum is never rounded to 16 bits, which would lose a small weight."""
    if weight_offset and x.itemsize < 4:
        summed = x if residual is None else x + residual
        return rms_norm(summed.float(), weight.float() + weight_offset, eps)[0].to(summed.dtype), summed
    if weight_offset:
        weight = weight + weight_offset
    if x.is_cpu and x.itemsize >= 4 and x.numel() and not torch.compiler.is_compiling():
        if residual is None:
            return _CpuRmsNorm.apply(x, None, weight, eps)[0], x
        if residual.shape == x.shape:
            return _CpuRmsNorm.apply(x, residual, weight, eps)
    summed = x if residual is None else x + residual
    return F.rms_norm(summed, weight.shape, weight, eps), summed


@direct
class _CpuRmsNorm(torch.autograd.Function):
    """torch has no fused RMSNorm for CPUs: its own makes a dozen passes and saves two more activations."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor | None]:
        summed = x if residual is None else torch.add(x, residual)
        norm = torch.linalg.vector_norm(summed, 2, -1, True)
        rstd = torch.full_like(norm, eps).addcmul_(norm, norm, value=1 / x.shape[-1]).rsqrt_()
        ctx.save_for_backward(summed, weight, rstd)
        ctx.set_materialize_grads(False)
        return torch.mul(summed, rstd).mul_(weight), None if residual is None else summed

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, grad_summed: Tensor | None) -> tuple[Tensor | None, ...]:
        _, residual_needs_grad, weight_needs_grad, _ = ctx.needs_input_grad
        grad_x, grad_weight = grad_summed, None
        if grad is not None:
            summed, weight, rstd = ctx.saved_tensors
            grad, rstd = grad.contiguous(), rstd.contiguous()
            # LayerNorm's fused backward with a zero mean differs from RMSNorm's by one term per row, added back below.
            grad_x, grad_weight, _ = _layer_norm_backward(
                grad, summed, weight.shape, torch.zeros_like(rstd), rstd, weight, None, [True, weight_needs_grad, False]
            )
            grad_x.addcmul_(torch.matmul(grad, weight).unsqueeze(-1), rstd, value=1 / summed.shape[-1])
            if grad_summed is not None:
                grad_x.add_(grad_summed)
        return grad_x, grad_x if residual_needs_grad else None, grad_weight, None
