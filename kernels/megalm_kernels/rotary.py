"""Rotary position embeddings (RoPE) on the fused QKV projection, in torch."""

from typing import Any

import torch
from torch import Tensor

from megalm_kernels.autograd import direct
from megalm_kernels.norms import rms_norm


def rotary(qkv: Tensor, cos: Tensor, sin: Tensor, q_heads: int, kv_heads: int) -> tuple[Tensor, Tensor, Tensor]:
    """Split [T, q_heads + 2 * kv_heads, D] into q, k and v, and rotate the first R channels of q and k.

    `cos` and `sin` are fp32 [T, R / 2]; channel i is paired with channel i + R / 2.
    """
    sizes = [q_heads, kv_heads, kv_heads]
    cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    if torch.compiler.is_compiling():
        q, k, v = qkv.split(sizes, dim=1)
        return _rotated(q, cos, sin), _rotated(k, cos, sin), v
    return _Rotary.apply(qkv, cos, sin, sizes)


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
    """`rotary` after the RMSNorm of each head of q and k. The Triton version needs R to be the whole head."""
    q, k, v = qkv.split([q_heads, kv_heads, kv_heads], 1)
    q, _ = rms_norm(q, q_weight, eps, None, weight_offset)
    k, _ = rms_norm(k, k_weight, eps, None, weight_offset)
    return rotary(torch.cat([q, k, v], 1), cos, sin, q_heads, kv_heads)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = cos.shape[-1]
    first, second, rest = x.split([half, half, x.shape[-1] - 2 * half], dim=-1)
    return torch.cat([(first * cos - second * sin).to(x.dtype), (second * cos + first * sin).to(x.dtype), rest], -1)


def _rotate_heads(qkv: Tensor, cos: Tensor, sin: Tensor, heads: int, direction: int) -> None:
    """Rotates the first `heads` heads of `qkv` in place, forwards (1) or back (-1)."""
    half = cos.shape[-1]
    first, second, _ = qkv.narrow(1, 0, heads).split_with_sizes([half, half, qkv.shape[2] - 2 * half], 2)
    new_first = torch.addcmul(first * cos, second, sin, value=-direction)
    torch.addcmul(second * cos, first, sin, value=direction, out=second)
    first.copy_(new_first)


@direct
class _Rotary(torch.autograd.Function):
    """Saves only cos and sin for backward. Queries and keys are neighbours in `qkv`, and so rotate together."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, cos: Tensor, sin: Tensor, sizes: list[int]) -> tuple[Tensor, ...]:
        ctx.save_for_backward(cos, sin)
        ctx.heads = sizes[0] + sizes[1]
        out = qkv.clone(memory_format=torch.contiguous_format)
        _rotate_heads(out, cos, sin, ctx.heads, 1)
        return torch.unsafe_split_with_sizes(out, sizes, 1)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None, None]:
        cos, sin = ctx.saved_tensors
        grad = torch.cat(grads, 1)
        _rotate_heads(grad, cos, sin, ctx.heads, -1)
        return grad, None, None, None
