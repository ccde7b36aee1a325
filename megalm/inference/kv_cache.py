"""The KV cache of the sequences that are being generated."""

import torch
from torch import Tensor

from megalm.training.model import Model
from megalm_kernels import Segments


class KVCache:
    """Allocated once. Each sequence has a row, and its token at position p has that row's slot p."""

    def __init__(self, model: Model, rows: int, slots: int) -> None:
        self.attention = model.kernels.attention
        self.decode_attention = model.decoding_kernels.decode_attention
        self.layers: dict[int, Tensor] = {}  # [keys or values, rows, KV heads, slots, channels]
        for number in (number for stage in model.stages.values() for number in stage.layers):
            spec = model.spec.layers[number].attention
            shape = (2, rows, model.mesh.tp_rank.width(spec.kv_heads), slots, spec.head_size)
            self.layers[number] = torch.zeros(shape, dtype=model.dtype, device=model.mesh.device)

    def prefill(
        self, segments: Segments, rows: Tensor, positions: Tensor, layer: int, q: Tensor, k: Tensor, v: Tensor
    ) -> Tensor:
        """Attention over packed prompts. Stores each token's key and value at its entry in `rows` and `positions`."""
        keys, values = self.layers[layer]
        keys[rows, :, positions] = k
        values[rows, :, positions] = v
        return self.attention(q, k, v, segments)

    def decode(self, positions: Tensor, span: int, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Attention for one new token in each of the first rows. All `positions` are below `span`."""
        keys, values = self.layers[layer][:, : len(q), :, :span]
        return self.decode_attention(q, k, v, keys, values, positions)

    def move(self, source: int, target: int, length: int) -> None:
        """Copies a sequence's first `length` tokens to another row."""
        for layer in self.layers.values():
            layer[:, target, :, :length] = layer[:, source, :, :length]
