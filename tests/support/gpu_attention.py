"""Dense stand-ins for the GPU attention kernels, on the CPU.

They are registered behind torch's own operators, so each call passes the real schema and the real autograd formula.
Like the kernels, their backward trusts the output, log-sum-exp and generator state that it is handed.
"""

import contextlib
import itertools
import sys
import types

import pytest
import torch
import torch.nn.functional as F

from megalm_kernels.attention import batched
from megalm_kernels.segments import Segments


def band(queries, keys, diagonal, left=None, right=None):
    """Query i sees the keys from i + diagonal - left to i + diagonal + right. None or -1 is no limit."""
    mask = torch.ones(queries, keys, dtype=torch.bool)
    mask = mask if left in (None, -1) else mask.triu(diagonal - left)
    return mask if right in (None, -1) else mask.tril(diagonal + right)


def scores_and_keep(q, k, mask, scale, rate, generator):
    scores = torch.einsum("qhd,khd->hqk", q, k.repeat_interleave(q.shape[1] // k.shape[1], 1)) * scale
    scores = scores.masked_fill(~mask, -torch.inf)
    return scores, (torch.rand(scores.shape, generator=generator) >= rate).to(q) / (1 - rate) if rate else 1


def dense_forward(q, k, v, *settings):
    scores, keep = scores_and_keep(q, k, *settings, torch.default_generator)
    v = v.repeat_interleave(q.shape[1] // v.shape[1], 1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(2) * keep, v), scores.logsumexp(2)


def dense_backward(grad, q, k, v, out, lse, mask, scale, rate, generator):
    scores, keep = scores_and_keep(q, k, mask, scale, rate, generator)
    kv_heads, group = k.shape[1], q.shape[1] // k.shape[1]
    k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    weights = (scores - lse[:, :, None]).exp()
    d_scores = scale * weights * (torch.einsum("qhd,khd->hqk", grad, v) * keep - (grad * out).sum(2).T[:, :, None])
    dk, dv = torch.einsum("hqk,qhd->khd", d_scores, q), torch.einsum("hqk,qhd->khd", weights * keep, grad)
    return torch.einsum("hqk,khd->qhd", d_scores, k), *(x.unflatten(1, (kv_heads, group)).sum(2) for x in (dk, dv))


def rows_forward(q, k, v, *settings):
    rows = zip(q, k, v, strict=True)
    return tuple(map(torch.stack, zip(*(dense_forward(*row, *settings) for row in rows), strict=True)))


def rows_backward(tensors, *settings):
    rows = zip(*tensors, strict=True)
    return tuple(map(torch.stack, zip(*(dense_backward(*row, *settings) for row in rows), strict=True)))


def spans(q, k, query_offsets, key_offsets, longest_query, longest_key, left, right):
    """Each segment's queries and keys, and its mask, which is aligned to the lower right."""
    for x, offsets, longest in ((q, query_offsets, longest_query), (k, key_offsets, longest_key)):
        assert offsets.dtype == torch.int32 and offsets.is_contiguous() and x.stride(2) == 1
        assert offsets[0] == 0 and offsets[-1] == len(x) and 0 < offsets.diff().min() <= offsets.diff().max() <= longest
    for (a, b), (c, d) in zip(*(itertools.pairwise(x.tolist()) for x in (query_offsets, key_offsets)), strict=True):
        yield slice(a, b), slice(c, d), band(b - a, d - c, (d - c) - (b - a), left, right)


def sides(causal, window_size_left=None, window_size_right=None):
    return window_size_left, 0 if causal else window_size_right


def flash_forward(q, k, v, cu_q, cu_k, max_q, max_k, rate, causal, debug, *, scale, **window):
    unused = torch.zeros(2, dtype=torch.uint64), torch.zeros((), dtype=torch.uint64), torch.empty(0)
    if cu_q is None:
        return *rows_forward(q, k, v, band(max_q, max_k, 0, *sides(causal, **window)), scale, rate), *unused
    parts = spans(q, k, cu_q, cu_k, max_q, max_k, *sides(causal, **window))
    outs, norms = zip(*(dense_forward(q[i], k[j], v[j], mask, scale, rate) for i, j, mask in parts), strict=True)
    return torch.cat(outs), torch.cat(norms, 1), *unused


def flash_backward(grad, q, k, v, out, lse, cu_q, cu_k, max_q, max_k, rate, causal, state, unused, *, scale, **window):
    generator = torch.Generator().manual_seed(sum(state.tolist()))
    if cu_q is None:
        mask = band(max_q, max_k, 0, *sides(causal, **window))
        return rows_backward((grad, q, k, v, out, lse), mask, scale, rate, generator)
    assert lse.shape == (q.shape[1], len(q)) and lse.is_contiguous() and state.dtype == torch.uint64
    grads = [
        dense_backward(grad[i], q[i], k[j], v[j], out[i], lse[:, i], mask, scale, rate, generator)
        for i, j, mask in spans(q, k, cu_q, cu_k, max_q, max_k, *sides(causal, **window))
    ]
    return tuple(map(torch.cat, zip(*grads, strict=True)))


# The arguments of FlashAttention-3 and 4, by the names that those packages give them.


def flash4_forward(q, k, v, *, return_lse, causal, softmax_scale, **rest):
    layout = [rest.pop(name) for name in ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")]
    assert return_lse
    return flash_forward(q, k, v, *layout, 0.0, causal, False, scale=softmax_scale, **rest)


def flash4_backward(q, k, v, out, dout, lse, *, deterministic, causal, softmax_scale, **rest):
    layout = [rest.pop(name) for name in ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")]
    state = torch.zeros(2, dtype=torch.uint64)
    return flash_backward(dout, q, k, v, out, lse, *layout, 0.0, causal, state, None, scale=softmax_scale, **rest)


def flash3_forward(q, k, v, *, is_causal, num_splits, **rest):
    return flash4_forward(q, k, v, return_lse=True, causal=is_causal, **rest)[:4]


def flash3_backward(dout, q, k, v, out, softmax_lse, dq, dk, dv, *, is_causal, **rest):
    grads = flash4_backward(q, k, v, out, dout, softmax_lse, causal=is_causal, **rest)
    for buffer, grad in zip((dq, dk, dv), grads, strict=True):
        buffer.copy_(grad)


def lse_padding(q):
    return 0 if torch.version.hip else -q.shape[1] % 32


def efficient_mask(q, k, mask_type, window_size):
    assert not window_size or (mask_type == 1 and not torch.version.hip)
    return band(q.shape[1], k.shape[1], 0, window_size and window_size - 1, {0: None, 1: 0}[mask_type])


def efficient_forward(q, k, v, bias, cu_q, cu_k, max_q, max_k, rate, mask_type, want_lse, *, scale, window_size=None):
    assert q.shape[2] == k.shape[2] == v.shape[2] and want_lse and len(q) <= batched.MAX_GRID
    out, lse = rows_forward(q, k, v, efficient_mask(q, k, mask_type, window_size), scale, rate)
    return out, F.pad(lse, (0, lse_padding(q)), value=torch.inf), torch.empty(0), torch.empty(0), q.shape[1], k.shape[1]


def efficient_backward(
    grad, q, k, v, bias, out, cu_q, cu_k, max_q, max_k, lse, rate, seed, offset, kind, _, *, scale, window_size=None
):
    assert lse.shape == (len(q), q.shape[2], q.shape[1] + lse_padding(q)) and q.shape[2] == k.shape[2]
    assert lse.is_contiguous() and out.is_contiguous() and seed.dtype == offset.dtype == torch.int64
    generator = torch.Generator().manual_seed(int(seed + offset))
    tensors = grad, q, k, v, out, lse[:, :, : q.shape[1]]
    return *rows_backward(tensors, efficient_mask(q, k, kind, window_size), scale, rate, generator), torch.empty(0)


def cudnn_forward(q, k, v, bias, want_lse, rate=0.0, causal=False, *, scale):
    assert want_lse and causal and not rate and q.shape[2] % 128 == 0
    length = q.shape[2]
    out, lse = rows_forward(*(x.transpose(1, 2) for x in (q, k, v)), band(length, length, 0, right=0), scale, rate)
    seed = torch.zeros((), dtype=torch.int64)
    return out.transpose(1, 2), lse.unsqueeze(3), None, None, length, length, seed, seed.clone(), None


def cudnn_backward(grad, q, k, v, out, lse, seed, offset, bias, cu_q, cu_k, max_q, max_k, rate, causal, *, scale):
    assert lse.shape == (*q.shape[:3], 1) and lse.is_contiguous() and seed.dtype == offset.dtype == torch.int64
    assert bias is None and cu_q is None and cu_k is None and causal and not rate
    tensors = *(x.transpose(1, 2) for x in (grad, q, k, v, out)), lse.squeeze(3)
    return tuple(x.transpose(1, 2) for x in rows_backward(tensors, band(max_q, max_k, 0, right=0), scale, rate, None))


OPERATORS = {
    "_flash_attention_forward": flash_forward,
    "_flash_attention_backward": flash_backward,
    "_efficient_attention_forward": efficient_forward,
    "_efficient_attention_backward": efficient_backward,
    "_scaled_dot_product_cudnn_attention": cudnn_forward,
    "_scaled_dot_product_cudnn_attention_backward": cudnn_backward,
}


@contextlib.contextmanager
def stand_ins(**changed):
    """Yields the patch. Inside, `Segments.to` adds the index arrays. `changed` replaces functions of this module."""
    with pytest.MonkeyPatch.context() as patch, torch.library._scoped_library("aten", "IMPL") as library:
        for name, function in OPERATORS.items():
            library.impl(name, changed.get(function.__name__, function), "CPU")
        version_3 = types.SimpleNamespace(fwd=changed.get("flash3_forward", flash3_forward), bwd=flash3_backward)
        patch.setattr(torch.ops, "flash_attn_3", version_3)
        patch.setitem(sys.modules, "flash_attn_3._C", types.ModuleType("_C"))
        version_4 = types.ModuleType("interface")
        version_4._flash_attn_fwd = flash4_forward
        version_4._flash_attn_bwd = changed.get("flash4_backward", flash4_backward)
        patch.setitem(sys.modules, "flash_attn.cute.interface", version_4)
        patch.setattr(Segments, "to", lambda self, device: Segments(self.host, self.host_index()))
        yield patch
