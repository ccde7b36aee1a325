"""Describes any flat stretch of a sharded parameter as rectangles of whole tensors."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from megalm.layout.shards import ShardSpec, Slice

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
