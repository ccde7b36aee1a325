"""Attention of one new token for each row of a KV cache, in torch."""

from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

# cuDNN is left out, since it would build a kernel for every size of cache.
GPU_BACKENDS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def decode_attention(
    q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, positions: Tensor, scale: float | None = None
) -> Tensor:
    """Stores each row's new key and value in the cache, and attends to the row's tokens so far, as [rows, Hq, D].

    q is [rows, Hq, D], k and v are [rows, Hkv, D], and the cache's `keys` and `values` are [rows, Hkv, slots, D].
    `positions` is int64 [rows]. Position p is stored in slot p % slots, so a cache that is shorter than the text is a
    sliding window. This version reads every slot, so the unused ones must be finite.
    `scale` multiplies the scores; the default is D^-0.5.
    """
    rows, kv_heads, slots, _ = keys.shape
    where = (torch.arange(rows, device=q.device), slice(None), positions % slots)
    keys[where] = k
    values[where] = v
    visible = torch.arange(slots, device=q.device) <= positions.view(rows, 1, 1, 1)
    with sdpa_kernel(GPU_BACKENDS) if q.is_cuda else nullcontext():
        # GQA: the query heads of one KV head are passed as a sequence of queries, so the keys are read once.
        grouped = q.unflatten(1, (kv_heads, -1))
        return F.scaled_dot_product_attention(grouped, keys, values, visible, scale=scale).flatten(1, 2)
