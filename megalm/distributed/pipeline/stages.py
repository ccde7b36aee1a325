"""Which layers each pipeline stage holds. Stage s is on pipeline rank s mod PP."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from megalm.models.config import ModelConfig
from megalm.models.spec import head_flops, layer_flops

# The lookup is bound by memory, not arithmetic: about what 100 operations cost for each number that it moves.
EMBEDDING_FLOPS_PER_NUMBER = 100


@dataclass(frozen=True)
class Stage:
    layers: range
    first: bool  # Has the embedding.
    last: bool  # Has the head.

    @property
    def units(self) -> list[str]:
        return ["embedding"] * self.first + [f"layers.{number}" for number in self.layers] + ["head"] * self.last


def stage_costs(config: ModelConfig, seq_length: int, counts: Sequence[int]) -> list[float]:
    """For one token."""
    costs = [count * layer_flops(config, 1, seq_length) for count in counts]
    costs[0] += EMBEDDING_FLOPS_PER_NUMBER * config.hidden_size
    costs[-1] += head_flops(config, 1)
    return costs


def balanced_layers(config: ModelConfig, seq_length: int, stages: int) -> tuple[int, ...]:
    """The counts that make the slowest stage as fast as can be. A large head may get a stage to itself."""
    counts = [1] * (stages - 1) + [0]
    # Among equals the later stage takes the layer: it holds activations for fewer micro-batches.
    queue = [(cost, -stage) for stage, cost in enumerate(stage_costs(config, seq_length, counts))]
    heapq.heapify(queue)
    for _ in range(config.num_layers - sum(counts)):
        cost, negated = queue[0]
        counts[-negated] += 1
        heapq.heapreplace(queue, (cost + layer_flops(config, 1, seq_length), negated))
    return tuple(counts)


def stages_of(counts: Sequence[int], pp: int, rank: int) -> dict[int, Stage]:
    edges = [0, *accumulate(counts)]
    return {s: Stage(range(edges[s], edges[s + 1]), s == 0, s == len(counts) - 1) for s in range(rank, len(counts), pp)}
