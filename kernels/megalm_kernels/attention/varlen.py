"""Attention from FlashAttention's variable-length kernels: one call, or two with prefixes, for any number of segments.

Version 2 comes with torch. Versions 3 and 4 are separate packages, and are called directly. torch can put them behind
its own operators, but that is process-wide, and torch 2.11 leaves the window out of version 4's backward pass.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from megalm_kernels.attention.kernel import MAX_GRID, Kernel, Options
from megalm_kernels.segments import Segments, VarlenCall

aten = torch.ops.aten


@dataclass(frozen=True)
class Varlen:
    """Applies a variable-length kernel to segments. The kernel's log-sum-exp is a contiguous [heads, queries]."""

    kernel_forward: Callable[..., Sequence[Tensor]]
    kernel_backward: Callable[..., Sequence[Tensor]]

    def forward(self, q: Tensor, k: Tensor, v: Tensor, segments: Segments, options: Options) -> tuple[Tensor, Tensor]:
        calls = segments.varlen_calls()
        outs, lses = [], []
        for number, call in enumerate(calls):
            inputs = *_take(call.queries, q), *_take(call.keys, k, v)
            out, lse, *_ = self.kernel_forward(*inputs, call, options.part(number))
            outs.append(out)
            lses.append(lse.T)
        return _scatter_queries(calls, outs).contiguous(), _scatter_queries(calls, lses)

    def backward(
        self,
        grad: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        segments: Segments,
        options: Options,
    ) -> tuple[Tensor, Tensor, Tensor]:
        calls = segments.varlen_calls()
        dqs = []
        for number, call in enumerate(calls):
            call_grad, call_q, call_out, call_lse = _take(call.queries, grad, q, out, lse)
            inputs = call_grad, call_q, *_take(call.keys, k, v), call_out, call_lse.T.contiguous()
            dq, call_dk, call_dv = self.kernel_backward(*inputs, call, options.part(number))
            dqs.append(dq)
            if call.keys is None:
                dk, dv = call_dk.contiguous(), call_dv.contiguous()
                continue
            if number == 0:  # A shared prompt's keys get a term from each continuation, so they are summed in fp32.
                dk, dv = (lse.new_zeros(x.shape) for x in (k, v))
            dk.index_add_(0, call.keys, call_dk.to(dk.dtype))
            dv.index_add_(0, call.keys, call_dv.to(dv.dtype))
        return _scatter_queries(calls, dqs).contiguous(), dk.to(k.dtype), dv.to(v.dtype)


def _take(positions: Tensor | None, *tensors: Tensor) -> Sequence[Tensor]:
    return tensors if positions is None else [x.index_select(0, positions) for x in tensors]


def _scatter_queries(calls: list[VarlenCall], parts: list[Tensor]) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    merged = parts[0].new_empty(sum(map(len, parts)), *parts[0].shape[1:])
    for call, part in zip(calls, parts, strict=True):
        merged[call.queries] = part
    return merged


def _layout(call: VarlenCall) -> tuple[Tensor, Tensor, int, int]:
    # The maximum lengths need only be upper bounds. A maximum of 1 would select FlashAttention's decoding path,
    # which folds grouped heads into the query dimension.
    return call.query_offsets, call.key_offsets, max(2, call.longest_query), max(2, call.longest_key)


def _scale_and_window(causal: bool, options: Options, scale_name: str = "scale") -> dict[str, Any]:
    """Keyword arguments. The kernels count the keys on each side of the diagonal that ends at the lower right."""
    if options.window is None:
        return {scale_name: options.scale}
    # The call on a prefix has one query less than it has keys, so its diagonal is one key too far to the right.
    left, right = (options.window - 1, 0) if causal else (options.window, options.window - 2)
    return {scale_name: options.scale, "window_size_left": left, "window_size_right": right}


def _flash2_forward(q: Tensor, k: Tensor, v: Tensor, call: VarlenCall, options: Options) -> Sequence[Tensor]:
    with options.dropout.seeding(q.device):
        return aten._flash_attention_forward.default(
            q, k, v, *_layout(call), options.dropout.rate, call.causal, False, **_scale_and_window(call.causal, options)
        )


def _flash2_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, call: VarlenCall, options: Options
) -> Sequence[Tensor]:
    state = options.dropout.philox(q.device).view(torch.uint64)
    rest = *_layout(call), options.dropout.rate, call.causal, state, state[1]
    return aten._flash_attention_backward.default(
        grad, q, k, v, out, lse, *rest, **_scale_and_window(call.causal, options)
    )


def _flash2_fused(q: Tensor, k: Tensor, v: Tensor, segments: Segments, options: Options) -> Tensor | None:
    if options.dropout.rate or segments.has_prefix or segments.shared_prompts:
        return None
    if segments.causal_batch is None or segments.longest == 1:
        return _flash2_forward(q, k, v, segments.varlen_calls()[0], options)[0]
    rows, length = segments.causal_batch
    q, k, v = (x.unflatten(0, (rows, length)) for x in (q, k, v))
    out, *_ = aten._flash_attention_forward.default(
        q, k, v, None, None, length, length, 0.0, True, False, **_scale_and_window(True, options)
    )
    return out.flatten(0, 1)


def _package_keywords(call: VarlenCall, options: Options) -> dict[str, Any]:
    """The keyword arguments that versions 3 and 4 share."""
    names = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")
    return dict(zip(names, _layout(call), strict=True), **_scale_and_window(call.causal, options, "softmax_scale"))


def _flash3_forward(q: Tensor, k: Tensor, v: Tensor, call: VarlenCall, options: Options) -> Sequence[Tensor]:
    import_module("flash_attn_3._C")  # Registers the operators.
    return torch.ops.flash_attn_3.fwd(q, k, v, is_causal=call.causal, num_splits=1, **_package_keywords(call, options))


def _flash3_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, call: VarlenCall, options: Options
) -> Sequence[Tensor]:
    grads = [x.new_empty(x.shape) for x in (q, k, v)]
    keywords = _package_keywords(call, options) | {"deterministic": torch.are_deterministic_algorithms_enabled()}
    torch.ops.flash_attn_3.bwd(grad, q, k, v, out, lse, *grads, is_causal=call.causal, **keywords)
    return grads


def _flash4_forward(q: Tensor, k: Tensor, v: Tensor, call: VarlenCall, options: Options) -> Sequence[Tensor]:
    forward = import_module("flash_attn.cute.interface")._flash_attn_fwd
    return forward(q, k, v, causal=call.causal, return_lse=True, **_package_keywords(call, options))


def _flash4_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, call: VarlenCall, options: Options
) -> Sequence[Tensor]:
    backward = import_module("flash_attn.cute.interface")._flash_attn_bwd
    keywords = _package_keywords(call, options) | {"deterministic": torch.are_deterministic_algorithms_enabled()}
    return backward(q, k, v, out, grad, lse, causal=call.causal, **keywords)


def _takes_window(segments: Segments, options: Options) -> bool:
    """In a prefix, a window of 1 would need -1 keys on the right, which the kernels read as no limit."""
    return options.window != 1 or not segments.has_prefix


def _takes_no_dropout(segments: Segments, options: Options) -> bool:
    return not options.dropout.rate and _takes_window(segments, options)


def _flash2_takes(segments: Segments, options: Options) -> bool:
    """ROCm's kernel keeps dropout's state in another form."""
    return (_takes_no_dropout if torch.version.hip else _takes_window)(segments, options)


def _fits(heads: int, segments: Segments, options: Options) -> bool:
    return len(segments.prefixes) <= MAX_GRID


_flash2 = Varlen(_flash2_forward, _flash2_backward)
_flash3 = Varlen(_flash3_forward, _flash3_backward)
_flash4 = Varlen(_flash4_forward, _flash4_backward)
FLASH_2 = Kernel("FlashAttention-2", _flash2.forward, _flash2.backward, _flash2_takes, _fits, _flash2_fused)
FLASH_3 = Kernel("FlashAttention-3", _flash3.forward, _flash3.backward, _takes_no_dropout, _fits)
FLASH_4 = Kernel("FlashAttention-4", _flash4.forward, _flash4.backward, _takes_no_dropout, _fits)
