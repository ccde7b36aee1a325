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
from megalm.training.task import Objective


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


@dataclass(frozen=True)
class Load:
    batches: list[Batch]
    totals: list[float]  # The weight of each term of the loss. This and the rest are of the whole global batch.
    tokens: int
    flops: float


class Loader:
    """A thread reads ahead. It never communicates: only the main thread does."""

    def __init__(self, model: Model, objective: Objective, read: Callable[[Sequence[int]], list[Example]]) -> None:
        self.model, self.objective, self.read = model, objective, read
        self._thread = ThreadPoolExecutor(1, "megalm-loader")
        self._ahead: tuple[range, Future[dict[int, Example]]] | None = None

    def load(self, samples: range, following: range | None = None) -> Load:
        """All ranks must call this together. `following` is what they will ask for next."""
        mesh, dp = self.model.mesh, self.model.mesh.dp
        ahead, self._ahead = self._ahead, None
        examples = ahead[1].result() if ahead and ahead[0] == samples else self._read(samples[dp.rank :: dp.size])

        table = np.zeros((len(samples), 2 + self.objective.terms))
        if mesh.tp.rank == mesh.cp.rank == mesh.pp.rank == 0:
            for index, example in examples.items():
                table[index - samples.start] = [
                    self._flops(example),
                    len(example.tokens),
                    *self.objective.weights(example),
                ]
        table = host_all_reduce(table, mesh.host)

        hand = [samples[place] for place in balance_across_ranks(table[:, 0].tolist(), dp.size)[dp.rank]]
        examples |= self._read([index for index in hand if index not in examples])
        if following:
            self._ahead = following, self._thread.submit(self._read, following[dp.rank :: dp.size])
        # Every replica runs the same number of micro-batches, with nothing but padding if need be.
        size = self.model.settings.run.micro_batch_size or 1
        starts = range(0, -(-len(samples) // dp.size), size)
        batches = [pack([examples[index] for index in hand[start : start + size]], mesh) for start in starts]
        flops, tokens, *totals = table.sum(0).tolist()
        return Load(batches, totals, int(tokens), flops)

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _read(self, indices: Sequence[int]) -> dict[int, Example]:
        return dict(zip(indices, self.read(indices), strict=True)) if indices else {}

    def _flops(self, example: Example) -> float:
        squares = float(np.square(np.diff(example.offsets), dtype=np.float64).sum())
        return model_flops(self.model.config, len(example.tokens), squares, int(np.count_nonzero(example.weights)))
