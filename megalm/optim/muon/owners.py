"""Which rank orthogonalises which matrix, and in which round. Needs no torch."""

import heapq
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

Shape = tuple[int, ...]
ROUND_ELEMENTS = 1 << 26  # What one rank takes in a round, unless a single matrix is larger. It bounds the buffers.


class Owner(NamedTuple):
    rank: int
    round: int


def iteration_flops(shape: Shape) -> int:
    """The FLOPs of one Newton-Schulz iteration."""
    short, long = sorted(shape)
    return 2 * short * short * (2 * long + short)


def assign_owners(shapes: Sequence[Shape], ranks: int) -> list[Owner]:
    """Gives each matrix, costliest first, to the rank with the fewest FLOPs so far."""
    loads = [(0, rank) for rank in range(ranks)]
    owners = {}
    current_round = 0
    taken: Counter[int] = Counter()  # Each rank's elements in the current round.
    for index, shape in sorted(enumerate(shapes), key=lambda entry: -iteration_flops(entry[1])):
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + iteration_flops(shape), rank))
        elements = shape[0] * shape[1]
        if taken[rank] and taken[rank] + elements > ROUND_ELEMENTS:
            current_round += 1
            taken.clear()
        taken[rank] += elements
        owners[index] = Owner(rank, current_round)
    return [owners[index] for index in range(len(shapes))]
