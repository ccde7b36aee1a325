"""Maps sample indices to tokens, for one split of one source. Every epoch has its own shuffle."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import groupby, islice
from typing import NamedTuple

import numpy as np

from megalm.data.datafile import StoredArray
from megalm.data.pretraining.indexed import chunks
from megalm.data.pretraining.masks import Row
from megalm.data.pretraining.mds import Mds
from megalm.data.pretraining.sources import MIN_CACHED_DOCUMENTS, DataSource, Documents
from megalm.data.shuffle import Key, Shuffle
from megalm.errors import UserError

BLOCK = 16  # Documents for each entry of an epoch's index.
# Samples are shuffled within windows of about this many tokens. A given fraction of an epoch therefore covers nearly
# the same documents at any sequence length, and a run that changes --seq-length need not restart the epoch.
SHUFFLE_WINDOW = 1 << 30


class Excerpt(NamedTuple):
    """The tokens that one document or row gives to a sample."""

    place: str  # Which document or row it is, in words.
    tokens: np.ndarray


Pieces = list[tuple[int, slice]]  # A sample, as the part that it takes from each numbered document.


class PackedSamples:
    """As in Megatron's GPTDataset: shuffle the documents, concatenate them, cut samples, and shuffle the samples."""

    def __init__(self, source: Documents, numbers: range, seq_length: int, key: Key) -> None:
        self.source = source
        self.numbers = numbers  # The split's documents.
        self.seq_length = seq_length
        self.key = key
        self.size = max(source.token_count(numbers) - 1, 0) // seq_length
        self._window = -(-self.size // max(self.size * seq_length // SHUFFLE_WINDOW, 1))
        self._shuffle = lru_cache(4)(Shuffle)
        self._epoch_index = lru_cache(2)(self._load_epoch_index)

    def read(self, indices: Sequence[int]) -> list[Row]:
        samples = self._pieces(indices)
        tokens = iter(self.source.read([piece for pieces in samples for piece in pieces]))
        return [Row(np.concatenate(list(islice(tokens, len(pieces))), dtype=np.int64)) for pieces in samples]

    def excerpts(self, index: int) -> list[Excerpt]:
        (pieces,) = self._pieces([index])
        return [
            Excerpt(f"{self.source.place_of(number)}, from its token {part.start}", tokens)
            for (number, part), tokens in zip(pieces, self.source.read(pieces), strict=True)
        ]

    def _pieces(self, indices: Sequence[int]) -> list[Pieces]:
        found = []
        for (epoch, window), group in groupby(indices, lambda i: (i // self.size, i % self.size // self._window)):
            first = window * self._window
            shuffle = self._shuffle(min(self._window, self.size - first), (*self.key, "samples", epoch, window))
            samples = first + shuffle[np.array([index % self.size - first for index in group])]
            found += self._cut(epoch, samples * self.seq_length)
        return found

    def _documents(self, epoch: int, slots: np.ndarray) -> np.ndarray:
        return self.numbers.start + self._shuffle(len(self.numbers), (*self.key, "documents", epoch))[slots]

    def _load_epoch_index(self, epoch: int) -> np.ndarray | StoredArray:
        """The token offset of each block of the epoch's shuffled documents, followed by the total."""

        def build() -> Iterator[np.ndarray]:
            self.source.verify()
            sums = np.zeros(1, np.int64)
            yield sums
            for part in chunks(len(self.numbers), BLOCK << 11):
                shuffled = self.source.lengths[self._documents(epoch, np.arange(part.start, part.stop))]
                blocks = np.add.reduceat(shuffled, np.arange(0, len(shuffled), BLOCK), dtype=np.int64)
                sums = sums[-1] + np.cumsum(blocks)
                yield sums
            self.source.check_indices()

        if len(self.numbers) < MIN_CACHED_DOCUMENTS and not (self.source.cache.chosen and epoch == 0):
            return np.concatenate(list(build()))
        key = (self.source.cache_key, self.numbers.start, self.numbers.stop, *self.key, epoch)
        return self.source.cache.array("epoch", key, "<i8", build)

    def _cut(self, epoch: int, starts: np.ndarray) -> list[Pieces]:
        """The seq_length + 1 tokens from each of `starts`, which are offsets into the concatenated documents."""
        block_offsets = np.asarray(self._epoch_index(epoch))
        count = len(self.numbers)
        edges = np.stack([starts, starts + self.seq_length], axis=1)
        reached = (block_offsets.searchsorted(edges, "right") - 1).tolist()
        blocks = np.array(sorted({block for first, last in reached for block in range(first, last + 1)}))
        slots = blocks[:, None] * BLOCK + np.arange(BLOCK)
        documents = self._documents(epoch, np.minimum(slots, count - 1))
        lengths = self.source.lengths[documents] * (slots < count)
        ends = block_offsets[blocks, None] + lengths.cumsum(axis=1, dtype=np.int64)
        if (ends[:, -1] != block_offsets[blocks + 1]).any():
            self.source.check_indices()
            raise UserError(f"{self.source.name} has changed since it was indexed. Copy or preprocess it again.")

        numbers, begins, sizes = (array.ravel().tolist() for array in (documents, ends - lengths, lengths))
        return [
            [
                (numbers[slot], slice(max(start - begins[slot], 0), start + self.seq_length + 1 - begins[slot]))
                for slot in range(first, last + 1)
                if sizes[slot]
            ]
            for start, (first, last) in zip(starts.tolist(), ends.ravel().searchsorted(edges, "right"), strict=True)
        ]


class RowSamples:
    """Each row of an MDS folder is one sample."""

    def __init__(self, source: Mds, numbers: range, key: Key) -> None:
        self.source = source
        self.numbers = numbers  # The split's rows.
        self.key = key
        self.size = len(numbers)
        self._shuffle = lru_cache(2)(Shuffle)

    def read(self, indices: Sequence[int]) -> list[Row]:
        return self.source.read(self._rows(indices))

    def excerpts(self, index: int) -> list[Excerpt]:
        (number,) = self._rows([index])
        return [Excerpt(f"row {number}", self.source[number].tokens)]

    def _rows(self, indices: Sequence[int]) -> list[int]:
        numbers = []
        for epoch, group in groupby(indices, lambda index: index // self.size):
            order = self._shuffle(self.size, (*self.key, "rows", epoch))[np.array([i % self.size for i in group])]
            numbers += [self.numbers[number] for number in order.tolist()]
        return numbers


Samples = PackedSamples | RowSamples


def samples_of(source: DataSource, numbers: range, length: int, key: Key) -> Samples:
    return RowSamples(source, numbers, key) if isinstance(source, Mds) else PackedSamples(source, numbers, length, key)
