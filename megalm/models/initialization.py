"""Fresh weights, as a function of seed and name alone.

A matrix is drawn in fixed tiles that are seeded apart, so a rank draws only the tiles that its pieces touch.
"""

from collections.abc import Iterable

import torch

from megalm.distributed.seeds import derive_seed
from megalm.distributed.sharding import Specs, TensorShard

TILE = 512


def initialise(pieces: Iterable[TensorShard], specs: Specs, seed: int) -> None:
    by_name = {part.name: spec for spec in specs.values() for part in spec.slices}
    generator = torch.Generator()  # On the CPU, so that the device does not matter either.
    for piece in pieces:
        spec = by_name[piece.name]
        if not spec.std:
            piece.view.fill_(spec.mean)
            continue
        (top, left), (rows, columns) = piece.global_offset, piece.view.shape
        for row in range(top - top % TILE, top + rows, TILE):
            for column in range(left - left % TILE, left + columns, TILE):
                generator.manual_seed(derive_seed(seed, piece.name, row, column))
                shape = (min(TILE, piece.global_shape[0] - row), min(TILE, piece.global_shape[1] - column))
                tile = torch.empty(shape, device="cpu").normal_(spec.mean, spec.std, generator=generator)
                part = tile[max(0, top - row) : top + rows - row, max(0, left - column) : left + columns - column]
                down, across = max(0, row - top), max(0, column - left)
                piece.view[down : down + part.shape[0], across : across + part.shape[1]] = part
