"""Which examples are held out, and the order in which the others are read."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from megalm.data.rows_cache import Arrays, Rows
from megalm.data.shuffle import Key, Shuffle


@dataclass(frozen=True)
class Subset:
    """Some of the rows: all of them in order, or a stretch of one fixed permutation."""

    rows: Rows
    stretch: range | None = None

    def __len__(self) -> int:
        return len(self.rows if self.stretch is None else self.stretch)

    def read(self, indices: Sequence[int]) -> list[Arrays]:
        places = np.array(indices, np.int64)
        if self.stretch is not None:
            places = _shuffle(len(self.rows), ("held out",))[places + self.stretch.start]
        return [self.rows[place] for place in places.tolist()]


def hold_out(rows: Rows, share: float) -> tuple[Subset, Subset]:
    """The training part and the held-out part. No seed moves them, so that runs are compared on the same examples."""
    held = math.ceil(round(share * len(rows), 6))
    return Subset(rows, range(held, len(rows))), Subset(rows, range(held))


def in_epochs(samples: Sequence[int], size: int, seed: int) -> list[int]:
    """The examples that these sample numbers stand for. Each epoch is a permutation of its own."""
    epochs, places = np.divmod(np.array(samples, np.int64), size)
    for epoch in np.unique(epochs).tolist():
        places[epochs == epoch] = _shuffle(size, ("epoch", seed, epoch))[places[epochs == epoch]]
    return places.tolist()


@lru_cache(8)
def _shuffle(size: int, key: Key) -> Shuffle:
    return Shuffle(size, key)
