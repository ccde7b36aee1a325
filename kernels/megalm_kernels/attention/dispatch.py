"""Attention over the segments of a flat sequence, and the choice of kernel.

Under torch.compile the kernel choice and every loop over segments run inside one custom operator, so that nothing is
recompiled when the segment boundaries change. Eager calls bypass that operator, whose dispatch can outlast the kernel.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megalm_kernels.attention import blocked, varlen
from megalm_kernels.attention.batched import CPU_FLASH, EFFICIENT, MAX_DROPOUT_SCORES, MAX_GRID
from megalm_kernels.attention.dropout import Dropout
from megalm_kernels.segments import Segments

ALIGNMENT = 8  # GPU kernels load 16 bytes at a time


class Kernel(NamedTuple):
    name: str
    forward: Callable[..., tuple[Tensor, Tensor]]
    backward: Callable[..., tuple[Tensor, Tensor, Tensor]]


BLOCKED = Kernel("blocked attention", blocked.forward, blocked.backward)
FLASH_CPU = Kernel("CPU flash attention", CPU_FLASH.forward, CPU_FLASH.backward)
FLASH_VARLEN = Kernel("variable-length flash attention", varlen.forward, varlen.backward)
MEMORY_EFFICIENT = Kernel("memory-efficient attention", EFFICIENT.forward, EFFICIENT.backward)


def attention(
    q: Tensor, k: Tensor, v: Tensor, segments: Segments, dropout: float = 0.0, seed: Tensor | None = None
) -> Tensor:
    """Softmax attention of q [T, Hq, D] on k and v [T, Hkv, D] under `segments`, as a contiguous [T, Hq, D].

    The dropout mask is a function of `seed`, a 0-dim int64 CPU tensor, so no torch generator's state changes.
    """
    if q.dim() != 3 or k.dim() != 3 or k.shape != v.shape or q.shape[::2] != k.shape[::2] or q.shape[1] % k.shape[1]:
        raise ValueError(f"need q [T, n x H, D] and k, v [T, H, D]; got {q.shape}, {k.shape} and {v.shape}")
    if not 0 <= dropout < 1:
        raise ValueError(f"attention dropout must be at least 0 and below 1; got {dropout}")
    if dropout and seed is None:
        raise ValueError("attention dropout needs a seed")
    head_size = q.shape[2]
    if q.is_cuda and head_size % ALIGNMENT:
        q, k, v = (F.pad(x, (0, -head_size % ALIGNMENT)) for x in (q, k, v))
    scale = head_size**-0.5
    # Tensor subclasses may be fake tensors, whose segment offsets cannot be read.
    if torch.compiler.is_compiling() or type(q) is not Tensor or q.is_meta:
        out, _ = _forward(q, k, v, segments.host, segments.index, seed if dropout else None, scale, dropout)
    elif rows := _sdpa_batch_size(q, segments, dropout):
        out = _sdpa(q, k, v, rows, scale)
    else:
        out = _EagerAttention.apply(q, k, v, segments, seed if dropout else None, scale, dropout)
    return (out if out.shape[2] == head_size else out[:, :, :head_size]).contiguous()


def describe(device: torch.device | str, dtype: torch.dtype, dropout: float, packed: bool, head_size: int = 64) -> str:
    """The name of the attention kernel, for the log. `packed` is False only for causal segments of equal length."""
    kernel = _preferred_kernel(torch.device(device), dtype, dropout, head_size)
    return "SDPA or flash attention" if kernel is FLASH_VARLEN and not dropout and not packed else kernel.name


def _preferred_kernel(device: torch.device, dtype: torch.dtype, dropout: float, head_size: int) -> Kernel:
    if device.type == "cpu":
        return BLOCKED if dropout else FLASH_CPU
    if device.type != "cuda" or dtype == torch.float64:
        return BLOCKED
    if torch.version.hip:
        return MEMORY_EFFICIENT
    if torch.cuda.get_device_capability(device) < (8, 0):
        return BLOCKED if dtype == torch.bfloat16 else MEMORY_EFFICIENT
    # Other head sizes overflow the shared memory of some GPUs in flash attention's backward.
    fits = head_size <= 192 or (head_size == 256 and not dropout)
    return FLASH_VARLEN if fits and dtype != torch.float32 else MEMORY_EFFICIENT


def _choose_kernel(q: Tensor, segments: Segments, dropout: float) -> Kernel:
    """The preferred kernel, or a fallback if the segments exceed its launch grid or its dropout indexing."""
    if segments.offsets[-1] != q.shape[0]:
        raise ValueError(f"the segments cover {segments.offsets[-1]} tokens, but there are {len(q)}")
    kernel = _preferred_kernel(q.device, q.dtype, dropout, q.shape[2])
    if kernel is FLASH_VARLEN and len(segments.prefixes) > MAX_GRID:
        kernel = MEMORY_EFFICIENT
    if kernel is MEMORY_EFFICIENT and dropout and not torch.version.hip:
        return kernel if q.shape[1] * int(segments.lengths.max()) ** 2 <= MAX_DROPOUT_SCORES else BLOCKED
    return kernel


def _sdpa_batch_size(q: Tensor, segments: Segments, dropout: float) -> int:
    """The batch size if the segments form an ordinary causal batch that SDPA is sure to fuse, else 0."""
    if dropout or not segments.causal_batch:
        return 0
    rows, length = segments.causal_batch
    kernel = _choose_kernel(q, segments, dropout)
    if kernel is FLASH_CPU:
        return 0 if torch.is_autocast_enabled("cpu") else rows
    # cuDNN compiles a kernel for each shape, so keep the irregular lengths of fine-tuning batches away from SDPA.
    return rows if kernel is FLASH_VARLEN and q.is_cuda and length % 128 == 0 else 0


def _sdpa(q: Tensor, k: Tensor, v: Tensor, rows: int, scale: float) -> Tensor:
    """Causal attention by torch's own operator, whose backward pass runs without Python."""
    q, k, v = (_aligned(x).view(rows, -1, *x.shape[1:]).transpose(1, 2) for x in (q, k, v))
    if q.is_cuda:  # SDPA may dispatch to a faster kernel for this GPU, such as cuDNN's.
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)
    else:
        out, _ = torch._scaled_dot_product_flash_attention_for_cpu(q, k, v, is_causal=True, scale=scale)
    return out.transpose(1, 2).flatten(0, 1)


def _aligned(x: Tensor) -> Tensor:
    """`x` if its strides and alignment suit the kernels, as slices of a fused QKV do, else a contiguous copy."""
    aligned = not x.is_cuda or not any(n % ALIGNMENT for n in (x.storage_offset(), *x.stride()[:2]))
    return x if aligned and x.stride(2) == 1 and all(x.stride()) else x.clone(memory_format=torch.contiguous_format)


def _run(
    backward: bool, tensors: list[Tensor], segments: Segments, seed: Tensor | None, scale: float, rate: float
) -> Any:
    kernel = _choose_kernel(tensors[0], segments, rate)
    dropout = Dropout(rate, 0 if seed is None else int(seed))
    device_type = tensors[0].device.type
    with torch.autocast(device_type, enabled=False) if torch.is_autocast_enabled(device_type) else nullcontext():
        return (kernel.backward if backward else kernel.forward)(*tensors, segments, scale, dropout)


class _EagerAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, segments: Segments, seed: Tensor | None, scale: float, rate: float
    ) -> Tensor:
        ctx.arguments = (segments, seed, scale, rate)
        out, lse = _run(False, [*map(_aligned, (q, k, v))], *ctx.arguments)
        ctx.save_for_backward(q, k, v, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse = ctx.saved_tensors
        return *_run(True, [*map(_aligned, (grad.contiguous(), q, k, v)), out, lse], *ctx.arguments), *[None] * 4


@torch.library.custom_op("megalm::attention", mutates_args=())
def _forward(
    q: Tensor, k: Tensor, v: Tensor, host: Tensor, index: Tensor | None, seed: Tensor | None, scale: float, rate: float
) -> tuple[Tensor, Tensor]:
    """The output and its T x Hq log-sum-exp values, whose memory order and logarithm base depend on the kernel."""
    return _run(False, [*map(_aligned, (q, k, v))], Segments(host, index), seed, scale, rate)


@torch.library.custom_op("megalm::attention_backward", mutates_args=())
def _backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    host: Tensor,
    index: Tensor | None,
    seed: Tensor | None,
    scale: float,
    rate: float,
) -> tuple[Tensor, Tensor, Tensor]:
    tensors = [*map(_aligned, (grad.contiguous(), q, k, v)), out, lse]
    return _run(True, tensors, Segments(host, index), seed, scale, rate)


@_forward.register_fake
def _fake_forward(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.promote_types(q.dtype, torch.float32))


@_backward.register_fake
def _fake_backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, v, host, index, seed, ctx.scale, ctx.rate = inputs
    ctx.save_for_backward(q, k, v, *output, host, index, seed)
    ctx.mark_non_differentiable(output[1])


def _autograd_backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return *_backward(grad, *ctx.saved_tensors, ctx.scale, ctx.rate), None, None, None, None, None


_forward.register_autograd(_autograd_backward, setup_context=_setup_context)
