"""Exact counts for a whole source, which also check all of its index or shards."""

from dataclasses import dataclass, field

import numpy as np

from megalm.data.mds import Mds
from megalm.data.sources import DataSource

EDGES = 2 ** np.arange(33, dtype=np.int64)


@dataclass
class Census:
    # Entry k counts the documents whose length has k binary digits.
    histogram: np.ndarray = field(default_factory=lambda: np.zeros(len(EDGES) + 1, np.int64))
    tokens: int = 0
    longest: int = 0
    longest_row: int = 0
    cut: int = 0  # tokens of MDS rows beyond the sequence length
    masked: int = 0  # tokens that an MDS mask leaves unscored

    @property
    def documents(self) -> int:
        return int(self.histogram.sum())

    def add(self, lengths: np.ndarray) -> None:
        self.histogram += np.bincount(EDGES.searchsorted(lengths, "right"), minlength=len(self.histogram))
        self.tokens += int(lengths.sum(dtype=np.int64))
        self.longest = max(self.longest, int(lengths.max(initial=0)))


def take_census(source: DataSource, seq_length: int | None) -> Census:
    census = Census()
    if not isinstance(source, Mds):
        for lengths in source.length_chunks():
            census.add(lengths)
        return census
    for row in source.scan():
        census.add(np.array([len(row.tokens)]) if row.ends is None else np.diff(row.ends, prepend=0))
        census.longest_row = max(census.longest_row, len(row.tokens))
        census.cut += max(len(row.tokens) - seq_length - 1, 0) if seq_length else 0
        census.masked += 0 if row.mask is None else int((row.mask == 0).sum())
    return census
