"""GELU with the bias add, in torch."""

from torch import Tensor
from torch.nn import functional as F


def bias_gelu(x: Tensor, bias: Tensor | None, tanh: bool) -> Tensor:
    return F.gelu(x if bias is None else x + bias, approximate="tanh" if tanh else "none")
