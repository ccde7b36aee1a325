"""How TP and EP split tensors, and which rectangles of the unsharded tensors a rank holds. Needs no torch.

Initialisation, gradient reduction, the gradient norm and checkpoints all work on these descriptions, so none of them
knows any kind of layer.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

VOCABULARY_MULTIPLE = 64  # A rank's vocabulary rows are padded to a multiple of this, to align the head's matmuls.
WEIGHT = "weight"  # The `kind` of a shard of weights. Every other kind is named by an optimizer, for its state.
MATRICES, VECTORS = "matrices", "vectors"  # The optimizer groups. Biases and norm weights are vectors.
VOCAB_TABLES = ("embedding.weight", "head.weight")  # The tensors with a row for each token.
LORA_A, LORA_B, TOKEN_ROWS = "lora_A", "lora_B", "token_rows"  # The tensors that LoRA adds beside a module's `weight`.
EDP = ("edp",)  # Under expert parallelism, the axis whose ranks sum an expert's gradient.


@dataclass(frozen=True)
class Shard:
    """Splits a tensor evenly along `dim`, with zero padding where the size does not divide."""

    dim: int
    multiple: int = 1  # Each rank's width is padded to a multiple of this.
    heads: int | None = None  # Splits only between so many heads. With more ranks than heads, ranks share a head.


class Expert(NamedTuple):
    number: int
    total: int  # The number of experts in the layer.


@dataclass(frozen=True)
class ParamSpec:
    """An unsharded tensor, under the name that checkpoints give it. A matrix is [outputs, inputs]."""

    name: str
    shape: tuple[int, ...]
    tp: Shard | None = None  # None replicates the tensor on every TP rank.
    mean: float = 0.0  # The parameter is initialised from a normal distribution with this mean and `std`.
    std: float = 0.0
    fused_into: str | None = None  # The module's parameter that holds this tensor among others, as `qkv` holds `q`.
    # True for a replicated tensor that acts on sharded activations, so that TP ranks must sum its gradient.
    partial_grad: bool = False
    # The mesh axes whose ranks sum this tensor's gradient, and which ZeRO shards it over.
    reduce_over: tuple[str, ...] = ("cp", "dp")
    trainable: bool = True
    expert: Expert | None = None  # The routed expert that the tensor belongs to. Its rank holds the tensor whole.
    buffer: bool = False  # True for fp32 state that is saved with the weights, but that no back end holds.
    uniform: float = 0.0  # Initialises the parameter uniformly between this and its negative, in place of `std`.

    @property
    def optimizer_group(self) -> str:
        return MATRICES if len(self.shape) > 1 else VECTORS


@dataclass(frozen=True)
class Slice:
    """The entries [start, start + size) of an unsharded tensor, which a rank's parameter holds from entry `at` on."""

    param: ParamSpec
    start: int
    size: int
    at: int
    copies: int  # How many consecutive TP ranks hold this same slice.
    partial_grad: bool  # True if each copy's rank computes only part of the gradient, so they must all-reduce it.


@dataclass(frozen=True)
class ShardSpec:
    """One rank's parameter: slices laid end to end along `dim`. Entries outside them are padding, and stay zero."""

    shape: tuple[int, ...]
    dim: int
    slices: tuple[Slice, ...]
    unit: str  # What is gathered and reduced together: `embedding`, `layers.N` or `head`.
    tied: bool = False  # The first and the last pipeline stage each hold a copy.
    duplicate: bool = False  # This is the last stage's copy of a tied embedding.

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def param(self) -> ParamSpec:
        """The first slice's tensor. Fused tensors are reduced and optimized alike, so it speaks for them all."""
        return self.slices[0].param

    def owns(self, part: Slice, tp_rank: int) -> bool:
        """Whether this rank has the one copy of the slice that is saved and counts in the gradient norm."""
        return not self.duplicate and tp_rank % part.copies == 0


Specs = dict[str, ShardSpec]  # A rank's parameters by their module names, in the order of the forward pass.


class EPRank(NamedTuple):
    """A rank's place in its expert-parallel group."""

    rank: int = 0
    size: int = 1

    def select(self, params: Iterable[ParamSpec]) -> Iterator[ParamSpec]:
        """Leaves out other ranks' experts. Each rank has equally many, with consecutive numbers."""
        for param in params:
            if param.expert is None or self.size == 1:
                yield param
            elif param.expert.number * self.size // param.expert.total == self.rank:
                yield replace(param, reduce_over=EDP, partial_grad=False)


NO_EP = EPRank()


@dataclass(frozen=True)
class TPRank:
    """A rank's place in its tensor-parallel group."""

    rank: int = 0
    size: int = 1
    sequence_parallel: bool = False

    def width(self, total: int, multiple: int = 1) -> int:
        """Each rank's share of `total` entries, padding included."""
        return -(-total // (self.size * multiple)) * multiple

    def span(self, total: int, multiple: int = 1) -> tuple[int, int]:
        """The start and size of this rank's real entries. The last ranks may have fewer than `width`, or none."""
        width = self.width(total, multiple)
        start = min(self.rank * width, total)
        return start, min(width, total - start)

    def shard(self, params: Iterable[ParamSpec], unit: str) -> Specs:
        """This rank's parameters for these tensors."""
        fused: dict[str, list[ParamSpec]] = {}
        for param in params:
            fused.setdefault(param.fused_into or param.name, []).append(param)
        specs = {}
        for name, members in fused.items():
            slices, total = [], 0
            for param in members:
                part, width = self._slice(param, total)
                slices.append(part)
                total += width
            shape = members[0].shape
            dim = members[0].tp.dim if members[0].tp else 0
            specs[name] = ShardSpec((*shape[:dim], total, *shape[dim + 1 :]), dim, tuple(slices), unit)
        return specs

    def _slice(self, param: ParamSpec, at: int) -> tuple[Slice, int]:
        """This rank's slice of a tensor, and the slice's width with its padding."""
        if param.reduce_over == EDP:  # That group has whichever TP ranks hold a copy.
            return Slice(param, 0, param.shape[0], at, copies=1, partial_grad=False), param.shape[0]
        if param.tp is None:
            # Under sequence parallelism a TP rank applies a replicated weight to its own tokens only.
            partial_grad = self.size > 1 and (self.sequence_parallel or param.partial_grad)
            return Slice(param, 0, param.shape[0], at, self.size, partial_grad), param.shape[0]
        total, heads = param.shape[param.tp.dim], param.tp.heads
        if heads is None:
            start, size = self.span(total, param.tp.multiple)
            return Slice(param, start, size, at, copies=1, partial_grad=False), self.width(total, param.tp.multiple)
        copies = max(1, self.size // heads)
        width = self.width(heads) * total // heads
        return Slice(param, self.rank // copies * width, width, at, copies, partial_grad=copies > 1), width


@dataclass(frozen=True)
class TensorShard:
    """A rectangle of an unsharded 1-D or 2-D tensor. Saving reads `view`, and loading writes into it."""

    kind: str  # WEIGHT, or the name of some optimizer state.
    name: str
    global_shape: tuple[int, ...]
    global_offset: tuple[int, ...]
    view: Tensor  # A view of the live tensor, on any device, and not always contiguous.
    owned: bool  # Over all ranks, the owned shards cover each tensor exactly once.


def rectangles(spec: ShardSpec, start: int, flat: Tensor) -> Iterator[tuple[Slice, tuple[int, ...], Tensor]]:
    """Cuts `flat`, a parameter's elements from `start` on, into views, each with its slice and global offset."""
    dim = spec.dim
    for offset, block in _blocks(spec.shape, start, flat):
        for part in spec.slices:
            low = max(offset[dim], part.at)
            high = min(offset[dim] + block.shape[dim], part.at + part.size)
            if low < high:
                global_offset = (*offset[:dim], part.start + low - part.at, *offset[dim + 1 :])
                yield part, global_offset, block.narrow(dim, low - offset[dim], high - low)


def shards_of(kind: str, spec: ShardSpec, start: int, flat: Tensor, tp_rank: int, owned: bool) -> Iterator[TensorShard]:
    """The shards in `flat`, as for `rectangles`. `owned` is false where another DP rank saves the same elements."""
    for part, offset, view in rectangles(spec, start, flat):
        yield TensorShard(kind, part.param.name, part.param.shape, offset, view, owned and spec.owns(part, tp_rank))


def _blocks(shape: tuple[int, ...], start: int, flat: Tensor) -> Iterator[tuple[tuple[int, ...], Tensor]]:
    """A flat range of a matrix is at most three rectangles: the end of a row, whole rows, and the start of a row."""
    if len(shape) == 1:
        yield (start,), flat
        return
    while flat.numel():
        row, column = divmod(start, shape[1])
        width = min(shape[1] - column, flat.numel())
        rows = flat.numel() // width if width == shape[1] else 1
        yield (row, column), flat[: rows * width].view(rows, width)
        start += rows * width
        flat = flat[rows * width :]
