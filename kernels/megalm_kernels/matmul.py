"""The matrix products of a linear layer, for code that writes its own backward pass."""

import functools

import torch
from torch import Tensor
from torch.nn import functional as F

THIN_ROWS = 48  # With more input rows, thin_linear calls F.linear.
ONEDNN_ROWS = 8  # With fewer input rows, BLAS is faster than oneDNN.
_onednn_linear = getattr(torch.ops.mkldnn, "_linear_pointwise", None) if torch.backends.mkldnn.is_available() else None


@functools.cache
def _accumulates_in_fp32(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether this torch, BLAS library and GPU can add a 16-bit product to fp32: bf16 before Ampere cannot."""
    out, x = torch.zeros(16, 16, dtype=torch.float32, device=device), torch.zeros(16, 16, dtype=dtype, device=device)
    try:
        torch.addmm(out, x, x, out_dtype=out.dtype, out=out)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, TypeError):
        return False
    return True


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias."""
    return F.linear(x, weight, bias)


def thin_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`linear` without gradients, for the few input rows of a decoding step.

    CPU matmul libraries repack the right operand on every call, so compute weight @ x.T and avoid repacking the weight.
    """
    if not x.is_cpu or x.dtype != torch.float32 or len(x) > THIN_ROWS:
        return F.linear(x, weight, bias)
    if len(x) >= ONEDNN_ROWS and _onednn_linear and torch.backends.mkldnn.enabled:
        product = _onednn_linear(weight, x.contiguous(), None, "none", [], "")
    else:
        product = torch.mm(weight, x.T)
    product = product.T.contiguous()
    return product if bias is None else product.add_(bias)


def matmul(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    """a @ b, written to `out` if that is given."""
    return torch.matmul(a, b) if out is None else torch.matmul(a, b, out=out)


def add_product(out: Tensor, a: Tensor, b: Tensor) -> None:
    """out += a @ b for an fp32 `out`; a product of 16-bit operands is never rounded to 16 bits."""
    if a.dtype == out.dtype:
        out.addmm_(a, b)
    elif out.is_cuda and torch.compiler.is_compiling():
        out.add_(torch.mm(a, b, out_dtype=out.dtype))
    elif out.is_cuda and _accumulates_in_fp32(a.dtype, out.device):
        torch.addmm(out, a, b, out_dtype=out.dtype, out=out)
    else:
        out.addmm_(a.to(out.dtype), b.to(out.dtype))
