"""Attention over the segments of a flat sequence, eagerly and under torch.compile.

Under torch.compile the kernel choice and every loop over segments run inside one custom operator, so that nothing is
recompiled when the segment boundaries change. Eager calls bypass that operator, whose dispatch can outlast the kernel.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import reduce
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megalm_kernels.attention.candidates import candidates, first_that_takes, named
from megalm_kernels.attention.dropout import NO_DROPOUT, Dropout
from megalm_kernels.attention.kernel import Kernel, Options
from megalm_kernels.autograd import direct
from megalm_kernels.segments import Segments, segments_from

ALIGNMENT = 8  # GPU kernels load 16 bytes at a time


class Settings(NamedTuple):
    """The arguments of `attention` beyond its tensors and segments, as its custom operators take them."""

    seed: Tensor | None
    scale: float
    rate: float
    window: int | None
    kernels: str

    def part(self, *numbers: int) -> "Settings":
        """The settings for one of several calls, each of which draws its own dropout mask."""
        if self.seed is None:
            return self
        dropout = reduce(Dropout.part, numbers, Dropout(self.rate, int(self.seed)))
        return self._replace(seed=torch.tensor(dropout.seed, device="cpu"))


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    segments: Segments,
    dropout: float = 0.0,
    seed: Tensor | None = None,
    *,
    window: int | None = None,
    scale: float | None = None,
    kernels: str = "",
    strategy: Callable[[Tensor, Tensor, Tensor, Segments, Settings], Tensor] | None = None,
) -> Tensor:
    """Softmax attention of q [T, Hq, D] on k and v [T, Hkv, D] under `segments`, as a contiguous [T, Hq, D].

    The dropout mask is a function of `seed`, a 0-dim int64 CPU tensor, so no torch generator's state changes.
    With a `window`, query i sees key j only if |i - j| < window. `scale` multiplies the scores; the default is D^-0.5.
    `kernels` names the kernels to try, in order and joined by commas; the default is those of torch's that suit q.
    A `strategy` of context parallelism gets the checked arguments, and attends across ranks in place of one kernel.
    """
    if q.dim() != 3 or k.dim() != 3 or k.shape != v.shape or q.shape[::2] != k.shape[::2] or q.shape[1] % k.shape[1]:
        raise ValueError(f"need q [T, n x H, D] and k, v [T, H, D]; got {q.shape}, {k.shape} and {v.shape}")
    if not 0 <= dropout < 1:
        raise ValueError(f"attention dropout must be at least 0 and below 1; got {dropout}")
    if dropout and seed is None:
        raise ValueError("attention dropout needs a seed")
    if window is not None and window < 1:
        raise ValueError(f"the window must be at least 1, or None for no window; got {window}")
    head_size = q.shape[2]
    if scale is None:
        scale = head_size**-0.5
    elif not 0 < scale < float("inf"):
        raise ValueError(f"the scale must be a positive number; got {scale}")
    if q.is_cuda and head_size % ALIGNMENT:
        q, k, v = (F.pad(x, (0, -head_size % ALIGNMENT)) for x in (q, k, v))
    settings = Settings(seed if dropout else None, scale, dropout, window, kernels)
    if strategy is not None:
        out = strategy(q, k, v, segments, settings)
    elif _needs_operator(q):
        out, _ = forward_pass(q, k, v, segments, settings)
    else:
        kernel, options = _plan(q, segments, *settings)
        arguments = _aligned(q), _aligned(k), _aligned(v), segments, options
        fused = kernel.fused(*arguments)
        out = _EagerAttention.apply(*arguments, kernel) if fused is None else fused
    return (out if out.shape[2] == head_size else out[:, :, :head_size]).contiguous()


def forward_pass(q: Tensor, k: Tensor, v: Tensor, segments: Segments, settings: Settings) -> tuple[Tensor, Tensor]:
    """The output, and the log-sum-exp as [Hq, T]."""
    if _needs_operator(q):
        return _forward(q, k, v, segments.host, segments.index, *settings)
    return _kernel_forward(q, k, v, segments, settings)


def backward_pass(tensors: Sequence[Tensor], segments: Segments, settings: Settings) -> Sequence[Tensor]:
    """dq, dk and dv from (grad, q, k, v, out, lse). `out` and `lse` may include attention on further keys."""
    if _needs_operator(tensors[0]):
        return _backward(*tensors, segments.host, segments.index, *settings)
    return _kernel_backward(tensors, segments, settings)


def _needs_operator(x: Tensor) -> bool:
    """Tensor subclasses may be fake tensors, whose segment offsets cannot be read."""
    return torch.compiler.is_compiling() or type(x) is not Tensor or x.is_meta


def _kernel_forward(q: Tensor, k: Tensor, v: Tensor, segments: Segments, settings: Settings) -> tuple[Tensor, Tensor]:
    kernel, options = _plan(q, segments, *settings)
    out, lse = _without_autocast(kernel.forward, *map(_aligned, (q, k, v)), segments, options)
    return out, lse.T.contiguous()


def _kernel_backward(tensors: Sequence[Tensor], segments: Segments, settings: Settings) -> Sequence[Tensor]:
    grad, q, k, v, out, lse = tensors
    kernel, options = _plan(q, segments, *settings)
    inputs = *map(_aligned, (grad.contiguous(), q, k, v)), out, lse.T
    return _without_autocast(kernel.backward, *inputs, segments, options)


def _plan(
    q: Tensor, segments: Segments, seed: Tensor | None, scale: float, rate: float, window: int | None, kernels: str
) -> tuple[Kernel, Options]:
    tokens, heads, head_size = q.shape
    if segments.offsets[-1] != tokens:
        raise ValueError(f"the segments cover {segments.offsets[-1]} tokens, but there are {tokens}")
    dropout = NO_DROPOUT if seed is None else Dropout(rate, int(seed))
    options = Options(scale, window if window and window < segments.longest else None, dropout)
    choices = named(kernels) if kernels else candidates(q.device, q.dtype, head_size, bool(rate))
    return first_that_takes(choices, heads, segments, options), options


def _aligned(x: Tensor) -> Tensor:
    """`x` if its strides and alignment suit the kernels, as slices of a fused QKV do, else a contiguous copy."""
    token, head, channel = x.stride()
    aligned = not x.is_cuda or not (x.storage_offset() | token | head) % ALIGNMENT
    return x if aligned and channel == 1 and token and head else x.clone(memory_format=torch.contiguous_format)


def _without_autocast(function: Callable[..., Sequence[Tensor]], first: Tensor, *rest: Any) -> Sequence[Tensor]:
    device_type = first.device.type
    with torch.autocast(device_type, enabled=False) if torch.is_autocast_enabled(device_type) else nullcontext():
        return function(first, *rest)


@direct
class _EagerAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, segments: Segments, options: Options, kernel: Kernel
    ) -> Tensor:
        ctx.plan = segments, options, kernel
        out, lse = _without_autocast(kernel.forward, q, k, v, segments, options)
        ctx.save_for_backward(q, k, v, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        segments, options, kernel = ctx.plan
        grads = _without_autocast(kernel.backward, _aligned(grad.contiguous()), *ctx.saved_tensors, segments, options)
        return *grads, None, None, None


@torch.library.custom_op("megalm::attention", mutates_args=())
def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    host: Tensor,
    index: Tensor | None,
    seed: Tensor | None,
    scale: float,
    rate: float,
    window: int | None,
    kernels: str,
) -> tuple[Tensor, Tensor]:
    return _kernel_forward(q, k, v, segments_from(host, index), Settings(seed, scale, rate, window, kernels))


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
    window: int | None,
    kernels: str,
) -> tuple[Tensor, Tensor, Tensor]:
    settings = Settings(seed, scale, rate, window, kernels)
    dq, dk, dv = _kernel_backward((grad, q, k, v, out, lse), segments_from(host, index), settings)
    return dq, dk, dv


@_forward.register_fake
def _fake_forward(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    tokens, heads, _channels = q.shape
    return q.new_empty(q.shape), q.new_empty(heads, tokens, dtype=torch.promote_types(q.dtype, torch.float32))


@_backward.register_fake
def _fake_backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, v, host, index, seed, *ctx.settings = inputs
    ctx.save_for_backward(q, k, v, *output, host, index, seed)
    ctx.mark_non_differentiable(output[1])


def _autograd_backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return *_backward(grad, *ctx.saved_tensors, *ctx.settings), *[None] * 7


_forward.register_autograd(_autograd_backward, setup_context=_setup_context)
