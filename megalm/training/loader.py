"""Reads a DP rank's share of a global batch, balanced across DP ranks by FLOPs."""

import heapq
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from megalm.data.batch import Batch, pack
from megalm.data.example import Example
from megalm.distributed.host import HostThread, host_all_reduce
from megalm.distributed.mesh import Group
from megalm.models.config import ModelConfig
from megalm.models.spec import model_flops
from megalm.training.model import Model
from megalm.training.objective import Objective

TOKEN_KEYS = "token_keys"  # The entry of `Batch.extras` from which LoRA's dropout masks are computed.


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


class _Share(NamedTuple):
    examples: list[Example]  # This DP rank's.
    table: np.ndarray  # A row of `_measure` for each example of the global batch.


class Loader:
    """Reads and balances a global batch on a thread, a step ahead. All ranks must make the same calls."""

    def __init__(self, model: Model, objective: Objective, read: Callable[[Sequence[int]], list[Example]]) -> None:
        self.model = model
        self.objective = objective
        self.read = read
        self._thread = HostThread(model.mesh.host, "loader")
        self._prefetched: tuple[range, Future[_Share]] | None = None

    def prefetch(self, samples: range) -> Future[_Share]:
        """Starts on these samples, unless that has been done."""
        if self._prefetched is None or self._prefetched[0] != samples:
            self._prefetched = samples, self._thread.submit(partial(self._share, samples))
        return self._prefetched[1]

    def load(self, samples: range, next_samples: range | None = None) -> Load:
        """The micro-batches of `samples`. `next_samples` are prefetched for the next call."""
        share = self.prefetch(samples).result()
        self._prefetched = None
        load = _packed(self.model, share)
        if next_samples:
            self.prefetch(next_samples)
        return load

    def close(self) -> None:
        self._thread.close()

    def _share(self, samples: range, host: Group) -> _Share:
        mesh, dp = self.model.mesh, self.model.mesh.dp
        table = np.zeros((len(samples), 2 + self.objective.terms))
        try:
            examples = self._read(samples[dp.rank :: dp.size])
            if mesh.tp.rank == mesh.cp.rank == mesh.pp.rank == 0:  # One rank of each DP replica gives its rows.
                for index, example in examples.items():
                    table[index - samples.start] = _measure(self.model, self.objective, example)
        finally:
            # The run may stop before it needs this batch, and then a failed read must not leave other ranks waiting.
            table = host_all_reduce(table, host)
        mine = [samples[row] for row in _own_rows(table, dp)]
        examples |= self._read([index for index in mine if index not in examples])
        return _Share([examples[index] for index in mine], table)

    def _read(self, indices: Sequence[int]) -> dict[int, Example]:
        return dict(zip(indices, self.read(indices), strict=True)) if indices else {}


def load_examples(model: Model, objective: Objective, examples: Sequence[Example]) -> Load:
    """This DP rank's share of a global batch that every rank holds whole, which needs no collective."""
    table = np.array([_measure(model, objective, example) for example in examples], np.float64)
    return _packed(model, _Share([examples[row] for row in _own_rows(table, model.mesh.dp)], table))


def example_flops(config: ModelConfig, example: Example) -> float:
    """A continuation of a shared prompt costs what it would add to that prompt in one sequence."""
    contexts, scored = example.contexts, int(np.count_nonzero(example.weights))
    flops = model_flops(config, (contexts + np.diff(example.offsets)).tolist(), scored)
    return flops - model_flops(config, contexts.tolist(), 0) if contexts.any() else flops


def _measure(model: Model, objective: Objective, example: Example) -> list[float]:
    """An example's FLOPs, its tokens, and its weight in each term of the loss."""
    return [example_flops(model.config, example), len(example.tokens), *objective.weights(example)]


def _own_rows(table: np.ndarray, dp: Group) -> list[int]:
    return balance_across_ranks(table[:, 0].tolist(), dp.size)[dp.rank]


def _packed(model: Model, share: _Share) -> Load:
    # Every DP rank runs the same number of micro-batches, of padding alone if need be.
    size = model.settings.training.micro_batch_size or 1
    starts = range(0, -(-len(share.table) // model.mesh.dp.size), size)
    examples = list(map(_with_token_keys, share.examples)) if model.lora and model.lora.dropout else share.examples
    batches = [pack(examples[start : start + size], model.mesh) for start in starts]
    flops, tokens, *totals = share.table.sum(0).tolist()
    return Load(batches, totals, int(tokens), flops)


def _with_token_keys(example: Example) -> Example:
    """A token's key depends only on its example's tokens and on its place among them, and so not on the layout."""
    keys = (zlib.crc32(example.tokens.tobytes()) << 31) + np.arange(len(example.tokens), dtype=np.int64)
    return replace(example, extras={**example.extras, TOKEN_KEYS: keys})
