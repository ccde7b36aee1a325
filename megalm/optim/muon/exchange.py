"""Applies a function to whole matrices that ranks hold in rectangles, once for each matrix."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from megalm.distributed.collectives import Pending, all_to_all, uneven_all_to_all
from megalm.distributed.mesh import Group
from megalm.optim.muon.owners import Shape, assign_owners


class Piece(NamedTuple):
    """A rectangle of a matrix that some rank holds."""

    matrix: int  # An index into the group's list of matrices.
    row: int
    column: int
    rows: int
    columns: int
    source: int  # 1 for the one copy of these elements that is sent to the owner. Every copy gets the result.


@dataclass
class _Message:
    """One side of an all-to-all: pieces laid end to end, in the order of their peer ranks."""

    per_rank: list[int]  # The number of elements for, or from, each peer.
    pieces: list[Piece] = field(default_factory=list)
    indices: list[int] = field(default_factory=list)  # Each piece's index in the list that it came from.

    def add(self, index: int, piece: Piece, peer: int) -> None:
        self.per_rank[peer] += piece.rows * piece.columns
        self.pieces.append(piece)
        self.indices.append(index)

    def split(self, flat: Tensor) -> list[Tensor]:
        parts = flat.split([piece.rows * piece.columns for piece in self.pieces])
        return [part.view(piece.rows, piece.columns) for part, piece in zip(parts, self.pieces, strict=True)]


class _Round:
    def __init__(self, ranks: int) -> None:
        self.to_owners = _Message([0] * ranks)
        self.from_holders = _Message([0] * ranks)
        self.to_holders = _Message([0] * ranks)
        self.from_owners = _Message([0] * ranks)
        self.batches: dict[Shape, list[int]] = {}  # This rank's matrices, by their shape with the shorter side first.


class MatrixExchange:
    """All ranks of `group` must create it together, with the same `shapes`, and call `map` together."""

    def __init__(
        self, shapes: Sequence[Shape], held: Sequence[Piece], group: Group, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.shapes = shapes
        self.group = group
        self.device = device
        self.dtype = dtype
        owners = assign_owners(shapes, group.size)
        self.rounds = [_Round(group.size) for _ in range(1 + max(owner.round for owner in owners))]
        for matrix, owner in enumerate(owners):
            if owner.rank == group.rank:
                self.rounds[owner.round].batches.setdefault(tuple(sorted(shapes[matrix])), []).append(matrix)

        by_owner: list[list[Piece]] = [[] for _ in range(group.size)]
        for index, piece in sorted(enumerate(held), key=lambda entry: owners[entry[1].matrix].rank):
            owner = owners[piece.matrix]
            by_owner[owner.rank].append(piece)
            self.rounds[owner.round].from_owners.add(index, piece, owner.rank)
            if piece.source:
                self.rounds[owner.round].to_owners.add(index, piece, owner.rank)
        for index, (holder, piece) in enumerate(self._tell_owners(by_owner)):
            current = self.rounds[owners[piece.matrix].round]
            current.to_holders.add(index, piece, holder)
            if piece.source:
                current.from_holders.add(index, piece, holder)

    def _tell_owners(self, by_owner: list[list[Piece]]) -> list[tuple[int, Piece]]:
        """Every piece of this rank's matrices, with its holder. Only a rank itself knows where ZeRO has cut it."""
        if self.group.size == 1:
            return [(0, piece) for piece in by_owner[0]]
        sent = [len(pieces) for pieces in by_owner]
        received = all_to_all(torch.tensor(sent, device=self.device), self.group).wait().tolist()
        table = torch.tensor([*chain(*by_owner)], dtype=torch.int64, device=self.device).view(-1, len(Piece._fields))
        rows = uneven_all_to_all(table, self.group, sent, received).wait().tolist()
        holders = [rank for rank, count in enumerate(received) for _ in range(count)]
        return [(holder, Piece(*row)) for holder, row in zip(holders, rows, strict=True)]

    def map(
        self, function: Callable[[Tensor], Tensor], views: Sequence[Tensor], device: torch.device
    ) -> Iterator[tuple[int, Tensor]]:
        """Yields each held piece's index and its part of the result, on `device`. `views` are the pieces' values.

        `function` maps a batch [matrices, shorter side, longer side] to another. A tall matrix is transposed for it.
        While it runs, the next round's inputs and the previous round's results travel.
        """
        gathers = (
            self._send([views[index] for index in each.to_owners.indices], each.to_owners, each.from_holders)
            for each in self.rounds
        )
        scatters = (
            self._send(self._compute(function, each, gather.wait()), each.to_holders, each.from_owners)
            for each, gather in zip(self.rounds, _one_ahead(gathers), strict=True)
        )
        for each, scatter in zip(self.rounds, _one_ahead(scatters), strict=True):
            yield from zip(each.from_owners.indices, each.from_owners.split(scatter.wait().to(device)), strict=True)

    def _send(self, views: list[Tensor], outgoing: _Message, incoming: _Message) -> Pending:
        flat = torch.empty(sum(outgoing.per_rank), dtype=self.dtype, device=self.device)
        _copy(outgoing.split(flat), views)
        if self.group.size == 1:
            return Pending(flat, self.group)
        return uneven_all_to_all(flat, self.group, outgoing.per_rank, incoming.per_rank)

    def _compute(self, function: Callable[[Tensor], Tensor], current: _Round, received: Tensor) -> list[Tensor]:
        """Assembles this rank's matrices, applies `function` to each shape's batch, and cuts out the holders' parts."""
        batches = [received.new_empty(len(matrices), *shape) for shape, matrices in current.batches.items()]
        wholes = self._unbatched(current, batches)
        _copy([_window(wholes, piece) for piece in current.from_holders.pieces], current.from_holders.split(received))
        results = self._unbatched(current, map(function, batches))
        return [_window(results, piece) for piece in current.to_holders.pieces]

    def _unbatched(self, current: _Round, batches: Iterable[Tensor]) -> dict[int, Tensor]:
        """Each matrix in the batches, as a view with its own shape."""
        return {
            matrix: wide if wide.shape == self.shapes[matrix] else wide.T
            for matrices, batch in zip(current.batches.values(), batches, strict=True)
            for matrix, wide in zip(matrices, batch, strict=True)
        }


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)


def _window(wholes: dict[int, Tensor], piece: Piece) -> Tensor:
    return wholes[piece.matrix][piece.row : piece.row + piece.rows, piece.column : piece.column + piece.columns]


def _one_ahead(transfers: Iterable[Pending]) -> Iterator[Pending]:
    """Yields each transfer only once the one after it has been started."""
    return (transfer for transfer, _ in pairwise(chain(transfers, [None])) if transfer is not None)
