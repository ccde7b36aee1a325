# mypy: allow-untyped-defs, allow-incomplete-defs
"""The RMSNorm of each query and key head, and then RoPE, on the fused QKV projection, in Triton.

A head is held as its two halves, which RoPE pairs. The backward pass computes the norm's statistics again.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from megalm_kernels.gpu.launch import contiguous_like, launch, operator, power_of_two, processors, unit_stride
from megalm_kernels.gpu.rotary import copy_heads, empty_split

TILE = 512
PROGRAMS_PER_PROCESSOR = 8  # In the backward pass, where each program adds a row of partial weight gradients.


@triton.jit
def _load_halves(start, mask, HALF: tl.constexpr):
    return tl.load(start, mask, 0.0).to(tl.float32), tl.load(start + HALF, mask, 0.0).to(tl.float32)


@triton.jit
def _load_gains(weight, cols, offset, HALF: tl.constexpr):
    first, second = _load_halves(weight + cols, cols < HALF, HALF)
    return first + offset, second + offset


@triton.jit
def _load_normed(start, mask, eps, HALF: tl.constexpr):
    first, second = _load_halves(start, mask, HALF)
    rstd = tl.rsqrt(tl.sum(first * first + second * second, 1)[:, None] / (2 * HALF) + eps)
    return first * rstd, second * rstd, rstd


@triton.jit
def _forward_heads(
    source, source_stride, target, weight, cos, sin, eps, offset,
    HEADS: tl.constexpr, HALF: tl.constexpr, HEAD_BLOCK: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    cols = tl.arange(0, BLOCK)[None, :]
    first_weight, second_weight = _load_gains(weight, cols, offset, HALF)
    for first_head in range(0, HEADS, HEAD_BLOCK):
        heads = (first_head + tl.arange(0, HEAD_BLOCK)[:, None]).to(tl.int64)
        mask = (heads < HEADS) & (cols < HALF)
        first, second, _ = _load_normed(source + heads * source_stride + cols, mask, eps, HALF)
        first *= first_weight
        second *= second_weight
        write = target + heads * 2 * HALF + cols
        tl.store(write, first * cos - second * sin, mask)
        tl.store(write + HALF, second * cos + first * sin, mask)


@triton.jit
def _qk_norm_rotary_kernel(
    qkv, qkv_token, qkv_head, q, k, v, q_weight, k_weight, cosines, sines, eps, offset,
    Q: tl.constexpr, KV: tl.constexpr, HALF: tl.constexpr, HEAD_BLOCK: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    cols = tl.arange(0, BLOCK)[None, :]
    cos = tl.load(cosines + token * HALF + cols, cols < HALF, 0.0)
    sin = tl.load(sines + token * HALF + cols, cols < HALF, 0.0)
    fused_q = qkv + token * qkv_token
    fused_k = fused_q + tl.full([], Q, tl.int64) * qkv_head
    fused_v = fused_k + tl.full([], KV, tl.int64) * qkv_head
    _forward_heads(
        fused_q, qkv_head, q + token * Q * 2 * HALF, q_weight, cos, sin, eps, offset, Q, HALF, HEAD_BLOCK, BLOCK
    )
    _forward_heads(
        fused_k, qkv_head, k + token * KV * 2 * HALF, k_weight, cos, sin, eps, offset, KV, HALF, HEAD_BLOCK, BLOCK
    )
    copy_heads(fused_v, qkv_head, v + token * KV * 2 * HALF, 2 * HALF, KV, 0, 2 * HALF, HEAD_BLOCK, BLOCK)


@triton.jit
def _backward_heads(
    source, source_token, source_head, grad, grad_token, grad_head, out, out_token, weight, partial, cosines, sines,
    tokens, eps, offset, HEADS: tl.constexpr, HALF: tl.constexpr, HEAD_BLOCK: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Each program sums the weight gradient of a fixed set of tokens, so the result is the same in every run."""
    cols = tl.arange(0, BLOCK)[None, :]
    first_weight, second_weight = _load_gains(weight, cols, offset, HALF)
    first_sum = tl.zeros([HEAD_BLOCK, BLOCK], tl.float32)
    second_sum = tl.zeros([HEAD_BLOCK, BLOCK], tl.float32)
    for number in range(tl.program_id(0), tokens, tl.num_programs(0)):
        token = number + tl.zeros([], tl.int64)
        cos = tl.load(cosines + token * HALF + cols, cols < HALF, 0.0)
        sin = tl.load(sines + token * HALF + cols, cols < HALF, 0.0)
        for first_head in range(0, HEADS, HEAD_BLOCK):
            heads = (first_head + tl.arange(0, HEAD_BLOCK)[:, None]).to(tl.int64)
            mask = (heads < HEADS) & (cols < HALF)
            first, second, rstd = _load_normed(
                source + token * source_token + heads * source_head + cols, mask, eps, HALF
            )
            first_rotated, second_rotated = _load_halves(
                grad + token * grad_token + heads * grad_head + cols, mask, HALF
            )
            first_grad = first_rotated * cos + second_rotated * sin
            second_grad = second_rotated * cos - first_rotated * sin
            first_sum += tl.where(mask, first_grad * first, 0.0)
            second_sum += tl.where(mask, second_grad * second, 0.0)
            first_grad *= first_weight
            second_grad *= second_weight
            mean = tl.sum(first_grad * first + second_grad * second, 1)[:, None] / (2 * HALF)
            write = out + token * out_token + heads * 2 * HALF + cols
            tl.store(write, (first_grad - first * mean) * rstd, mask)
            tl.store(write + HALF, (second_grad - second * mean) * rstd, mask)
    tl.store(partial + cols, tl.sum(first_sum, 0)[None, :], cols < HALF)
    tl.store(partial + HALF + cols, tl.sum(second_sum, 0)[None, :], cols < HALF)


@triton.jit(do_not_specialize=["tokens"])
def _qk_norm_rotary_backward_kernel(
    qkv, qkv_token, qkv_head, q, q_token, q_head, k, k_token, k_head, v, v_token, v_head, out, q_weight, k_weight,
    partials, cosines, sines, tokens, eps, offset,
    Q: tl.constexpr, KV: tl.constexpr, HALF: tl.constexpr, HEAD_BLOCK: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """`q`, `k` and `v` are the outputs' gradients."""
    size: tl.constexpr = 2 * HALF
    out_token: tl.constexpr = (Q + 2 * KV) * size
    partial = partials + tl.program_id(0).to(tl.int64) * 2 * size
    _backward_heads(
        qkv, qkv_token, qkv_head, q, q_token, q_head, out, out_token, q_weight, partial,
        cosines, sines, tokens, eps, offset, Q, HALF, HEAD_BLOCK, BLOCK,
    )  # fmt: skip
    _backward_heads(
        qkv + tl.full([], Q, tl.int64) * qkv_head, qkv_token, qkv_head, k, k_token, k_head, out + Q * size, out_token,
        k_weight, partial + size, cosines, sines, tokens, eps, offset, KV, HALF, HEAD_BLOCK, BLOCK,
    )  # fmt: skip
    for number in range(tl.program_id(0), tokens, tl.num_programs(0)):
        token = number + tl.zeros([], tl.int64)
        grad_v = out + token * out_token + (Q + KV) * size
        copy_heads(v + token * v_token, v_head, grad_v, size, KV, 0, size, HEAD_BLOCK, BLOCK)


def _tiling(q_heads: int, kv_heads: int, size: int) -> dict[str, int]:
    block = power_of_two(size // 2)
    head_block = min(power_of_two(q_heads), max(TILE // block, 1))
    return {"Q": q_heads, "KV": kv_heads, "HALF": size // 2, "HEAD_BLOCK": head_block, "BLOCK": block, "num_warps": 4}


def _with_strides(x: Tensor) -> tuple[Any, ...]:
    x = unit_stride(x)
    return x, *x.stride()[:2]


def _empty_gradients(qkv: Tensor, q_weight: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return contiguous_like(qkv), q_weight.new_empty(2, qkv.shape[2])


@operator(_empty_gradients)
def _qk_norm_rotary_backward(
    qkv: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    cos: Tensor,
    sin: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    eps: float,
    offset: float,
) -> tuple[Tensor, Tensor]:
    """From the gradients of q, k and v to that of `qkv`, and those of the two weights stacked."""
    tokens, q_heads, size = q.shape
    grad_qkv = contiguous_like(qkv)
    programs = min(tokens, PROGRAMS_PER_PROCESSOR * processors(qkv.device))
    partials = qkv.new_empty(programs, 2, size, dtype=torch.float32)
    launch(
        _qk_norm_rotary_backward_kernel, (programs,), *_with_strides(qkv), *_with_strides(q), *_with_strides(k),
        *_with_strides(v), grad_qkv, q_weight.contiguous(), k_weight.contiguous(), partials, cos.contiguous(),
        sin.contiguous(), tokens, eps, offset, **_tiling(q_heads, k.shape[1], size),
    )  # fmt: skip
    return grad_qkv, partials.sum(0).to(q_weight.dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    qkv, cos, sin, _, _, q_weight, k_weight, ctx.eps, ctx.offset = inputs
    ctx.save_for_backward(qkv, q_weight, k_weight, cos, sin)


def _backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
    grad_qkv, grad_weights = _qk_norm_rotary_backward(*ctx.saved_tensors, *grads, ctx.eps, ctx.offset)
    return grad_qkv, None, None, None, None, *grad_weights.unbind(), None, None


@operator(empty_split, _save, _backward)
def _qk_norm_rotary(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    q_heads: int,
    kv_heads: int,
    q_weight: Tensor,
    k_weight: Tensor,
    eps: float,
    offset: float,
) -> tuple[Tensor, Tensor, Tensor]:
    tokens, heads, size = qkv.shape
    if size % 2 or not cos.shape == sin.shape == (tokens, size // 2):
        raise ValueError(f"cos and sin must cover whole heads, as [{tokens}, {size} / 2], not {cos.shape}, {sin.shape}")
    if heads != q_heads + 2 * kv_heads or not q_weight.shape == k_weight.shape == (size,):
        raise ValueError(f"need {q_heads} + 2 x {kv_heads} heads, and weights of a head's size; qkv is {qkv.shape}")
    q, k, v = empty_split(qkv, cos, sin, q_heads, kv_heads)
    launch(
        _qk_norm_rotary_kernel, (tokens,), *_with_strides(qkv), q, k, v, q_weight.contiguous(), k_weight.contiguous(),
        cos.contiguous(), sin.contiguous(), eps, offset, **_tiling(q_heads, kv_heads, size),
    )  # fmt: skip
    return q, k, v


def qk_norm_rotary(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    q_heads: int,
    kv_heads: int,
    q_weight: Tensor,
    k_weight: Tensor,
    eps: float,
    weight_offset: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor]:
    return _qk_norm_rotary(qkv, cos, sin, q_heads, kv_heads, q_weight, k_weight, eps, float(weight_offset))
