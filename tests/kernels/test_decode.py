"""Decoding attention against dense attention in float64."""

import pytest
import torch

from support.kernel_backends import BACKENDS, DTYPES, assert_near

pytestmark = BACKENDS


def case(backend, positions, slots, heads, kv_heads, size, dtype=torch.float32):
    """The new tokens as slices of a fused QKV, a cache that is part of a larger one, and each row's whole text."""
    torch.manual_seed(0)
    texts = [backend.randn(2, kv_heads, position + 1, size, dtype=dtype) for position in positions]
    qkv = 3 * backend.randn(len(positions), heads + 2 * kv_heads, size, dtype=dtype)
    q, k, v = qkv.split([heads, kv_heads, kv_heads], 1)
    cache = backend.randn(2, len(positions) + 1, kv_heads, slots + 3, size, dtype=dtype)
    for row, (text, position) in enumerate(zip(texts, positions, strict=True)):
        k[row], v[row] = text[:, :, -1]
        earlier = torch.arange(max(0, position - slots), position)
        cache[:, row, :, earlier % slots] = text[:, :, earlier]
    return (q, k, v, *cache[:, :-1, :, :slots], torch.tensor(positions, device=backend.device)), cache, texts


def check(backend, positions, slots, heads, kv_heads, size, dtype, scale=None):
    arguments, cache, texts = case(backend, positions, slots, heads, kv_heads, size, dtype)
    expected_cache = cache.clone()
    out = backend.kernels.decode_attention(*arguments, scale)
    for row, (text, position) in enumerate(zip(texts, positions, strict=True)):
        keys, values = text[:, :, -slots:].double().repeat_interleave(heads // kv_heads, 1)
        weights = (keys @ arguments[0][row].double().unsqueeze(2) * (scale or size**-0.5)).softmax(1)
        assert_near(out[row], (weights * values).sum(1), dtype)
        expected_cache[:, row, :, position % slots] = text[:, :, -1]
    assert out.dtype == dtype and torch.equal(cache, expected_cache)


@DTYPES
def test_each_row_attends_to_its_own_text(backend, dtype):
    check(backend, [0, 37, 3], 40, 4, 2, 24, dtype)


@pytest.mark.parametrize(("positions", "slots", "heads"), [([256, 257], 258, 1), ([9], 16, 18), ([4, 5, 13], 5, 2)])
def test_chunk_edges_large_groups_and_a_window(backend, positions, slots, heads):
    check(backend, positions, slots, heads, 1, 5, torch.float32)


def test_a_given_scale(backend):
    check(backend, [0, 17], 20, 4, 2, 24, torch.float32, scale=0.07)


def test_many_chunks_and_one_that_holds_only_the_replaced_slot(backend, monkeypatch):
    if backend.version == "triton":
        monkeypatch.setattr("megalm_kernels.gpu.decode.CHUNK", 16)
    check(backend, [145 + 144], 145, 1, 1, 16, torch.float32)


def test_triton_reads_only_filled_slots_and_ignores_the_batch(backend):
    if backend.version == "torch":
        pytest.skip("the torch version reads every slot")
    arguments, cache, _ = case(backend, [20, 7], 300, 2, 1, 16)
    cache[:, 0, :, 20:] = cache[:, 1, :, 7:] = torch.nan
    q, k, v, keys, values, positions = (argument[1:].clone() for argument in arguments)
    alone = backend.kernels.decode_attention(q, k, v, keys[:, :, :8], values[:, :, :8], positions)
    together = backend.kernels.decode_attention(*arguments)
    assert together.isfinite().all() and torch.equal(together[1:], alone)
