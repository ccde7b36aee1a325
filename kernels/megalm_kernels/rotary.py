"""Rotary position embeddings (RoPE) on the fused QKV projection, in torch."""

from typing import Any

import torch
from torch import Tensor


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


def _parts(x: Tensor, half: int) -> list[Tensor]:
    return x.split([half, half, x.shape[-1] - 2 * half], dim=-1)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second, rest = _parts(x, cos.shape[-1])
    return torch.cat([(first * cos - second * sin).to(x.dtype), (second * cos + first * sin).to(x.dtype), rest], -1)


def _rotate_into(out: Tensor, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second, rest = _parts(x, cos.shape[-1])
    out_first, out_second, out_rest = _parts(out, cos.shape[-1])
    torch.addcmul(first * cos, second, sin, value=-1, out=out_first)
    torch.addcmul(second * cos, first, sin, out=out_second)
    out_rest.copy_(rest)
    return out


class _Rotary(torch.autograd.Function):
    """Saves only cos and sin for backward, and writes the gradients of q, k and v into one buffer."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, cos: Tensor, sin: Tensor, sizes: list[int]) -> tuple[Tensor, Tensor, Tensor]:
        ctx.save_for_backward(cos, sin)
        ctx.sizes = sizes
        ctx.shape = qkv.shape
        q, k, v = qkv.split(sizes, dim=1)
        return (
            _rotate_into(q.new_empty(q.shape), q, cos, sin),
            _rotate_into(k.new_empty(k.shape), k, cos, sin),
            v.clone(memory_format=torch.contiguous_format),  # A view would keep all of qkv alive until backward.
        )

    @staticmethod
    def backward(ctx: Any, grad_q: Tensor, grad_k: Tensor, grad_v: Tensor) -> tuple[Tensor, None, None, None]:
        cos, sin = ctx.saved_tensors
        result = grad_q.new_empty(ctx.shape)
        q, k, v = result.split(ctx.sizes, dim=1)
        negative_sin = -sin
        _rotate_into(q, grad_q, cos, negative_sin)
        _rotate_into(k, grad_k, cos, negative_sin)
        v.copy_(grad_v)
        return result, None, None, None
