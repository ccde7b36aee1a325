"""The choice between the torch and the Triton version of each operation."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from megalm_kernels import gelu, loss, norms, rotary, swiglu


class KernelError(RuntimeError):
    """The kernels that were asked for cannot run here."""


@dataclass(frozen=True)
class Kernels:
    rms_norm: Callable[..., tuple[Tensor, Tensor]] = norms.rms_norm
    layer_norm: Callable[..., tuple[Tensor, Tensor]] = norms.layer_norm
    bias_gelu: Callable[..., Tensor] = gelu.bias_gelu
    swiglu: Callable[..., Tensor] = swiglu.swiglu
    rotary: Callable[..., tuple[Tensor, Tensor, Tensor]] = rotary.rotary
    blocked_loss: Callable[..., tuple[Tensor, Tensor | None]] = loss.blocked_loss
    summary: str = "torch"
    notices: tuple[str, ...] = ()


def select(mode: str, device: torch.device | str, dtype: torch.dtype, widths: Mapping[str, int]) -> Kernels:
    if mode == "triton":
        raise KernelError("Triton kernels need a GPU. Use --kernels auto.")
    return Kernels()
