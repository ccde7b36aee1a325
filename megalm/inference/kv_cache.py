"""The keys and values of a batch that is being generated."""

from collections.abc import Iterable
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from megalm_kernels import Segments, attention

ALIGNMENT = 16  # Of a mask's rows, or the GPU's kernel copies it at every call.


class KVCache:
    """Allocated once. Every prompt ends at slot `start`, so the rows' next tokens all go to one slot."""

    def __init__(self, layers: Iterable[int], shape: tuple[int, int, int, int], start: int, like: Tensor) -> None:
        """`shape` is rows, KV heads, slots and channels."""
        rows, heads, slots, channels = shape
        self.rows, self.filled, self.slots = rows, start, -(-slots // ALIGNMENT) * ALIGNMENT
        self.layers = {number: like.new_zeros((2, rows, heads, self.slots, channels)) for number in layers}
        self.like = like
        self.mask: Tensor | None = None

    def hide_before(self, firsts: Tensor) -> None:
        """For prompts of uneven length: the slot at which each begins."""
        empty = torch.arange(self.slots, device=firsts.device) < firsts.unsqueeze(1)
        self.mask = self.like.new_zeros(empty.shape).masked_fill_(empty, -torch.inf)[:, None, None]

    def prefill(
        self, segments: Segments, rows: Tensor, slots: Tensor, layer: int, q: Tensor, k: Tensor, v: Tensor
    ) -> Tensor:
        """Attention over packed prompts, each of whose tokens is kept at its row and slot."""
        keys, values = self.layers[layer]
        keys[rows, :, slots], values[rows, :, slots] = k, v
        return attention(q, k, v, segments)

    def decode(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Attention of one new token in each row, which takes the last filled slot."""
        keys, values = self.layers[layer][:, : self.rows, :, : self.filled]
        keys[:, :, -1], values[:, :, -1] = k, v
        mask = None if self.mask is None else self.mask[: self.rows, :, :, : self.filled]
        # cuDNN would build a kernel for every length.
        fused = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
        with sdpa_kernel(fused) if q.is_cuda else nullcontext():
            # The heads that share keys stand in for a sequence of queries, so the keys are read once.
            return F.scaled_dot_product_attention(q.unflatten(1, (k.shape[1], -1)), keys, values, mask).flatten(1, 2)

    def shrink(self, rows: int, holes: Tensor, movers: Tensor) -> None:
        """Keeps the first `rows`, after moving the live rows beyond them into the places of finished ones."""
        self.rows = rows
        for layer in self.layers.values():
            layer[:, holes, :, : self.filled] = layer[:, movers, :, : self.filled]
        if self.mask is not None:
            self.mask[holes] = self.mask[movers]
