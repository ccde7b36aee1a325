"""A stored model, and resharding: any rectangle of a tensor is read from the stored rectangles that overlap it."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from megalm.checkpoint.tensor_files import File, Shape
from megalm.errors import UserError
from megalm.models.config import ModelConfig

if TYPE_CHECKING:
    from torch import Tensor

    from megalm.distributed.sharding import TensorShard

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


Moments = tuple[int, Mapping[str, Mapping[str, StoredTensor]]]  # Adam's count, and tensors by kind and name.


@dataclass(eq=False)
class ModelSource:
    """A megalm checkpoint or a Hugging Face model. Opening one reads metadata; `read_into` reads the tensors."""

    config: ModelConfig
    folder: Path
    identity: str  # The same for a copy in another place.
    dtype: str  # What an export uses by default.
    weights: Mapping[str, StoredTensor] = field(repr=False)
    find_moments: Callable[[], Moments] = field(repr=False)
    attachments: list[File] = field(repr=False)  # Tokenizer files and the like.
    shards: list[File] = field(default_factory=list, repr=False)  # The tensor files that have checksums.
    state: dict[str, Any] | None = None  # What the trainer gave when it saved; None for Hugging Face.
    step: int = 0
    notices: list[str] = field(default_factory=list)

    @cached_property
    def _moments(self) -> Moments:
        return self.find_moments()

    @property
    def optimizer_step(self) -> int:
        """Adam's count. Refuses if the moments are absent or cannot be matched to the weights."""
        return self._moments[0]

    def files(self) -> dict[str, bytes]:
        """The tokenizer's files, by name."""
        return {file.path.name: bytes(file.read(0, file.size)) for file in self.attachments}

    def read_into(self, pieces: Iterable["TensorShard"]) -> None:
        """Fills each piece's view, on any device and in its dtype, reading only the rows that it touches."""
        for piece in pieces:
            whole = (self.weights if piece.kind == WEIGHT else self._moments[1][piece.kind]).get(piece.name)
            if whole is None or whole.shape != tuple(piece.global_shape):
                held = f"has it as {list(whole.shape)}" if whole else "does not have it"
                raise UserError(
                    f"the model needs {piece.name} as {list(piece.global_shape)}, but {self.folder} {held}. "
                    "Drop the flags that change the architecture, or use --model-config for fresh weights."
                )
            fill(piece, whole)
