# mypy: allow-untyped-defs, allow-incomplete-defs
"""Attention of one new token for each row of a KV cache, in Triton. It reads only the slots that a row has filled.

As in Flash-Decoding, one kernel attends to chunks of the cache in parallel, and a second merges their softmaxes. The
second also attends to the new token and stores it, so no program reads a slot that another writes. Chunks have a fixed
size, so a row's result is bitwise the same in any batch and in any cache that holds its text.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megalm_kernels.gpu.launch import cdiv, launch, power_of_two, unit_stride

CHUNK = 256  # The slots that one program attends to.
TILE_BYTES = 8192  # The keys that a program loads at once. Its pipeline holds four such tiles in shared memory.
QUERIES = 16  # The query heads of one KV head that a program takes: the fewest rows of a tensor-core matmul.
MERGED = 8  # The chunks that are merged at once.


@triton.jit(do_not_specialize=["slots", "kv_heads", "group"])
def _chunk_kernel(
    q, q_row, q_head, keys, values, cache_row, cache_head, positions, sums, maxima, totals,
    slots, kv_heads, group, scale,
    SIZE: tl.constexpr, SIZE_BLOCK: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr, QUERIES: tl.constexpr,
    DOT_TYPE: tl.constexpr,
):  # fmt: skip
    """Writes a chunk's largest score, the total of its weights relative to that score, and its weighted values' sum."""
    row = (tl.program_id(0) // kv_heads).to(tl.int64)
    kv_head = (tl.program_id(0) % kv_heads).to(tl.int64)
    position = tl.load(positions + row).to(tl.int32)
    first = tl.program_id(1) * CHUNK
    end = tl.minimum(first + CHUNK, tl.minimum(position, slots))
    if first < end:
        members = tl.program_id(2) * QUERIES + tl.arange(0, QUERIES)
        heads = kv_head * group + members
        cols = tl.arange(0, SIZE_BLOCK)[None, :]
        head_mask = (members < group)[:, None] & (cols < SIZE)
        queries = tl.load(q + row * q_row + heads[:, None] * q_head + cols, head_mask, 0.0).to(DOT_TYPE)
        base = row * cache_row + kv_head * cache_head
        largest = tl.full([QUERIES], -1e30, tl.float32)  # Finite, in case a block's only slot is the replaced one.
        total = tl.zeros([QUERIES], tl.float32)
        summed = tl.zeros([QUERIES, SIZE_BLOCK], tl.float32)
        for start in range(first, end, BLOCK):
            slot = start + tl.arange(0, BLOCK)
            visible = (slot < end) & (slot != position % slots)
            offsets = base + slot[:, None].to(tl.int64) * SIZE + cols
            mask = visible[:, None] & (cols < SIZE)
            key = tl.load(keys + offsets, mask, 0.0).to(DOT_TYPE)
            scores = tl.dot(queries, tl.trans(key), input_precision="ieee") * scale
            scores = tl.where(visible[None, :], scores, -float("inf"))
            new_largest = tl.maximum(largest, tl.max(scores, 1))
            weights = tl.exp(scores - new_largest[:, None])
            decay = tl.exp(largest - new_largest)
            value = tl.load(values + offsets, mask, 0.0).to(DOT_TYPE)
            summed = tl.dot(weights.to(DOT_TYPE), value, summed * decay[:, None], input_precision="ieee")
            total = total * decay + tl.sum(weights, 1)
            largest = new_largest
        parts = (row * kv_heads * group + heads) * tl.num_programs(1) + tl.program_id(1)
        tl.store(sums + parts[:, None] * SIZE + cols, summed, head_mask)
        tl.store(maxima + parts, largest, members < group)
        tl.store(totals + parts, total, members < group)


@triton.jit(do_not_specialize=["slots", "kv_heads", "group"])
def _merge_kernel(
    q, q_row, q_head, k, k_row, k_head, v, v_row, v_head, keys, values, cache_row, cache_head,
    positions, sums, maxima, totals, out, slots, kv_heads, group, scale,
    SIZE: tl.constexpr, SIZE_BLOCK: tl.constexpr, CHUNK: tl.constexpr, MERGED: tl.constexpr,
):  # fmt: skip
    """Merges one query head's chunks with the new token. A group's first head also stores that token."""
    program = tl.program_id(0).to(tl.int64)
    row = program // (kv_heads * group)
    head = program % (kv_heads * group)
    kv_head = head // group
    position = tl.load(positions + row).to(tl.int32)
    cols = tl.arange(0, SIZE_BLOCK)
    query = tl.load(q + row * q_row + head * q_head + cols, cols < SIZE, 0.0)
    key = tl.load(k + row * k_row + kv_head * k_head + cols, cols < SIZE, 0.0)
    value = tl.load(v + row * v_row + kv_head * v_head + cols, cols < SIZE, 0.0)
    if head % group == 0:
        offsets = row * cache_row + kv_head * cache_head + (position % slots).to(tl.int64) * SIZE + cols
        tl.store(keys + offsets, key, cols < SIZE)
        tl.store(values + offsets, value, cols < SIZE)
    largest = tl.sum(query.to(tl.float32) * key.to(tl.float32)) * scale
    total = tl.full([], 1.0, tl.float32)
    summed = value.to(tl.float32)
    filled = tl.cdiv(tl.minimum(position, slots), CHUNK)
    for start in range(0, filled, MERGED):
        chunks = start + tl.arange(0, MERGED)
        parts = program * tl.cdiv(slots, CHUNK) + chunks
        chunk_maxima = tl.load(maxima + parts, chunks < filled, -float("inf"))
        new_largest = tl.maximum(largest, tl.max(chunk_maxima))
        weights = tl.exp(chunk_maxima - new_largest)
        decay = tl.exp(largest - new_largest)
        mask = (chunks < filled)[:, None] & (cols < SIZE)[None, :]
        chunk_sums = tl.load(sums + parts[:, None] * SIZE + cols[None, :], mask, 0.0)
        summed = summed * decay + tl.sum(weights[:, None] * chunk_sums, 0)
        total = total * decay + tl.sum(weights * tl.load(totals + parts, chunks < filled, 0.0))
        largest = new_largest
    tl.store(out + program * SIZE + cols, summed / total, cols < SIZE)


def decode_attention(
    q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, positions: Tensor, scale: float | None = None
) -> Tensor:
    rows, kv_heads, slots, size = keys.shape
    if keys.stride() != values.stride() or not keys[0, 0].is_contiguous():
        raise ValueError(f"each head of the cache must be contiguous; got strides {keys.stride()}, {values.stride()}")
    heads = q.shape[1]
    chunks = cdiv(slots, CHUNK)
    sums = q.new_empty((rows, heads, chunks, size), dtype=torch.float32)
    maxima, totals = sums.new_empty(sums.shape[:3]), sums.new_empty(sums.shape[:3])
    out = q.new_empty(q.shape)
    query, key, value = ((x, x.stride(0), x.stride(1)) for x in map(unit_stride, (q, k, v)))
    state = (keys, values, keys.stride(0), keys.stride(1), positions.contiguous(), sums, maxima, totals)
    sizes = (slots, kv_heads, heads // kv_heads, size**-0.5 if scale is None else float(scale))
    size_block = max(16, power_of_two(size))
    # fp32 products use no tensor cores, and so hold their tiles in registers.
    block = 16 if q.itemsize > 2 else min(64, max(16, TILE_BYTES // (size_block * q.itemsize)))
    # Triton's interpreter cannot multiply bf16.
    dot_type = tl.float32 if q.is_cpu else getattr(tl, str(q.dtype).removeprefix("torch."))
    launch(
        _chunk_kernel, (rows * kv_heads, chunks, cdiv(heads // kv_heads, QUERIES)), *query, *state, *sizes,
        SIZE=size, SIZE_BLOCK=size_block, CHUNK=CHUNK, BLOCK=block, QUERIES=QUERIES, DOT_TYPE=dot_type, num_warps=4,
    )  # fmt: skip
    launch(
        _merge_kernel, (rows * heads,), *query, *key, *value, *state, out, *sizes,
        SIZE=size, SIZE_BLOCK=size_block, CHUNK=CHUNK, MERGED=MERGED, num_warps=2,
    )  # fmt: skip
    return out
