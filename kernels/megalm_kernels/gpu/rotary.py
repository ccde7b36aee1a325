# mypy: allow-untyped-defs, allow-incomplete-defs
"""RoPE on the fused QKV projection, in Triton. The backward pass runs the same kernel with the inverse rotation."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from megalm_kernels.gpu.launch import launch, operator, power_of_two, unit_stride

TILE = 1024


@triton.jit
def copy_heads(
    source, source_stride, target, target_stride,
    HEADS: tl.constexpr, START: tl.constexpr, SIZE: tl.constexpr, HEAD_BLOCK: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Copies the channels from START on, of each of one token's heads."""
    for first_head in range(0, HEADS, HEAD_BLOCK):
        heads = (first_head + tl.arange(0, HEAD_BLOCK)[:, None]).to(tl.int64)
        for start in tl.static_range(START, SIZE, BLOCK):
            cols = start + tl.arange(0, BLOCK)[None, :]
            mask = (heads < HEADS) & (cols < SIZE)
            tl.store(target + heads * target_stride + cols, tl.load(source + heads * source_stride + cols, mask), mask)


@triton.jit
def _move_heads(
    fused, fused_stride, split, split_stride, cos, sin,
    HEADS: tl.constexpr, SIZE: tl.constexpr, HALF: tl.constexpr,
    BACKWARD: tl.constexpr, HEAD_BLOCK: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Copy one token's heads between the fused QKV and a separate q, k or v, rotating the first 2 * HALF channels."""
    if BACKWARD:
        source, source_stride, target, target_stride = split, split_stride, fused, fused_stride
    else:
        source, source_stride, target, target_stride = fused, fused_stride, split, split_stride
    if HALF > 0:
        cols = tl.arange(0, BLOCK)[None, :]
        for first_head in range(0, HEADS, HEAD_BLOCK):
            heads = first_head + tl.arange(0, HEAD_BLOCK)[:, None]
            read = source + heads.to(tl.int64) * source_stride + cols
            write = target + heads.to(tl.int64) * target_stride + cols
            mask = (heads < HEADS) & (cols < HALF)
            first = tl.load(read, mask).to(tl.float32)
            second = tl.load(read + HALF, mask).to(tl.float32)
            tl.store(write, first * cos - second * sin, mask)
            tl.store(write + HALF, second * cos + first * sin, mask)
    if 2 * HALF < SIZE:
        copy_heads(source, source_stride, target, target_stride, HEADS, 2 * HALF, SIZE, HEAD_BLOCK, BLOCK)


@triton.jit
def _rotary_kernel(
    qkv, qkv_token, qkv_head, q, q_token, q_head, k, k_token, k_head, v, v_token, v_head, cosines, sines,
    Q: tl.constexpr, KV: tl.constexpr, SIZE: tl.constexpr, HALF: tl.constexpr,
    BACKWARD: tl.constexpr, HEAD_BLOCK: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    cols = tl.arange(0, BLOCK)[None, :]
    cos = tl.load(cosines + token * HALF + cols, cols < HALF)
    sin = tl.load(sines + token * HALF + cols, cols < HALF)
    if BACKWARD:
        sin = -sin
    fused_q = qkv + token * qkv_token
    fused_k = fused_q + tl.full([], Q, tl.int64) * qkv_head
    fused_v = fused_k + tl.full([], KV, tl.int64) * qkv_head
    _move_heads(fused_q, qkv_head, q + token * q_token, q_head, cos, sin, Q, SIZE, HALF, BACKWARD, HEAD_BLOCK, BLOCK)
    _move_heads(fused_k, qkv_head, k + token * k_token, k_head, cos, sin, KV, SIZE, HALF, BACKWARD, HEAD_BLOCK, BLOCK)
    _move_heads(fused_v, qkv_head, v + token * v_token, v_head, cos, sin, KV, SIZE, 0, BACKWARD, HEAD_BLOCK, BLOCK)


def _run(qkv: Tensor, q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor, backward: bool) -> None:
    tokens, q_heads, size = q.shape
    block = power_of_two(size // 2)
    launch(
        _rotary_kernel, (tokens,), qkv, *qkv.stride()[:2], q, *q.stride()[:2], k, *k.stride()[:2], v, *v.stride()[:2],
        cos.contiguous(), sin.contiguous(), Q=q_heads, KV=k.shape[1], SIZE=size, HALF=cos.shape[1], BACKWARD=backward,
        HEAD_BLOCK=min(power_of_two(q_heads), max(TILE // block, 1)), BLOCK=block, num_warps=4,
    )  # fmt: skip


def _empty_fused(q: Tensor, k: Tensor, *_: Any) -> Tensor:
    tokens, q_heads, size = q.shape
    return q.new_empty(tokens, q_heads + 2 * k.shape[1], size)


def empty_split(
    qkv: Tensor, cos: Tensor, sin: Tensor, q_heads: int, kv_heads: int, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    tokens, _heads, size = qkv.shape
    k = qkv.new_empty(tokens, kv_heads, size)
    return qkv.new_empty(tokens, q_heads, size), k, torch.empty_like(k)


@operator(_empty_fused)
def _rotary_backward(q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    qkv = _empty_fused(q, k)
    _run(qkv, unit_stride(q), unit_stride(k), unit_stride(v), cos, sin, backward=True)
    return qkv


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[1:3])


def _backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
    return _rotary_backward(*grads, *ctx.saved_tensors), None, None, None, None


@operator(empty_split, _save, _backward)
def _rotary(qkv: Tensor, cos: Tensor, sin: Tensor, q_heads: int, kv_heads: int) -> tuple[Tensor, Tensor, Tensor]:
    tokens, heads, size = qkv.shape
    half = cos.shape[-1]
    if not cos.shape == sin.shape == (tokens, half) or 2 * half > size:
        raise ValueError(f"cos and sin must be [{tokens}, at most {size // 2}], not {cos.shape} and {sin.shape}")
    if heads != q_heads + 2 * kv_heads:
        raise ValueError(f"qkv has {heads} heads, not {q_heads} + 2 x {kv_heads}")
    q, k, v = empty_split(qkv, cos, sin, q_heads, kv_heads)
    _run(unit_stride(qkv), q, k, v, cos, sin, backward=False)
    return q, k, v


def rotary(qkv: Tensor, cos: Tensor, sin: Tensor, q_heads: int, kv_heads: int) -> tuple[Tensor, Tensor, Tensor]:
    return _rotary(qkv, cos, sin, q_heads, kv_heads)
