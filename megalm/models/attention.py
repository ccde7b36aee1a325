"""Self-attention."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from megalm.distributed.context_parallel import ulysses_all_to_all, ulysses_all_to_all_back
from megalm.distributed.tensor_parallel import (
    BuildContext,
    ColumnParallelLinear,
    RowParallelLinear,
)
from megalm.models.config import ModelConfig
from megalm.models.norm import Norm
from megalm_kernels import Segments, attention

Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]  # Attention through a cache: of a layer's number, q, k and v.


class AttentionContext(NamedTuple):
    """What attention needs to know about a micro-batch."""

    segments: Segments | None
    angles: tuple[Tensor, Tensor] | None
    seed: Tensor | None = None  # For attention's dropout.
    cached: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None  # While generating, in place of the segments.


class Attention(nn.Module):
    def __init__(self, config: ModelConfig, build: BuildContext) -> None:
        super().__init__()
        self.config, self.mesh, self.kernels = config, build.mesh, build.kernels
        self.heads, self.kv_heads = (
            build.mesh.tp_rank.width(config.num_attention_heads),
            build.mesh.tp_rank.kv_heads(config),
        )
        self.qkv = ColumnParallelLinear(build / "qkv")
        if config.qk_norm:
            self.q_norm, self.k_norm = Norm(config, build / "q_norm"), Norm(config, build / "k_norm")
        self.out = RowParallelLinear(build / "out")

    def forward(self, hidden: Tensor, context: AttentionContext) -> Tensor:
        qkv = self.qkv(hidden).unflatten(1, (-1, self.config.kv_channels))
        q, k, v = qkv.split([self.heads, self.kv_heads, self.kv_heads], 1)
        if self.config.qk_norm:
            q, k = self.q_norm(q)[0], self.k_norm(k)[0]
            qkv = torch.cat([q, k, v], 1)
        if context.angles:
            q, k, v = self.kernels.rotary(qkv, *context.angles, self.heads, self.kv_heads)
        if context.cached:
            return self.out(context.cached(q, k, v).flatten(1))
        assert context.segments is not None
        q, k, v = ulysses_all_to_all(q, k, v, self.mesh)
        dropout = self.config.attention_dropout if self.training else 0.0
        return self.out(ulysses_all_to_all_back(attention(q, k, v, context.segments, dropout, context.seed), self.mesh))
