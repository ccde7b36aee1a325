"""One transformer layer, for every family."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megalm.config.model import ModelConfig
from megalm.config.settings import SpeedFlags
from megalm.model.memory import in_tiles, rebuilt
from megalm.parallel.layers import BuildContext, ColumnLinearBeforeBias, ColumnParallelLinear, RowParallelLinear
from megalm.parallel.regions import ulysses_all_to_all, ulysses_all_to_all_back
from megalm_kernels import Segments, attention

Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]  # Attention through a cache: of a layer's number, q, k and v.


class AttentionContext(NamedTuple):
    """What attention needs to know about a micro-batch."""

    segments: Segments | None
    angles: tuple[Tensor, Tensor] | None
    seed: Tensor | None = None  # For attention's dropout.
    cached: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None  # While generating, in place of the segments.


class Norm(nn.Module):
    def __init__(self, config: ModelConfig, build: BuildContext) -> None:
        super().__init__()
        self.weight, self.bias = build.parameter("weight"), build.parameter("bias")
        self.kernels, self.epsilon = build.kernels, config.norm_epsilon

    def forward(self, hidden: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The norm of hidden + residual, and that sum."""
        if self.bias is None:
            return self.kernels.rms_norm(hidden, self.weight, self.epsilon, residual)
        return self.kernels.layer_norm(hidden, self.weight, self.bias, self.epsilon, residual)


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


class MLP(nn.Module):
    def __init__(self, config: ModelConfig, build: BuildContext, selective: bool) -> None:
        super().__init__()
        self.activation, self.kernels, self.selective = config.activation, build.kernels, selective
        self.up = ColumnLinearBeforeBias(build / "up")
        self.down = RowParallelLinear(build / "down")

    def forward(self, hidden: Tensor) -> Tensor:
        up, bias = self.up(hidden)
        inner = self._activate(up, bias)
        with rebuilt(inner, lambda: self._activate(up, bias), self.selective):
            return self.down(inner)

    def _activate(self, up: Tensor, bias: Tensor | None) -> Tensor:
        if self.activation == "swiglu":
            return self.kernels.swiglu(up if bias is None else up + bias)
        return self.kernels.bias_gelu(up, bias, self.activation == "gelu_tanh")


class TransformerLayer(nn.Module):
    def __init__(self, config: ModelConfig, build: BuildContext, speed: SpeedFlags) -> None:
        super().__init__()
        self.config, self.tiles = config, speed.mlp_tiles
        self.selective = speed.recompute == "selective"
        self.attention_norm, self.attention = (
            Norm(config, build / "attention_norm"),
            Attention(config, build / "attention"),
        )
        self.mlp_norm, self.mlp = Norm(config, build / "mlp_norm"), MLP(config, build / "mlp", self.selective)

    def forward(self, hidden: Tensor, context: AttentionContext) -> Tensor:
        normed, _ = self.attention_norm(hidden)
        with rebuilt(normed, lambda: self.attention_norm(hidden)[0], self.selective):
            attended = self._drop(self.attention(normed, context))
        if self.config.parallel_residual:
            (normed, mlp_input), stream = self.mlp_norm(hidden), hidden + attended
        else:
            normed, stream = self.mlp_norm(attended, hidden)
            mlp_input = stream
        with rebuilt(normed, lambda: self.mlp_norm(mlp_input)[0], self.selective):
            return stream + self._drop(in_tiles(self.mlp, normed, self.tiles))

    def _drop(self, branch: Tensor) -> Tensor:
        return F.dropout(branch, self.config.hidden_dropout, self.training)
