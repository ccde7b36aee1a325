"""Copies live state into host memory that is kept between saves: the only part of a save that training waits for."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from megalm.checkpoint.files import Shape
from megalm.parallel.pieces import TensorShard

# torch rounds each pinned allocation up to a power of two, so pieces are cut into bands that share slabs of that size.
SLAB, BAND, ALIGNMENT = 1 << 28, 1 << 24, 64


@dataclass(frozen=True)
class Copy:
    """A piece as it was, in consecutive bands of rows."""

    kind: str
    name: str
    global_shape: Shape
    global_offset: Shape
    shape: Shape
    dtype: str
    bands: list[Tensor]


class Buffers:
    def __init__(self) -> None:
        self.slabs: list[Tensor] = []

    def snapshot(self, pieces: Iterable[TensorShard]) -> list[Copy]:
        """Copies of the owned pieces, valid until the next call."""
        owned = [piece for piece in pieces if piece.owned and piece.view.numel()]
        owned.sort(key=lambda piece: -piece.view.element_size())  # Keeps every tensor in the file aligned.
        sources = [_bands(piece.view.detach()) for piece in owned]
        devices = {piece.view.device for piece in owned if piece.view.is_cuda}
        spaces = iter(self._carve([band.nbytes for bands in sources for band in bands], pinned=bool(devices)))
        copies = []
        for piece, bands in zip(owned, sources, strict=True):
            held = [next(spaces).view(band.dtype).view(band.shape).copy_(band, non_blocking=True) for band in bands]
            dtype = str(piece.view.dtype).removeprefix("torch.")
            copies.append(
                Copy(
                    piece.kind,
                    piece.name,
                    piece.global_shape,
                    piece.global_offset,
                    tuple(piece.view.shape),
                    dtype,
                    held,
                )
            )
        for device in devices:
            torch.cuda.current_stream(device).synchronize()
        return copies

    def _carve(self, sizes: list[int], pinned: bool) -> list[Tensor]:
        padded = [-(-size // ALIGNMENT) * ALIGNMENT for size in sizes]
        spaces, slab, at, left = [], 0, 0, sum(padded)
        for size, room in zip(sizes, padded, strict=True):
            while slab < len(self.slabs) and at + room > len(self.slabs[slab]):
                slab, at = slab + 1, 0
            if slab == len(self.slabs):
                self.slabs.append(_allocate(max(room, min(left, SLAB)), pinned))
            spaces.append(self.slabs[slab][at : at + size])
            at, left = at + room, left - room
        return spaces


def _bands(view: Tensor) -> tuple[Tensor, ...]:
    return view.split(max(1, BAND // (math.prod(view.shape[1:]) * view.element_size())))


def _allocate(size: int, pinned: bool) -> Tensor:
    if pinned:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
    # numpy asks for huge pages, which makes the first touch several times cheaper.
    return torch.from_numpy(np.empty(size, dtype=np.uint8))
