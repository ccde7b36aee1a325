"""Random initialisation that depends only on the seed and each tensor's name, and so not on the layout.

A matrix is drawn in fixed tiles, each with a seed of its own, so that a rank draws only the tiles that it holds.
"""

from collections.abc import Iterable

import torch

from megalm.distributed.seeds import derive_seed
from megalm.distributed.sharding import Specs, TensorShard

TILE = 512


def initialise(shards: Iterable[TensorShard], specs: Specs, seed: int) -> None:
    params = {part.param.name: part.param for spec in specs.values() for part in spec.slices}
    generator = torch.Generator()  # On the CPU, so that every device gets the same numbers.
    for shard in shards:
        param = params[shard.name]
        if not (param.std or param.uniform):
            shard.view.fill_(param.mean)
            continue
        top, left = shard.global_offset
        rows, columns = shard.view.shape
        for row in range(top - top % TILE, top + rows, TILE):
            for column in range(left - left % TILE, left + columns, TILE):
                generator.manual_seed(derive_seed(seed, shard.name, row, column))
                shape = (min(TILE, param.shape[0] - row), min(TILE, param.shape[1] - column))
                tile = torch.empty(shape, device="cpu")
                if param.uniform:
                    tile.uniform_(-param.uniform, param.uniform, generator=generator)
                else:
                    tile.normal_(param.mean, param.std, generator=generator)
                part = tile[max(0, top - row) : top + rows - row, max(0, left - column) : left + columns - column]
                down, across = max(0, row - top), max(0, column - left)
                shard.view[down : down + part.shape[0], across : across + part.shape[1]] = part
