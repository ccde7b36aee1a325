"""Stateless seeded shuffles, which are identical on every machine and in every version of numpy."""

import hashlib
import json
import math

import numpy as np

Key = tuple[int | str, ...]
MAX_LISTED = 4096  # Smaller permutations are stored in full, because a small Feistel network is visibly biased.
ROUNDS = 3


def random_numbers(key: Key, count: int) -> np.ndarray:
    """`count` uniform numbers below 2**63."""
    stream = hashlib.shake_128(json.dumps(key).encode()).digest(8 * count)
    return (np.frombuffer(stream, "<u8") >> np.uint64(1)).astype(np.int64)


class Shuffle:
    """A permutation of range(size) with random access, in O(sqrt(size)) memory.

    It is a Feistel network on the cells of a nearly square grid, whose round functions are tables of random shifts.
    """

    def __init__(self, size: int, key: Key) -> None:
        self.size = size
        self.listed = np.argsort(random_numbers(key, size), kind="stable") if size <= MAX_LISTED else None
        if self.listed is None:
            self.side = math.isqrt(size - 1) + 1
            shifts = random_numbers(key, 2 * ROUNDS * self.side) % self.side
            self.shifts = shifts.reshape(ROUNDS, 2, self.side)
            self.wrapped = np.arange(2 * self.side) % self.side  # A look-up is several times quicker than a division.

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        if self.listed is not None:
            return self.listed[indices]
        rows = indices // self.side
        columns = indices - rows * self.side
        for down, across in self.shifts:
            rows = self.wrapped.take(rows + down.take(columns))
            columns = self.wrapped.take(columns + across.take(rows))
        items = rows * self.side + columns
        outside = items >= self.size
        if outside.any():  # Cycle walking: the grid has more than `size` cells, so permute again until in range.
            items[outside] = self[items[outside]]
        return items
