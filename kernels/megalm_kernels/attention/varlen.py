"""Attention from FlashAttention's variable-length kernel: one call, or two with prefixes, for any number of segments.

The log-sum-exp stays in the kernel's layout: the [heads, queries] tensors of the calls, concatenated in memory.
"""

import torch
from torch import Tensor

from megalm_kernels.attention.dropout import Dropout
from megalm_kernels.segments import Segments, VarlenCall

aten = torch.ops.aten


def forward(
    q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float, dropout: Dropout
) -> tuple[Tensor, Tensor]:
    calls = segments.varlen_calls()
    outs, lses = [], []
    for number, call in enumerate(calls):
        inputs = *_take(call.queries, q), *_take(call.keys, k, v)
        with dropout.part(number).seeding(q.device):
            out, lse, *_ = aten._flash_attention_forward(
                *inputs, *_layout(call), dropout.rate, call.causal, return_debug_mask=False, scale=scale
            )
        outs.append(out)
        lses.append(lse.flatten())
    return _scatter_queries(calls, outs, q), (lses[0] if len(lses) == 1 else torch.cat(lses)).view(q.shape[:2])


def backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    segments: Segments,
    scale: float,
    dropout: Dropout,
) -> tuple[Tensor, Tensor, Tensor]:
    calls = segments.varlen_calls()
    heads = q.shape[1]
    lses = lse.flatten().split([heads * len(q if call.queries is None else call.queries) for call in calls])
    dqs = []
    for number, (call, call_lse) in enumerate(zip(calls, lses, strict=True)):
        state = dropout.part(number).philox(q.device).view(torch.uint64)
        inputs = (
            *_take(call.queries, grad, q),
            *_take(call.keys, k, v),
            *_take(call.queries, out),
            call_lse.view(heads, -1),
        )
        dq, call_dk, call_dv = aten._flash_attention_backward(
            *inputs, *_layout(call), dropout.rate, call.causal, rng_state=state, unused=state[1], scale=scale
        )
        dqs.append(dq)
        if call.keys is None:
            dk, dv = call_dk.contiguous(), call_dv.contiguous()
        else:
            dk.index_add_(0, call.keys, call_dk)
            dv.index_add_(0, call.keys, call_dv)
    return _scatter_queries(calls, dqs, q), dk, dv


def _layout(call: VarlenCall) -> tuple[Tensor, Tensor, int, int]:
    # The maximum lengths need only be upper bounds. A maximum of 1 would select FlashAttention's decoding path,
    # which folds grouped heads into the query dimension.
    return call.query_offsets, call.key_offsets, max(2, call.longest_query), max(2, call.longest_key)


def _take(positions: Tensor | None, *tensors: Tensor) -> list[Tensor]:
    return [x if positions is None else x.index_select(0, positions) for x in tensors]


def _scatter_queries(calls: list[VarlenCall], parts: list[Tensor], q: Tensor) -> Tensor:
    if len(parts) == 1:
        return parts[0].contiguous()
    merged = q.new_empty(q.shape)
    for call, part in zip(calls, parts, strict=True):
        merged[call.queries] = part
    return merged
