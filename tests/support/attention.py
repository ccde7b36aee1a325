"""A dense-mask oracle for attention, and inputs for it."""

import functools

import numpy as np
import pytest
import torch
from hypothesis import strategies as st

from megalm_kernels.attention import attention
from megalm_kernels.attention.blocked import BLOCKS, DROPOUT_BLOCK
from megalm_kernels.segments import Segments

BLOCK = BLOCKS[0]
CONTINUES = None
GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
TOLERANCE = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
WINDOWS = st.none() | st.sampled_from([1, 2, 3, BLOCK - 1, BLOCK, BLOCK + 1]) | st.integers(1, 200)


@st.composite
def layouts(draw):
    """(length, prefix) for each segment, with repeats, single tokens and lengths around a block's edge."""
    layout = []
    lengths = st.integers(1, 12) | st.sampled_from([1, BLOCK - 1, BLOCK, BLOCK + 1, DROPOUT_BLOCK + 1, 195])
    for length in draw(st.lists(lengths, min_size=1, max_size=3)):
        prefix = draw(st.sampled_from([0, 1, length]) | st.integers(0, length))
        layout += [(length, prefix)] * draw(st.integers(1, 2))
    return layout


@st.composite
def shared_layouts(draw):
    """Layouts in which some segments have continuations, whose prefix is written as CONTINUES."""
    lengths = st.lists(st.integers(1, 12) | st.sampled_from([BLOCK, DROPOUT_BLOCK + 1]), max_size=2)
    layout = []
    for segment in draw(layouts())[:3]:
        layout += [segment, *[(length, CONTINUES) for length in draw(lengths) for _ in range(draw(st.integers(1, 2)))]]
    return [*layout, (draw(st.integers(1, 5)), CONTINUES)]


def segments_of(layout):
    lengths, prefixes = zip(*layout, strict=True)
    continues = [prefix is CONTINUES for prefix in prefixes]
    return Segments.build(np.cumsum([0, *lengths]), np.array([prefix or 0 for prefix in prefixes]), continues)


def dense_mask(layout, window=None):
    mask = torch.block_diag(*(torch.ones(length, length).tril() for length, _ in layout)).bool()
    positions, start = torch.arange(len(mask)), 0
    for length, prefix in layout:
        own = slice(start, start + length)
        if prefix is not CONTINUES:
            prompt = own
            mask[own, own][:prefix, :prefix] = True
        else:
            mask[own, prompt] = True
            positions[own] = prompt.stop + torch.arange(length)
        start += length
    return mask & ((positions[:, None] - positions).abs() < window) if window else mask


def inputs(layout, heads=4, kv_heads=2, size=8, dtype=torch.float32, device="cpu"):
    """q, k and v as views of one fused tensor, and a gradient for the output."""
    tokens = sum(length for length, _ in layout)
    fused = torch.randn(tokens, 2 * heads + 2 * kv_heads, size, generator=torch.Generator().manual_seed(tokens))
    return fused.to(device, dtype).split([heads, kv_heads, kv_heads, heads], 1)


def dense_weights(q, k, mask, scale=None):
    k = k.repeat_interleave(q.shape[1] // k.shape[1], 1)
    scores = torch.einsum("qhd,khd->hqk", q, k) * (scale or q.shape[2] ** -0.5)
    return scores.masked_fill(~mask, -torch.inf).softmax(2)


def with_gradients(function, q, k, v, grad):
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]
    out = function(*leaves)
    return out.detach(), *torch.autograd.grad(out, leaves, grad)


def oracle(tensors, layout, keep=1.0, window=None, scale=None):
    """Output and gradients in float64. `keep` [heads, T, T] multiplies the softmax."""

    def dense(q, k, v):
        values = v.repeat_interleave(q.shape[1] // v.shape[1], 1)
        return torch.einsum("hqk,khd->qhd", dense_weights(q, k, dense_mask(layout, window), scale) * keep, values)

    return with_gradients(dense, *(x.cpu().double() for x in tensors))


def kept(tensors, segments, rate, seed, attend=attention):
    """The mask [heads, T, T] that a seed gives, read off through even weights and one-hot values."""
    q, k = torch.zeros_like(tensors[0]), torch.zeros_like(tensors[1])
    tokens, _, size = q.shape
    one_hot = torch.eye(tokens, -(-tokens // size) * size).to(q)
    values = (part[:, None].expand_as(k) for part in one_hot.split(size, 1))
    columns = torch.cat([attend(q, k, v, segments, rate, seed) for v in values], 2)
    return columns[:, :, :tokens].transpose(0, 1).cpu() > 0


def assert_matches_oracle(tensors, layout, segments, rate=0.0, window=None, scale=None, attend=attention):
    attend = functools.partial(attend, window=window, scale=scale)
    seed = torch.tensor(-7)
    keep = kept(tensors, segments, rate, seed, attend).double() / (1 - rate) if rate else 1.0
    found = with_gradients(lambda q, k, v: attend(q, k, v, segments, rate, seed), *tensors)
    assert found[0].is_contiguous()
    tolerance = TOLERANCE[tensors[0].dtype]
    wanted = oracle(tensors, layout, keep, window, scale)
    for name, actual, expected in zip(("out", "dq", "dk", "dv"), found, wanted, strict=True):
        assert (actual.dtype, actual.device) == (tensors[0].dtype, tensors[0].device)
        torch.testing.assert_close(
            actual.cpu().double(), expected, atol=tolerance, rtol=tolerance, msg=lambda text, n=name: f"{n}: {text}"
        )
