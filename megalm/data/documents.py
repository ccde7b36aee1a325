"""One or more .bin/.idx pairs, read as one list of documents."""

import hashlib
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np

from megalm.data.cache import Cache
from megalm.data.indexed import Indexed, chunks
from megalm.data.record import Record

CACHED_FROM = 1 << 16  # Tables for fewer documents are built in milliseconds.


class Documents:
    """As in Megatron's GPT training, each stored sequence counts as a document."""

    def __init__(self, name: str, files: Sequence[Indexed], record: Record | None, cache: Cache) -> None:
        self.name, self.files, self.record, self.cache = name, files, record, cache
        self.fingerprint = _digest([file.fingerprint for file in files])
        # The fingerprint samples the content, so tables also depend on when the files were written.
        self.edition = _digest([(file.fingerprint, file.modified) for file in files])
        self._firsts = [0, *accumulate(file.count for file in files)]
        self._first_tokens = [0, *accumulate(file.token_count for file in files)]
        self.count = self._firsts[-1]
        self._joined: np.ndarray | None = None
        self._verified = False

    def __getitem__(self, number: int) -> np.ndarray:
        part = bisect_right(self._firsts, number) - 1
        return self.files[part][number - self._firsts[part]]

    @property
    def lengths(self) -> np.ndarray:
        if len(self.files) == 1:
            return self.files[0].lengths
        if self._joined is None:
            keep = self.cache.chosen or self.count >= CACHED_FROM
            self._joined = self.cache.table("lengths", (self.edition,), "<i4", self.length_chunks, keep)
        return self._joined

    def length_chunks(self) -> Iterator[np.ndarray]:
        self.verify()
        return (file.lengths[part] for file in self.files for part in chunks(file.count))

    def token_count(self, numbers: range) -> int:
        return self._tokens_before(numbers.stop) - self._tokens_before(numbers.start)

    def verify(self) -> None:
        if not self._verified:
            for file in self.files:
                file.verify()
            self._verified = True

    def _tokens_before(self, number: int) -> int:
        if number == self.count:
            return self._first_tokens[-1]
        part = bisect_right(self._firsts, number) - 1
        return self._first_tokens[part] + self.files[part].span(number - self._firsts[part])[0]


def _digest(parts: Sequence[object]) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]
