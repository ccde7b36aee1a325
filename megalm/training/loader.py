"""Reads a DP rank's share of a global batch, balanced across DP ranks by FLOPs."""

import heapq
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from megalm.data.batch import Batch, pack
from megalm.data.example import Example
from megalm.distributed.collectives import host_all_reduce
from megalm.models.spec import model_flops
from megalm.training.model import Model
from megalm.training.objective import Objective


def balance_across_ranks(costs: Sequence[float], ranks: int) -> list[list[int]]:
    """Gives each rank equally many examples, with total costs as even as a greedy choice makes them.

    With equal costs, rank r gets the examples r, r + ranks, and so on. Each rank's examples are sorted by falling
    cost, so that the ranks run their heavy micro-batches at the same time.
    """
    per_rank = -(-len(costs) // ranks)
    assigned: list[list[int]] = [[] for _ in range(ranks)]
    lightest = [(0.0, rank) for rank in range(ranks)]
    for example in sorted(range(len(costs)), key=lambda example: -costs[example]):
        total, rank = heapq.heappop(lightest)
        assigned[rank].append(example)
        if len(assigned[rank]) < per_rank:
            heapq.heappush(lightest, (total + costs[example], rank))
    return assigned


@dataclass(frozen=True)
class Load:
    """A DP rank's micro-batches. The other fields are sums over the whole global batch."""

    batches: list[Batch]
    totals: list[float]  # The weight of each term of the loss.
    tokens: int
    flops: float


class Loader:
    """Prefetches the next step's examples on a thread. Only the main thread runs collectives."""

    def __init__(self, model: Model, objective: Objective, read: Callable[[Sequence[int]], list[Example]]) -> None:
        self.model = model
        self.objective = objective
        self.read = read
        self._thread = ThreadPoolExecutor(1, "megalm-loader")
        self._prefetched: tuple[range, Future[dict[int, Example]]] | None = None

    def load(self, samples: range, next_samples: range | None = None) -> Load:
        """All ranks must call this together. `next_samples` are prefetched for the next call."""
        mesh, dp = self.model.mesh, self.model.mesh.dp
        prefetched, self._prefetched = self._prefetched, None
        if prefetched and prefetched[0] == samples:
            examples = prefetched[1].result()
        else:
            examples = self._read(samples[dp.rank :: dp.size])

        # All-reduce each example's FLOPs, tokens and loss weights. One rank of each DP replica contributes its rows.
        table = np.zeros((len(samples), 2 + self.objective.terms))
        if mesh.tp.rank == mesh.cp.rank == mesh.pp.rank == 0:
            for index, example in examples.items():
                weights = self.objective.weights(example)
                table[index - samples.start] = [self._flops(example), len(example.tokens), *weights]
        table = host_all_reduce(table, mesh.host)

        mine = [samples[place] for place in balance_across_ranks(table[:, 0].tolist(), dp.size)[dp.rank]]
        examples |= self._read([index for index in mine if index not in examples])
        if next_samples:
            self._prefetched = next_samples, self._thread.submit(self._read, next_samples[dp.rank :: dp.size])
        # Every DP rank runs the same number of micro-batches, of padding alone if need be.
        size = self.model.settings.training.micro_batch_size or 1
        starts = range(0, -(-len(samples) // dp.size), size)
        batches = [pack([examples[index] for index in mine[start : start + size]], mesh) for start in starts]
        flops, tokens, *totals = table.sum(0).tolist()
        return Load(batches, totals, int(tokens), flops)

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _read(self, indices: Sequence[int]) -> dict[int, Example]:
        return dict(zip(indices, self.read(indices), strict=True)) if indices else {}

    def _flops(self, example: Example) -> float:
        squares = float(np.square(np.diff(example.offsets), dtype=np.float64).sum())
        return model_flops(self.model.config, len(example.tokens), squares, int(np.count_nonzero(example.weights)))
