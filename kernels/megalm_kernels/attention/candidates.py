"""Which kernels a device can run, fastest first, and which of them a call gets."""

import functools
import warnings
from collections.abc import Sequence
from importlib.metadata import distributions
from importlib.util import find_spec

import torch

from megalm_kernels.attention.batched import CPU_FLASH, CUDNN, CUDNN_MULTIPLE, EFFICIENT
from megalm_kernels.attention.blocked import BLOCKED
from megalm_kernels.attention.cpu import CPU
from megalm_kernels.attention.kernel import Kernel, Options
from megalm_kernels.attention.varlen import FLASH_2, FLASH_3, FLASH_4
from megalm_kernels.segments import Segments

KERNELS = {kernel.name: kernel for kernel in (CUDNN, FLASH_3, FLASH_4, FLASH_2, EFFICIENT, CPU, CPU_FLASH, BLOCKED)}
HOPPER, BLACKWELL = 9, 10  # Major compute capabilities.


@functools.cache
def candidates(
    device: torch.device, dtype: torch.dtype, head_size: int, dropout: bool, packages: bool = False
) -> tuple[Kernel, ...]:
    """The kernels to try, in order. The last takes every call. With `packages`, some may come from outside torch."""
    if device.type == "cpu":
        return CPU, BLOCKED
    if device.type != "cuda" or dtype == torch.float64:
        return (BLOCKED,)
    # Other head sizes overflow the shared memory of some GPUs in FlashAttention-2's backward pass.
    flash = [FLASH_2] if dtype != torch.float32 and (head_size <= 192 or (head_size == 256 and not dropout)) else []
    if torch.version.hip:
        return EFFICIENT, *flash, BLOCKED
    major, _ = torch.cuda.get_device_capability(device)
    if major < 8:
        return (BLOCKED,) if dtype == torch.bfloat16 else (EFFICIENT, BLOCKED)
    newer = []
    if major in (HOPPER, BLACKWELL) and dtype != torch.float32 and head_size <= 256:
        if _torch_offers_cudnn(device, dtype, head_size):
            newer.append(CUDNN)
        if packages and major == HOPPER and find_spec("flash_attn_3"):
            newer.append(FLASH_3)
        if packages and any(distributions(name="flash-attn-4")):  # Its module's name is also version 2's.
            newer.append(FLASH_4)
    return *newer, *flash, EFFICIENT, BLOCKED


def _torch_offers_cudnn(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    x = torch.empty(1, 1, CUDNN_MULTIPLE, head_size, dtype=dtype, device=device, requires_grad=True)
    return torch.backends.cuda.can_use_cudnn_attention(torch.backends.cuda.SDPAParams(x, x, x, None, 0.0, True, False))


@functools.cache
def named(names: str) -> tuple[Kernel, ...]:
    """Kernels from their names joined by commas, the form in which a custom operator can take them."""
    if unknown := [name for name in names.split(",") if name not in KERNELS]:
        raise ValueError(f"unknown attention kernel {unknown[0]!r}: use any of {', '.join(KERNELS)}")
    return tuple(KERNELS[name] for name in names.split(","))


def first_that_takes(kernels: Sequence[Kernel], heads: int, segments: Segments, options: Options) -> Kernel:
    """The kernel for one call. The log names it when a run starts, so a later change is warned of."""
    for kernel in kernels:
        if kernel.takes(segments, options):
            if kernel.fits(heads, segments, options):
                return kernel
            warnings.warn(
                f"{kernel.name} cannot index a micro-batch with so many documents, or with such long ones under "
                "dropout, so a slower attention kernel is used for it.",
                stacklevel=1,
            )
    raise ValueError(f"this mask needs another attention kernel than {', '.join(kernel.name for kernel in kernels)}")
