"""Self-attention with grouped KV heads, QK-norm and rotary embeddings."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from megalm.distributed.context_parallel.ring import ring_attention
from megalm.distributed.context_parallel.ulysses import ulysses_attention
from megalm.distributed.tensor_parallel import BuildContext, ColumnParallelLinear, RowParallelLinear
from megalm.models.blocks import AttentionSpec
from megalm.models.moe.router import Routing
from megalm.models.norm import Norm
from megalm.models.qk_norm import norm_across_heads
from megalm_kernels import Segments

Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]  # Attention through a KV cache: (layer number, q, k, v).


class AttentionContext(NamedTuple):
    """What one layer's attention needs to know about a micro-batch."""

    segments: Segments | None
    angles: tuple[Tensor, Tensor] | None  # The cosines and sines of the rotary embedding.
    dropout_seed: Tensor | None = None
    # During generation, attention through the KV cache, in place of `segments`.
    cached: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None
    routing: Routing | None = None  # For the layer's mixture of experts, if it has one.
    keys: Tensor | None = None  # The tokens' keys for LoRA's dropout, if that is on.


class Attention(nn.Module):
    def __init__(self, spec: AttentionSpec, build: BuildContext) -> None:
        super().__init__()
        self.spec = spec
        self.mesh = build.mesh
        self.kernels = build.kernels
        self.heads = build.mesh.tp_rank.width(spec.heads)
        self.kv_heads = build.mesh.tp_rank.width(spec.kv_heads)
        self.qkv = ColumnParallelLinear(build / "qkv", spec.qkv_bias)
        if spec.qk_norm:
            self.q_norm = Norm(spec.qk_norm, build / "q_norm")
            self.k_norm = Norm(spec.qk_norm, build / "k_norm")
        self.out = RowParallelLinear(build / "out", spec.output_bias)
        main_grad = (build / "out").main_grad()
        self.wgrad_store = main_grad.wgrad_store if main_grad else None
        self.ring = partial(ring_attention, ring=build.mesh.ring) if build.mesh.ring.size > 1 else None

    def forward(self, hidden: Tensor, context: AttentionContext) -> Tensor:
        q, k, v = self._split_heads(self.qkv(hidden, context.keys), context.angles)
        if context.cached:
            return self.out(context.cached(q, k, v).flatten(1))

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            assert context.segments is not None
            dropout = self.spec.dropout if self.training else 0.0
            return self.kernels.attention(
                q,
                k,
                v,
                context.segments,
                dropout,
                context.dropout_seed,
                window=self.spec.window,
                scale=self.spec.scale,
                strategy=self.ring,
            )

        return self.out(ulysses_attention(attend, q, k, v, self.mesh, self.wgrad_store).flatten(1), context.keys)

    def _split_heads(self, projected: Tensor, angles: tuple[Tensor, Tensor] | None) -> tuple[Tensor, ...]:
        """Queries, keys and values as [tokens, heads, channels], after QK-norm and the rotary embedding."""
        heads, kv_heads = self.heads, self.kv_heads
        qkv = projected.view(-1, heads + 2 * kv_heads, self.spec.head_size)
        if norm := self.spec.qk_norm:
            if angles and self.spec.fuses_qk_norm:
                weights = self.q_norm.weight, self.k_norm.weight
                return self.kernels.qk_norm_rotary(
                    qkv, *angles, heads, kv_heads, *weights, norm.epsilon, norm.weight_offset
                )
            q, k, v = qkv.split([heads, kv_heads, kv_heads], 1)
            if self.spec.qk_norm_across_heads:
                q, k = norm_across_heads(q, k, self.q_norm, self.k_norm, self.mesh)
            else:
                q, k = self.q_norm(q)[0], self.k_norm(k)[0]
            qkv = torch.cat([q, k, v], 1)
        if angles:
            return self.kernels.rotary(qkv, *angles, heads, kv_heads)
        return qkv.split([heads, kv_heads, kv_heads], 1)
