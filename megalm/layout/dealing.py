"""Deals a step's examples to the replicas."""

import heapq
from collections.abc import Sequence


def balance_across_ranks(costs: Sequence[float], replicas: int) -> list[list[int]]:
    """Equally many examples each, with costs as even as a greedy choice makes them.

    Equal costs give replica r the examples r, r + replicas, and so on. Each hand is sorted by falling cost, so that
    the replicas' heavy micro-batches coincide.
    """
    room = -(-len(costs) // replicas)
    hands: list[list[int]] = [[] for _ in range(replicas)]
    lightest = [(0.0, replica) for replica in range(replicas)]
    for example in sorted(range(len(costs)), key=lambda example: -costs[example]):
        load, replica = heapq.heappop(lightest)
        hands[replica].append(example)
        if len(hands[replica]) < room:
            heapq.heappush(lightest, (load + costs[example], replica))
    return hands
