"""The matrix products of a linear layer, for code that writes its own backward pass."""

import torch
from torch import Tensor
from torch.nn import functional as F

_WIDENS = "dtype_out" in torch.ops.aten.addmm.overloads()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias."""
    return F.linear(x, weight, bias)


def matmul(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    """a @ b, written to `out` if that is given."""
    return torch.matmul(a, b) if out is None else torch.matmul(a, b, out=out)


def add_product(out: Tensor, a: Tensor, b: Tensor) -> None:
    """out += a @ b for an fp32 `out`; a product of 16-bit operands is never rounded to 16 bits."""
    if a.dtype == out.dtype:
        out.addmm_(a, b)
    elif out.is_cuda and _WIDENS:
        torch.addmm(out, a, b, out_dtype=out.dtype, out=out)
    else:
        out.addmm_(a.to(out.dtype), b.to(out.dtype))
