"""The KV cache of the sequences that are being generated."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from megalm.training.model import Model
from megalm_kernels import Segments


class Prompts(NamedTuple):
    """Packed prompts, and where their tokens belong in the cache."""

    segments: Segments
    rows: Tensor
    positions: Tensor
    recent: Mapping[int, Tensor]  # For each size of window, the tokens that are within it of their prompt's end.


class CacheFilled(Exception):
    """Ends a prefill's forward pass at the model's last keys and values, since nothing reads its output."""


class KVCache:
    """Allocated once. Each sequence has a row, and its token at position p has that row's slot p.

    A layer with a sliding window has no more slots than the window, and reuses them: position p has slot p % window.
    """

    def __init__(self, model: Model, rows: int, slots: int) -> None:
        self.attention = model.kernels.attention
        self.decode_attention = model.decoding_kernels.decode_attention
        self.last_layer = max((n for stage in model.stages.values() if stage.last for n in stage.layers), default=None)
        self.layers: dict[int, Tensor] = {}  # [keys or values, rows, KV heads, slots, channels]
        self.windows: dict[int, int] = {}  # Of the layers whose window is shorter than the longest text.
        self.scales = [layer.attention.scale for layer in model.spec.layers]
        for number in (number for stage in model.stages.values() for number in stage.layers):
            spec = model.spec.layers[number].attention
            if spec.window and spec.window < slots:
                self.windows[number] = spec.window
            shape = (2, rows, model.mesh.tp_rank.width(spec.kv_heads), self.windows.get(number, slots), spec.head_size)
            self.layers[number] = torch.zeros(shape, dtype=model.dtype, device=model.mesh.device)

    def prefill(self, prompts: Prompts, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Attention over packed prompts. Stores the keys and values that later tokens can see."""
        keys, values = self.layers[layer]
        window = self.windows.get(layer)
        kept = prompts.recent[window] if window else slice(None)
        where = (prompts.rows[kept], slice(None), prompts.positions[kept] % keys.shape[2])
        keys[where] = k[kept]
        values[where] = v[kept]
        if layer == self.last_layer:
            raise CacheFilled
        return self.attention(q, k, v, prompts.segments, window=window, scale=self.scales[layer])

    def decode(self, positions: Tensor, span: int, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Attention for one new token in each of the first rows. All `positions` are below `span`."""
        keys, values = self.layers[layer][:, : len(q), :, :span]
        return self.decode_attention(q, k, v, keys, values, positions, self.scales[layer])

    def move(self, source: int, target: int, length: int) -> None:
        """Copies a sequence's first `length` tokens to another row."""
        for layer in self.layers.values():
            layer[:, target, :, :length] = layer[:, source, :, :length]

    def fan_out(self, sources: Tensor, targets: Tensor, length: int) -> None:
        """Like `move` for each pair of a source and a target, with all sources read before any target is written."""
        for layer in self.layers.values():
            layer[:, targets, :, :length] = layer[:, sources, :, :length]
