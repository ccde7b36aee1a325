"""Several sources of rows, which training draws from in the proportions of their weights."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from megalm.data.pretraining.blend import Cursor, Position
from megalm.data.rows.dataset import Arrays, RowId, Subset, in_epochs


@dataclass(frozen=True)
class Source:
    name: str
    share: Fraction
    part: Subset

    @property
    def identity(self) -> str:
        """A hash of the input files, which another tokenizer or sequence length leaves as it is."""
        return str(self.part.rows.notes["source"] or self.part.rows.digest)


@dataclass(frozen=True)
class Mixture:
    """Its length and `read` are those of the sources in a row. `draw` gives the order of training."""

    sources: Sequence[Source]

    def __len__(self) -> int:
        return sum(len(source.part) for source in self.sources)

    def read(self, indices: Sequence[int]) -> list[Arrays]:
        return read_in_a_row([source.part for source in self.sources], indices)

    def start(self, sample: int, seed: int) -> Position:
        """The position of a run that begins to draw from each source at this sample."""
        cursors = []
        for source in self.sources:
            size = len(source.part)
            cursors.append(Cursor(source.identity, source.name, str(source.share), size, json.dumps([seed, size])))
        return Position(sample, cursors, [], {})

    def draw(self, position: Position, samples: Sequence[int], seed: int) -> list[RowId]:
        """The rows of these samples. Each source goes through its own epochs, in a new order for each."""
        places = [position.locate(sample) for sample in samples]
        drawn = {}
        for source in self.sources:
            numbers = [number for identity, number in places if identity == source.identity]
            drawn[source.identity] = iter(source.part.locate(in_epochs(numbers, len(source.part), seed)))
        return [next(drawn[identity]) for identity, _ in places]


def read_in_a_row(parts: Sequence[Subset], indices: Sequence[int]) -> list[Arrays]:
    """The examples at these indices of the parts' concatenation."""
    starts = np.cumsum([0, *map(len, parts)])
    numbers = np.searchsorted(starts, indices, side="right") - 1
    return [parts[number].read([index - starts[number]])[0] for number, index in zip(numbers, indices, strict=True)]
