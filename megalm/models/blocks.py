"""The specs of a transformer layer and of the blocks in it: their parameters, FLOPs and activations. Needs no torch."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, NamedTuple

from megalm.distributed.sharding import ParamSpec, Shard, TPRank
from megalm.models.config import GATED, RotaryScaling


class Execution(NamedTuple):
    """How a layer is run, as far as that changes the size of its activations."""

    tp: TPRank
    cp: int = 1
    selective_recompute: bool = False
    fused_kernels: bool = True
    ep: int = 1
    ring: int = 1


class Activations(NamedTuple):
    """A block's activations on one rank, in values for each token. The layer counts the block's input and output."""

    saved: float  # The values that are saved for the backward pass.
    temporary: float  # The further values that exist at the peak of the block's backward pass.
    wgrad: float  # The values that are held until wgrad, when the zero-bubble schedule defers it.
    written: float  # The values that the forward pass writes to memory.
    all_to_alls: tuple[float, ...] = ()  # The values sent in each of the forward pass's all-to-alls between CP ranks.
    passed_on: float = 0.0  # The values sent in each step of ring attention's forward pass.
    accumulated: float = 0.0  # The gradients that ring attention's backward pass sums in fp32, beside `temporary`.


def prefixed(prefix: str, params: Iterable[ParamSpec]) -> list[ParamSpec]:
    """The parameters of a child module, under their names in its parent."""
    return [
        replace(param, name=f"{prefix}.{param.name}", fused_into=param.fused_into and f"{prefix}.{param.fused_into}")
        for param in params
    ]


def matrix_elements(params: Iterable[ParamSpec]) -> int:
    return sum(math.prod(param.shape) for param in params if len(param.shape) > 1)


def column_parallel(
    name: str, outputs: int, inputs: int, std: float, bias: bool, fused_into: str = "", heads: int | None = None
) -> list[ParamSpec]:
    """The parameters of a ColumnParallelLinear, or of a part of the one called `fused_into`."""
    split = Shard(0, heads=heads)
    module = fused_into or name
    params = [ParamSpec(f"{name}.weight", (outputs, inputs), split, std=std, fused_into=f"{module}.weight")]
    if bias:
        params.append(ParamSpec(f"{name}.bias", (outputs,), split, fused_into=f"{module}.bias"))
    return params


def row_parallel(name: str, outputs: int, inputs: int, std: float, bias: bool) -> list[ParamSpec]:
    """The parameters of a RowParallelLinear."""
    params = [ParamSpec(f"{name}.weight", (outputs, inputs), Shard(1), std=std)]
    if bias:
        params.append(ParamSpec(f"{name}.bias", (outputs,)))
    return params


@dataclass(frozen=True)
class NormSpec:
    size: int
    epsilon: float
    layer_norm: bool  # False means RMSNorm, which has no bias.
    weight_offset: float = 0.0  # RMSNorm's gain is this plus its weight.

    def weight(self, name: str, size: int, tp: Shard | None = None, partial_grad: bool = False) -> ParamSpec:
        """The gain starts as 1."""
        return ParamSpec(f"{name}.weight", (size,), tp, mean=1 - self.weight_offset, partial_grad=partial_grad)

    def parameters(self, name: str, partial_grad: bool = False) -> list[ParamSpec]:
        params = [self.weight(name, self.size, partial_grad=partial_grad)]
        if self.layer_norm:
            params.append(ParamSpec(f"{name}.bias", (self.size,), partial_grad=partial_grad))
        return params


@dataclass(frozen=True)
class RopeSpec:
    channels: int  # How many of a head's channels are rotated.
    base: float
    scaling: RotaryScaling | None


class BlockSpec(ABC):
    """Attention or a feed-forward block. A subclass is a frozen dataclass."""

    module: ClassVar[str]  # `package.module:Class` of the torch module, which is built as Class(spec, build_context).

    @abstractmethod
    def parameters(self) -> list[ParamSpec]:
        """The block's parameters, named as in its module, in the order of the forward pass."""

    @abstractmethod
    def activations(self, execution: Execution) -> Activations: ...

    def flops(self, tokens: float, squares: float) -> float:
        """The forward and backward matmuls' FLOPs. `squares` is from `AttentionSpec.squares`."""
        return 6 * tokens * self._matrix_elements

    def kernel_widths(self, tp: TPRank) -> dict[str, int]:
        """The operations of megalm_kernels that the module calls, each with the width to test it at."""
        return {}

    @cached_property
    def _matrix_elements(self) -> int:
        return matrix_elements(self.parameters())


@dataclass(frozen=True)
class AttentionSpec(BlockSpec):
    module = "megalm.models.attention:Attention"

    hidden_size: int
    heads: int
    kv_heads: int
    head_size: int
    rope: RopeSpec | None
    qk_norm: NormSpec | None
    qkv_bias: bool
    output_bias: bool
    dropout: float
    init_std: float
    output_init_std: float
    qk_norm_across_heads: bool = False
    window: int | None = None
    scale: float | None = None  # Multiplies the scores. None means head_size ** -0.5.

    def parameters(self) -> list[ParamSpec]:
        params = []
        for name, heads in (("q", self.heads), ("k", self.kv_heads), ("v", self.kv_heads)):
            outputs = heads * self.head_size
            params += column_parallel(name, outputs, self.hidden_size, self.init_std, self.qkv_bias, "qkv", heads)
        if self.qk_norm and self.qk_norm_across_heads:
            for name, heads in (("q", self.heads), ("k", self.kv_heads)):
                params.append(self.qk_norm.weight(f"{name}_norm", heads * self.head_size, Shard(0, heads=heads)))
        elif self.qk_norm:
            params += self.qk_norm.parameters("q_norm", partial_grad=True)
            params += self.qk_norm.parameters("k_norm", partial_grad=True)
        queries = self.heads * self.head_size
        return params + row_parallel("out", self.hidden_size, queries, self.output_init_std, self.output_bias)

    def squares(self, lengths: Iterable[int]) -> int:
        """The sum of the attention segments' squared lengths, less the corners that lie outside the window."""
        return sum(length**2 - max(0, length - (self.window or length)) ** 2 for length in lengths)

    def flops(self, tokens: float, squares: float) -> float:
        """The projections' FLOPs plus causal attention's, which counts as half of the full square."""
        return super().flops(tokens, squares) + 6 * squares * self.heads * self.head_size

    def activations(self, execution: Execution) -> Activations:
        queries = execution.tp.width(self.heads) * self.head_size
        ulysses = execution.cp // execution.ring
        keys = max(execution.tp.width(self.kv_heads), ulysses) * self.head_size  # A Ulysses rank needs a whole head.
        qkv = queries + 2 * keys
        saved = qkv + queries
        if self.qk_norm:
            saved += qkv
        if ulysses > 1:
            saved += queries
        sizes = Activations(saved, 2 * qkv + queries, qkv + queries, qkv + queries, all_to_alls=(queries, qkv))
        if execution.ring == 1:
            return sizes
        # Keys and values, and their gradients, each have a buffer that leaves and one that arrives.
        return sizes._replace(temporary=qkv + queries + 4 * keys, passed_on=2 * keys, accumulated=queries + 4 * keys)

    def kernel_widths(self, tp: TPRank) -> dict[str, int]:
        return {"qk_norm_rotary" if self.fuses_qk_norm else "rotary": self.head_size} if self.rope else {}

    @property
    def fuses_qk_norm(self) -> bool:
        """Whether QK-norm runs inside the rotary kernel, which must then rotate whole heads."""
        per_head = self.qk_norm and not self.qk_norm_across_heads
        return bool(per_head and self.rope and self.rope.channels == self.head_size)


@dataclass(frozen=True)
class MLPSpec(BlockSpec):
    module = "megalm.models.mlp:MLP"

    hidden_size: int
    ffn_hidden_size: int
    activation: str
    bias: bool
    init_std: float
    output_init_std: float

    @property
    def gated(self) -> bool:
        return self.activation in GATED

    def parameters(self) -> list[ParamSpec]:
        params = []
        for name in ("gate", "up") if self.gated else ("up",):
            params += column_parallel(name, self.ffn_hidden_size, self.hidden_size, self.init_std, self.bias, "up")
        return params + row_parallel("down", self.hidden_size, self.ffn_hidden_size, self.output_init_std, self.bias)

    def activations(self, execution: Execution) -> Activations:
        inner = execution.tp.width(self.ffn_hidden_size)
        up = 2 * inner if self.gated else inner
        if not execution.selective_recompute:
            return Activations(saved=up + inner, temporary=up, wgrad=up + inner, written=up)
        # Without a fused kernel, both the projection and its sum with the bias are saved.
        saved = 2 * up if self.bias and not execution.fused_kernels else up
        return Activations(saved, temporary=up + inner, wgrad=up + inner, written=up)

    def kernel_widths(self, tp: TPRank) -> dict[str, int]:
        return {self.activation if self.gated else "bias_gelu": tp.width(self.ffn_hidden_size)}


@dataclass(frozen=True)
class LayerSpec:
    """A transformer layer. Its feed-forward block is called `mlp` in checkpoints, whatever its kind."""

    norm: NormSpec
    attention: AttentionSpec
    ffn: BlockSpec
    parallel_residual: bool
    hidden_dropout: float
    pre_norms: bool = True  # A norm on each block's input.
    post_norms: bool = False  # A norm on each block's output, before it is added to the residual stream.

    def parameters(self) -> list[ParamSpec]:
        params = []
        for name, block in (("attention", self.attention), ("mlp", self.ffn)):
            if self.pre_norms:
                params += self.norm.parameters(f"{name}_norm")
            params += prefixed(name, block.parameters())
            if self.post_norms:
                params += self.norm.parameters(f"{name}_post_norm")
        return params

    def flops(self, tokens: float, squares: float) -> float:
        return self.attention.flops(tokens, squares) + self.ffn.flops(tokens, squares)
