"""The matrix products of a linear layer, for code that writes its own backward pass."""

import functools

import torch
from torch import Tensor
from torch.nn import functional as F

THIN_ROWS = 64  # With more input rows, thin_linear calls F.linear.
VECTOR_WIDTH = 8  # oneDNN multiplies 16 input rows faster than 9 to 15, whose last vector it must mask.
ONEDNN_ROWS = 4  # With fewer input rows, BLAS is faster than oneDNN.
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


def accumulation_notices(dtype: torch.dtype, device: torch.device) -> tuple[str, ...]:
    """A notice if `add_product` has to fall back on this GPU."""
    if device.type != "cuda" or dtype == torch.float32 or _accumulates_in_fp32(dtype, device):
        return ()
    notice = (
        f"Each weight gradient is rounded to {dtype} before it is added in fp32: "
        f"torch {torch.__version__} has no {dtype} matmul with an fp32 result on {device}."
    )
    if dtype == torch.float16:
        notice += " The loss's gradients would overflow fp16, so they use fp32 matmuls, which are much slower."
    return (notice,)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias."""
    return F.linear(x, weight, bias)


def thin_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`linear` without gradients, for the few input rows of a decoding step.

    CPU matmul libraries repack the right operand on every call, so compute weight @ x.T and avoid repacking the weight.
    """
    rows = x.shape[0]
    if not x.is_cpu or x.dtype != torch.float32 or rows > THIN_ROWS or not weight.numel():
        return F.linear(x, weight, bias)
    if rows < ONEDNN_ROWS or not (_onednn_linear and torch.backends.mkldnn.enabled):
        product = _transposed(torch.mm(weight, x.T))
    elif padding := -rows % VECTOR_WIDTH:
        product = _transposed(_onednn_linear(weight, F.pad(x, (0, 0, 0, padding)), None, "none", [], ""))[:rows]
    else:
        product = _transposed(_onednn_linear(weight, x.contiguous(), None, "none", [], ""))
    return product if bias is None else product.add_(bias)


def _transposed(matrix: Tensor) -> Tensor:
    """`matrix.T.contiguous()`, several times faster: shuffling one channels-last pixel is a vectorised transpose."""
    rows, columns = matrix.shape
    if columns < 2:
        return matrix.view(columns, rows)
    size = rows * columns
    pixel = matrix.as_strided((1, size, 1, 1), (size, 1, size, size))
    return torch.native_channel_shuffle(pixel, rows).view(columns, rows)


def matmul(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    """a @ b, written to `out` if that is given."""
    return torch.matmul(a, b) if out is None else torch.matmul(a, b, out=out)


def add_product(out: Tensor, a: Tensor, b: Tensor, may_overflow: bool = False) -> None:
    """out += a @ b for an fp32 `out`, without rounding a product of 16-bit operands to 16 bits.

    A GPU that cannot do that rounds the product first, because an fp32 matmul is many times slower there. A product
    that `may_overflow` 16 bits gets the fp32 matmul all the same.
    """
    if torch.compiler.is_compiling():
        _add_product(out, a, b, may_overflow)
    elif a.dtype == out.dtype:
        out.addmm_(a, b)
    elif out.is_cuda and _accumulates_in_fp32(a.dtype, out.device):
        torch.addmm(out, a, b, out_dtype=out.dtype, out=out)
    elif out.is_cuda and not may_overflow:
        out.add_(torch.mm(a, b))
    else:
        out.addmm_(a.to(out.dtype), b.to(out.dtype))


@torch.library.custom_op("megalm::add_product", mutates_args=("out",))
def _add_product(out: Tensor, a: Tensor, b: Tensor, may_overflow: bool) -> None:
    """The compiler runs this operator in place. Traced, the product would be stored, and added in a second pass."""
    add_product(out, a, b, may_overflow)
