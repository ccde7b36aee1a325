"""Attention from FlashAttention's variable-length kernel: one call, or two with prefixes, for any number of segments.

The log-sum-exp is kept as the kernel gives it: each call's [heads, queries], one after the other in memory.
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
    outs, norms = [], []
    for number, call in enumerate(calls):
        inputs = *_take(call.queries, q), *_take(call.keys, k, v)
        with dropout.part(number).seeding(q.device):
            out, lse, *_ = aten._flash_attention_forward(
                *inputs, *_layout(call), dropout.rate, call.causal, return_debug_mask=False, scale=scale
            )
        outs.append(out)
        norms.append(lse.flatten())
    return _by_position(calls, outs, q), (norms[0] if len(norms) == 1 else torch.cat(norms)).view(q.shape[:2])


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
    calls, heads = segments.varlen_calls(), q.shape[1]
    norms = lse.flatten().split([heads * len(q if call.queries is None else call.queries) for call in calls])
    dqs = []
    for number, (call, norm) in enumerate(zip(calls, norms, strict=True)):
        state = dropout.part(number).philox(q.device).view(torch.uint64)
        inputs = *_take(call.queries, grad, q), *_take(call.keys, k, v), *_take(call.queries, out), norm.view(heads, -1)
        dq, call_dk, call_dv = aten._flash_attention_backward(
            *inputs, *_layout(call), dropout.rate, call.causal, rng_state=state, unused=state[1], scale=scale
        )
        dqs.append(dq)
        if call.keys is None:
            dk, dv = call_dk.contiguous(), call_dv.contiguous()
        else:
            dk.index_add_(0, call.keys, call_dk)
            dv.index_add_(0, call.keys, call_dv)
    return _by_position(calls, dqs, q), dk, dv


def _layout(call: VarlenCall) -> tuple[Tensor, Tensor, int, int]:
    # The lengths are upper bounds. One of 1 would select the decoding path, which folds grouped heads into queries.
    return call.query_offsets, call.key_offsets, max(2, call.longest_query), max(2, call.longest_key)


def _take(positions: Tensor | None, *tensors: Tensor) -> list[Tensor]:
    return [x if positions is None else x.index_select(0, positions) for x in tensors]


def _by_position(calls: list[VarlenCall], parts: list[Tensor], q: Tensor) -> Tensor:
    if len(parts) == 1:
        return parts[0].contiguous()
    whole = q.new_empty(q.shape)
    for call, part in zip(calls, parts, strict=True):
        whole[call.queries] = part
    return whole
