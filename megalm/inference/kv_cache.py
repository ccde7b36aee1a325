"""The KV cache of a batch that is being generated."""

from collections.abc import Iterable
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from megalm_kernels import Segments, attention

ALIGNMENT = 16  # Mask rows are padded to a multiple of this, or the GPU's SDPA kernel copies the mask at every call.


class KVCache:
    """Preallocated. Prompts are left-padded to end at slot `start`, so every row's next token has the same slot."""

    def __init__(self, layers: Iterable[int], shape: tuple[int, int, int, int], start: int, like: Tensor) -> None:
        """Allocates the cache. `shape` is (rows, KV heads, slots, channels)."""
        rows, heads, slots, channels = shape
        self.rows, self.filled, self.slots = rows, start, -(-slots // ALIGNMENT) * ALIGNMENT
        self.layers = {number: like.new_zeros((2, rows, heads, self.slots, channels)) for number in layers}
        self.like = like
        self.mask: Tensor | None = None

    def mask_left_padding(self, first_slots: Tensor) -> None:
        """Masks the slots before `first_slots`, where each row's prompt begins."""
        is_padding = torch.arange(self.slots, device=first_slots.device) < first_slots.unsqueeze(1)
        self.mask = self.like.new_zeros(is_padding.shape).masked_fill_(is_padding, -torch.inf)[:, None, None]

    def prefill(
        self, segments: Segments, rows: Tensor, slots: Tensor, layer: int, q: Tensor, k: Tensor, v: Tensor
    ) -> Tensor:
        """Attention over packed prompts. Stores each token's key and value at its entry in `rows` and `slots`."""
        keys, values = self.layers[layer]
        keys[rows, :, slots], values[rows, :, slots] = k, v
        return attention(q, k, v, segments)

    def decode(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Attention for one new token in each row. Stores its key and value in the last filled slot."""
        keys, values = self.layers[layer][:, : self.rows, :, : self.filled]
        keys[:, :, -1], values[:, :, -1] = k, v
        mask = None if self.mask is None else self.mask[: self.rows, :, :, : self.filled]
        # cuDNN is excluded, since it would build a kernel for every sequence length.
        fused = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
        with sdpa_kernel(fused) if q.is_cuda else nullcontext():
            # GQA: the query heads of one KV head are passed as a sequence of queries, so the keys are read once.
            return F.scaled_dot_product_attention(q.unflatten(1, (k.shape[1], -1)), keys, values, mask).flatten(1, 2)

    def shrink(self, rows: int, finished: Tensor, moved: Tensor) -> None:
        """Copies the `moved` rows over the `finished` ones, and then keeps only the first `rows` rows."""
        self.rows = rows
        for layer in self.layers.values():
            layer[:, finished, :, : self.filled] = layer[:, moved, :, : self.filled]
        if self.mask is not None:
            self.mask[finished] = self.mask[moved]
