"""Tests the indexing around the GPU attention kernels, on the CPU.

Dense stand-ins take the place of the CUDA kernels behind torch's own operators, so each call passes the real schema.
Like the kernels, their backward trusts the output, log-sum-exp and generator state that it is handed.
"""

import functools
import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from megalm_kernels.attention import batched, dispatch
from megalm_kernels.segments import Segments
from support.attention import assert_matches_oracle, inputs, layouts, segments_of

aten = torch.ops.aten


def scores_and_keep(q, k, diagonal, scale, rate, generator):
    scores = torch.einsum("qhd,khd->hqk", q, k.repeat_interleave(q.shape[1] // k.shape[1], 1)) * scale
    if diagonal is not None:
        scores = scores.masked_fill(torch.ones(len(q), len(k)).triu(diagonal + 1).bool(), -torch.inf)
    return scores, (torch.rand(scores.shape, generator=generator) >= rate).double() / (1 - rate) if rate else 1


def dense_forward(q, k, v, *settings):
    scores, keep = scores_and_keep(q, k, *settings, torch.default_generator)
    v = v.repeat_interleave(q.shape[1] // v.shape[1], 1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(2) * keep, v), scores.logsumexp(2)


def dense_backward(grad, q, k, v, out, lse, diagonal, scale, rate, generator):
    scores, keep = scores_and_keep(q, k, diagonal, scale, rate, generator)
    kv_heads, group = k.shape[1], q.shape[1] // k.shape[1]
    k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    weights = (scores - lse[:, :, None]).exp()
    d_scores = scale * weights * (torch.einsum("qhd,khd->hqk", grad, v) * keep - (grad * out).sum(2).T[:, :, None])
    dk, dv = torch.einsum("hqk,qhd->khd", d_scores, q), torch.einsum("hqk,qhd->khd", weights * keep, grad)
    return torch.einsum("hqk,khd->qhd", d_scores, k), *(x.unflatten(1, (kv_heads, group)).sum(2) for x in (dk, dv))


def spans(q, k, query_offsets, key_offsets, longest_query, longest_key, causal):
    """Each segment's queries and keys, and its diagonal when aligned to the lower right."""
    for x, offsets, longest in ((q, query_offsets, longest_query), (k, key_offsets, longest_key)):
        assert offsets.dtype == torch.int32 and offsets.is_contiguous() and x.stride(2) == 1
        assert offsets[0] == 0 and offsets[-1] == len(x) and 0 < offsets.diff().min() <= offsets.diff().max() <= longest
    for (a, b), (c, d) in zip(*(itertools.pairwise(x.tolist()) for x in (query_offsets, key_offsets)), strict=True):
        yield slice(a, b), slice(c, d), (d - c) - (b - a) if causal else None


def flash_forward(q, k, v, cu_q, cu_k, max_q, max_k, rate, causal, debug, *, scale):
    parts = spans(q, k, cu_q, cu_k, max_q, max_k, causal)
    outs, norms = zip(*(dense_forward(q[i], k[j], v[j], d, scale, rate) for i, j, d in parts), strict=True)
    return torch.cat(outs), torch.cat(norms, 1), *(torch.empty(0) for _ in range(3))


def flash_backward(grad, q, k, v, out, lse, cu_q, cu_k, max_q, max_k, rate, causal, state, unused, *, scale):
    assert lse.shape == (q.shape[1], len(q)) and lse.is_contiguous() and state.dtype == torch.uint64
    seed, offset = state.tolist()
    generator = torch.Generator().manual_seed(seed + offset)
    grads = [
        dense_backward(grad[i], q[i], k[j], v[j], out[i], lse[:, i], diagonal, scale, rate, generator)
        for i, j, diagonal in spans(q, k, cu_q, cu_k, max_q, max_k, causal)
    ]
    return tuple(map(torch.cat, zip(*grads, strict=True)))


def lse_padding(q):
    return 0 if torch.version.hip else -q.shape[1] % 32


def efficient_forward(q, k, v, bias, cu_q, cu_k, max_q, max_k, rate, mask_type, want_lse, *, scale):
    assert q.shape[2] == k.shape[2] == v.shape[2] and want_lse and len(q) <= batched.MAX_GRID
    rows = [dense_forward(*row, {0: None, 1: 0}[mask_type], scale, rate) for row in zip(q, k, v, strict=True)]
    out, lse = map(torch.stack, zip(*rows, strict=True))
    return out, F.pad(lse, (0, lse_padding(q)), value=torch.inf), torch.empty(0), torch.empty(0), q.shape[1], k.shape[1]


def efficient_backward(grad, q, k, v, bias, out, cu_q, cu_k, max_q, max_k, lse, rate, seed, offset, mask, _, *, scale):
    assert lse.shape == (len(q), q.shape[2], q.shape[1] + lse_padding(q)) and q.shape[2] == k.shape[2]
    assert lse.is_contiguous() and out.is_contiguous() and seed.dtype == offset.dtype == torch.int64
    generator = torch.Generator().manual_seed(int(seed + offset))
    rows = zip(grad, q, k, v, out, lse[:, :, : q.shape[1]], strict=True)
    grads = [dense_backward(*row, {0: None, 1: 0}[mask], scale, rate, generator) for row in rows]
    return *map(torch.stack, zip(*grads, strict=True)), torch.empty(0)


class StandIns(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        table = {
            aten._flash_attention_forward.default: flash_forward,
            aten._flash_attention_backward.default: flash_backward,
            aten._efficient_attention_forward.default: efficient_forward,
            aten._efficient_attention_backward.default: efficient_backward,
        }
        return table.get(operator, operator)(*args, **(kwargs or {}))


def on_stand_ins(function, *args):
    with StandIns():
        return function(*args)


def use(patch, kernel):
    passes = [functools.partial(on_stand_ins, function) for function in (kernel.forward, kernel.backward)]
    patch.setattr(dispatch, "_preferred_kernel", lambda *_: dispatch.Kernel(kernel.name, *passes))


@pytest.mark.parametrize("rate", [0.0, 0.3])
@pytest.mark.parametrize(
    ("kernel", "hip"),
    [(dispatch.FLASH_VARLEN, None), (dispatch.MEMORY_EFFICIENT, None), (dispatch.MEMORY_EFFICIENT, "7.0")],
    ids=["flash", "efficient", "rocm"],
)
@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(layout=layouts(), heads=st.sampled_from([(2, 2), (4, 2), (3, 1)]))
def test_routes_match_a_dense_mask(rate, kernel, hip, layout, heads):
    host = segments_of(layout)
    state = torch.get_rng_state()
    with pytest.MonkeyPatch.context() as patch:
        use(patch, kernel)
        patch.setattr(torch.version, "hip", hip)
        tensors = inputs(layout, *heads, 96, torch.float64)
        assert_matches_oracle(tensors, layout, Segments(host.host, host.host_index()), rate)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("size", [13, 16])
@pytest.mark.parametrize("layout", [[(128, 0)] * 2, [(128, 0), (128, 9)], [(128, 9)], [(7, 0)] * 2], ids=str)
def test_heads_are_padded_and_aligned_and_only_plain_rows_reach_sdpa(monkeypatch, layout, size):
    def checked(q, k, v, *rest):
        seen.append(q.shape)
        assert not any(n % 8 for x in (q, k, v) for n in (x.shape[2], x.storage_offset(), *x.stride()[:2]))
        return on_stand_ins(flash.forward, q, k, v, *rest)

    seen, flash, host = [], dispatch.FLASH_VARLEN, segments_of(layout)
    monkeypatch.setattr(
        dispatch, "FLASH_VARLEN", dispatch.Kernel("", checked, functools.partial(on_stand_ins, flash.backward))
    )
    monkeypatch.setattr(dispatch, "_preferred_kernel", lambda *_: dispatch.FLASH_VARLEN)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    misaligned = [x[:, :, 1:] for x in inputs(layout, size=size + 1, dtype=torch.float64)]
    assert_matches_oracle(misaligned, layout, Segments(host.host, host.host_index()))
    assert bool(seen) == (layout != [(128, 0)] * 2)


def test_a_run_too_large_for_one_launch_is_cut(monkeypatch):
    use(monkeypatch, dispatch.MEMORY_EFFICIENT)
    monkeypatch.setattr(batched, "MAX_GRID", 2)
    layout = [(6, 3)] * 5
    assert_matches_oracle(inputs(layout, size=32, dtype=torch.float64), layout, segments_of(layout), 0.3)


def test_segments_left_on_the_host_are_refused(monkeypatch):
    use(monkeypatch, dispatch.FLASH_VARLEN)
    with pytest.raises(ValueError, match=r"segments\.to\(device\)"):
        dispatch.attention(*inputs([(4, 0)])[:3], segments_of([(4, 0)]))
