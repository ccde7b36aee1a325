"""The endless sequence of samples that one split of one source gives: epoch after epoch, each shuffled anew."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import groupby

import numpy as np

from megalm.data.pretraining.indexed import chunks
from megalm.data.pretraining.masks import Row
from megalm.data.pretraining.mds import Mds
from megalm.data.pretraining.sources import CACHED_FROM, Documents
from megalm.data.shuffle import Key, Shuffle
from megalm.errors import UserError

BLOCK = 16  # documents for each entry of an epoch's table
# Samples are shuffled within stretches of about this many tokens. So the same share of an epoch covers nearly the
# same documents at any sequence length, and a run that changes length need not start the epoch again.
STRETCH = 1 << 30


class CutSamples:
    """An epoch joins the shuffled documents; its sample j is tokens j * S to j * S + S, and these are shuffled too."""

    def __init__(self, source: Documents, numbers: range, seq_length: int, key: Key) -> None:
        self.source, self.numbers, self.seq_length, self.key = source, numbers, seq_length, key
        self.size = max(source.token_count(numbers) - 1, 0) // seq_length
        self._stretch = -(-self.size // max(self.size * seq_length // STRETCH, 1))
        self._shuffle = lru_cache(4)(Shuffle)
        self._table = lru_cache(2)(self._load_table)

    def read(self, indices: Sequence[int]) -> list[Row]:
        rows = []
        for (epoch, stretch), group in groupby(indices, lambda i: (i // self.size, i % self.size // self._stretch)):
            first = stretch * self._stretch
            shuffle = self._shuffle(min(self._stretch, self.size - first), (*self.key, "samples", epoch, stretch))
            samples = first + shuffle[np.array([index % self.size - first for index in group])]
            rows += self._cut(epoch, samples * self.seq_length)
        return rows

    def _documents(self, epoch: int, places: np.ndarray) -> np.ndarray:
        return self.numbers.start + self._shuffle(len(self.numbers), (*self.key, "documents", epoch))[places]

    def _load_table(self, epoch: int) -> np.ndarray:
        """The number of tokens before each block of the epoch's documents, closed by the total."""

        def build() -> Iterator[np.ndarray]:
            self.source.verify()
            lengths, sums = self.source.lengths, np.zeros(1, np.int64)
            yield sums
            for part in chunks(len(self.numbers), BLOCK << 11):
                shuffled = lengths[self._documents(epoch, np.arange(part.start, part.stop))]
                blocks = np.add.reduceat(shuffled, np.arange(0, len(shuffled), BLOCK), dtype=np.int64)
                sums = sums[-1] + np.cumsum(blocks)
                yield sums

        cache, numbers = self.source.cache, self.numbers
        keep = len(numbers) >= CACHED_FROM or (cache.chosen and epoch == 0)
        key = (self.source.edition, numbers.start, numbers.stop, *self.key, epoch)
        return cache.table("epoch", key, "<i8", build, keep)

    def _cut(self, epoch: int, starts: np.ndarray) -> list[Row]:
        table, count = self._table(epoch), len(self.numbers)
        edges = np.stack([starts, starts + self.seq_length], axis=1)
        reached = (table.searchsorted(edges, "right") - 1).tolist()
        blocks = np.array(sorted({block for first, last in reached for block in range(first, last + 1)}))
        places = blocks[:, None] * BLOCK + np.arange(BLOCK)
        documents = self._documents(epoch, np.minimum(places, count - 1))
        lengths = self.source.lengths[documents] * (places < count)
        ends = table[blocks, None] + lengths.cumsum(axis=1, dtype=np.int64)
        if (ends[:, -1] != table[blocks + 1]).any():
            raise UserError(f"{self.source.name} has changed since it was indexed. Copy or preprocess it again.")

        numbers, begins, sizes = (array.ravel().tolist() for array in (documents, ends - lengths, lengths))
        rows = []
        for start, (first, last) in zip(starts.tolist(), ends.ravel().searchsorted(edges, "right"), strict=True):
            stop = start + self.seq_length + 1
            pieces = [
                self.source[numbers[place]][max(start - begins[place], 0) : stop - begins[place]]
                for place in range(first, last + 1)
                if sizes[place]
            ]
            rows.append(Row(np.concatenate(pieces, dtype=np.int64)))
        return rows


class RowSamples:
    """Each row of an MDS folder is one sample."""

    def __init__(self, source: Mds, numbers: range, key: Key) -> None:
        self.source, self.numbers, self.key, self.size = source, numbers, key, len(numbers)
        self._shuffle = lru_cache(2)(Shuffle)

    def read(self, indices: Sequence[int]) -> list[Row]:
        rows = []
        for epoch, group in groupby(indices, lambda index: index // self.size):
            order = self._shuffle(self.size, (*self.key, "rows", epoch))[np.array([i % self.size for i in group])]
            rows += [self.source[self.numbers[number]] for number in order.tolist()]
        return rows


Samples = CutSamples | RowSamples


def samples_of(source: Documents | Mds, numbers: range, seq_length: int, key: Key) -> Samples:
    return RowSamples(source, numbers, key) if isinstance(source, Mds) else CutSamples(source, numbers, seq_length, key)
