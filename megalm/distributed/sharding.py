"""Which slices of the unsharded tensors a rank holds. Needs no torch."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from megalm.models.config import ModelConfig

if TYPE_CHECKING:
    from torch import Tensor

VOCABULARY_MULTIPLE = 64  # Rows for each rank, so that the head's matmuls stay aligned.


@dataclass(frozen=True)
class Slice:
    """Entries [start, start + size) of a whole tensor, along the parameter's `dim`, held from entry `at` on."""

    name: str
    global_shape: tuple[int, ...]
    start: int
    size: int
    at: int = 0
    copies: int = 1  # How many consecutive TP ranks hold this same slice.
    partial: bool = False  # Each copy sees part of the gradient, so they must be summed.


@dataclass(frozen=True)
class ShardSpec:
    """A rank's parameter. It has the same shape on every TP rank; entries outside its slices are filler, kept at 0."""

    shape: tuple[int, ...]
    dim: int
    slices: tuple[Slice, ...]
    mean: float = 0.0
    std: float = 0.0
    tied: bool = False  # The first and the last pipeline stage each hold a copy.
    borrowed: bool = False  # This is the last stage's copy.

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def decays(self) -> bool:
        return len(self.shape) > 1

    def owns(self, piece: Slice, tp_rank: int) -> bool:
        """Whether this is the one copy that counts in the gradient norm and is saved."""
        return not self.borrowed and tp_rank % piece.copies == 0


@dataclass(frozen=True)
class TPRank:
    """A rank's place in its tensor-parallel group."""

    rank: int = 0
    size: int = 1
    sequence_parallel: bool = False

    def width(self, total: int, multiple: int = 1) -> int:
        return -(-total // (self.size * multiple)) * multiple

    def span(self, total: int, multiple: int = 1) -> tuple[int, int]:
        """The start and size of this rank's real entries. The last ranks may have fewer than `width`, or none."""
        width = self.width(total, multiple)
        start = min(self.rank * width, total)
        return start, min(width, total - start)

    def kv_heads(self, config: ModelConfig) -> int:
        return self.width(config.num_query_groups)


Specs = dict[str, ShardSpec]


WEIGHT, EXP_AVG, EXP_AVG_SQ = "weight", "exp_avg", "exp_avg_sq"


@dataclass(frozen=True)
class TensorShard:
    """A rectangle of a whole 1-D or 2-D tensor. Saving reads `view`, and loading writes into it."""

    kind: str  # WEIGHT, FIRST_MOMENT or SECOND_MOMENT
    name: str
    global_shape: tuple[int, ...]
    global_offset: tuple[int, ...]
    view: Tensor  # Of live state: on any device, and not always contiguous.
    owned: bool  # Over all ranks, the owned pieces cover each tensor exactly once.


def rectangles(spec: ShardSpec, start: int, flat: Tensor) -> Iterator[tuple[Slice, tuple[int, ...], Tensor]]:
    """(slice, corner in the whole tensor, view), for `flat`, which holds the parameter's elements from `start` on."""
    for corner, block in _blocks(spec.shape, start, flat):
        for piece in spec.slices:
            low = max(corner[spec.dim], piece.at)
            high = min(corner[spec.dim] + block.shape[spec.dim], piece.at + piece.size)
            if low < high:
                moved = (*corner[: spec.dim], piece.start + low - piece.at, *corner[spec.dim + 1 :])
                yield piece, moved, block.narrow(spec.dim, low - corner[spec.dim], high - low)


def shards_of(kind: str, spec: ShardSpec, start: int, flat: Tensor, tp_rank: int, owned: bool) -> Iterator[TensorShard]:
    """`owned` is false where another replica saves this same stretch."""
    for piece, corner, view in rectangles(spec, start, flat):
        yield TensorShard(kind, piece.name, piece.global_shape, corner, view, owned and spec.owns(piece, tp_rank))


def _blocks(shape: tuple[int, ...], start: int, flat: Tensor) -> Iterator[tuple[tuple[int, ...], Tensor]]:
    """At most three: the end of a row, whole rows, and the beginning of a row."""
    if len(shape) == 1:
        yield (start,), flat
        return
    while flat.numel():
        row, column = divmod(start, shape[1])
        width = min(shape[1] - column, flat.numel())
        rows = flat.numel() // width if width == shape[1] else 1
        yield (row, column), flat[: rows * width].view(rows, width)
        start, flat = start + rows * width, flat[rows * width :]
