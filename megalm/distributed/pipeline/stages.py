"""Which layers each pipeline stage holds. Stage s is on pipeline rank s mod PP."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate


@dataclass(frozen=True)
class Stage:
    layers: range
    first: bool  # The first stage has the embedding.
    last: bool  # The last stage has the head.

    @property
    def units(self) -> list[str]:
        """The units of the stage's parameters, in the order of the forward pass."""
        units = ["embedding"] if self.first else []
        units += [f"layers.{number}" for number in self.layers]
        return [*units, "head"] if self.last else units


def stages_of(counts: Sequence[int], pp: int, rank: int) -> dict[int, Stage]:
    """A pipeline rank's stages by their numbers, given how many layers every stage has."""
    edges = [0, *accumulate(counts)]
    return {s: Stage(range(edges[s], edges[s + 1]), s == 0, s == len(counts) - 1) for s in range(rank, len(counts), pp)}


def balance_stages(layers: Sequence[float], embedding: float, head: float, stages: int) -> tuple[int, ...]:
    """From the costs of a model's parts to each stage's number of layers. A large head may get a stage to itself."""
    ends = [0.0] * stages
    ends[0] += embedding
    ends[-1] += head
    mean = sum(layers) / len(layers)
    counts = [1] * (stages - 1) + [0]
    # The cheapest stage takes the next layer. A tie goes to the later one, which holds fewer micro-batches.
    queue = [(ends[stage] + counts[stage] * mean, -stage) for stage in range(stages)]
    heapq.heapify(queue)
    for _ in range(len(layers) - sum(counts)):
        cost, negated_stage = queue[0]
        counts[-negated_stage] += 1
        heapq.heapreplace(queue, (cost + mean, negated_stage))

    # The greedy split is optimal for equal layers. For unequal ones, move boundaries while that helps the slower stage.
    totals = [0.0, *accumulate(layers)]
    edges = [0, *accumulate(counts)]

    def slower_neighbour(stage: int, edge: int) -> float:
        before = totals[edge] - totals[edges[stage - 1]] + ends[stage - 1]
        return max(before, totals[edges[stage + 1]] - totals[edge] + ends[stage])

    moved = True
    while moved:
        moved = False
        for stage in range(1, stages):
            last_edge = edges[stage + 1] if stage == stages - 1 else edges[stage + 1] - 1
            for edge in (edges[stage] - 1, edges[stage] + 1):
                allowed = edges[stage - 1] < edge <= last_edge
                if allowed and slower_neighbour(stage, edge) < slower_neighbour(stage, edges[stage]):
                    edges[stage] = edge
                    moved = True
    return tuple(edges[stage + 1] - edges[stage] for stage in range(stages))
