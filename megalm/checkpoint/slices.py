"""The one reader: fills any rectangle of a whole tensor from the stored rectangles that overlap it."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from megalm.checkpoint.files import Shape
from megalm.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

    from megalm.parallel.pieces import TensorShard

WEIGHT, MOMENTS = "weight", ("exp_avg", "exp_avg_sq")  # As in parallel.pieces, which needs torch.
BAND = 1 << 22  # Elements read at a time, which bounds the reader's memory.


class TensorReader(Protocol):
    """A row-major tensor in a file."""

    @property
    def dtype(self) -> str: ...
    @property
    def shape(self) -> Shape: ...
    def raw(self, start: int, stop: int) -> memoryview: ...
    def rows(self, start: int, stop: int) -> "Tensor": ...


@dataclass(frozen=True)
class StoredShard:
    """The rectangle at `corner` of a whole tensor. Its rows are `stored`'s from `at` on; if transposed, its columns."""

    stored: TensorReader
    global_offset: Shape
    shape: Shape
    at: int = 0
    transposed: bool = False


@dataclass(frozen=True)
class StoredTensor:
    shape: Shape
    parts: list[StoredShard]


def fill(piece: "TensorShard", whole: StoredTensor) -> None:
    view, filled = piece.view.detach(), 0
    for part in whole.parts:
        low = [max(pair) for pair in zip(piece.global_offset, part.global_offset, strict=True)]
        high = [
            min(piece.global_offset[d] + view.shape[d], part.global_offset[d] + part.shape[d]) for d in range(len(low))
        ]
        if all(start < stop for start, stop in zip(low, high, strict=True)):
            target = view[_window(low, high, piece.global_offset)]
            window = _window(low, high, (part.global_offset[0] - part.at, *part.global_offset[1:]))
            _copy(part.stored, *((window[::-1], target.T) if part.transposed else (window, target)))
            filled += target.numel()
    if filled != view.numel():
        raise ValueError(f"{piece.name}: {filled} of the {view.numel()} elements at {piece.global_offset} are stored.")


def _window(low: list[int], high: list[int], origin: Shape) -> tuple[slice, ...]:
    return tuple(slice(start - zero, stop - zero) for start, stop, zero in zip(low, high, origin, strict=True))


def _copy(stored: TensorReader, window: tuple[slice, ...], target: "Tensor") -> None:
    start = window[0].start
    for band in target.split(max(1, BAND // math.prod(stored.shape[1:]))):
        band.copy_(stored.rows(start, start + len(band))[:, *window[1:]])
        start += len(band)


def mismatch(found: Mapping[str, Shape], expected: Mapping[str, Shape]) -> str | None:
    """What is missing, unused or of the wrong shape, in words."""
    faults = {
        "missing": [name for name in expected if name not in found],
        "unused": [name for name in found if name not in expected],
        "wrong shape": [
            f"{name} {list(found[name])} in place of {list(shape)}"
            for name, shape in expected.items()
            if found.get(name, shape) != shape
        ],
    }
    return "; ".join(f"{fault}: {some_of(names)}" for fault, names in faults.items() if names) or None


def some_of(names: Collection[str]) -> str:
    return ", ".join(list(names)[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def no_moments(where: object, reason: str) -> UserError:
    return UserError(
        f"cannot take Adam's moments from {where}: {reason}. Drop --init-optimizer to take the weights alone."
    )
