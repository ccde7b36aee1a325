"""Finds and opens the data sets that the data flags name. Only headers are read."""

import glob
import hashlib
import os
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from itertools import accumulate
from pathlib import Path

import numpy as np

from megalm.config.data import SPLITS, DataFlags, split_shares, weighted_paths
from megalm.config.flags import flag_name
from megalm.data.cache import Cache, open_cache
from megalm.data.datafile import Opener, StoredArray, changed_error, recent_files, unchanged
from megalm.data.pretraining.indexed import Indexed, chunks, open_indexed
from megalm.data.pretraining.mds import Mds
from megalm.data.pretraining.record import Record, read_record
from megalm.errors import UserError

MIN_CACHED_DOCUMENTS = 1 << 16  # An index of fewer documents is built in milliseconds.
PAIR = (".bin", ".idx")
Fingerprints = dict[str, str]  # Each source's fingerprint, by the source's name.


class Documents:
    """One or more .bin/.idx pairs as one list. As in Megatron's GPT training, each stored sequence is a document."""

    def __init__(self, name: str, files: Sequence[Indexed], record: Record | None, cache: Cache) -> None:
        self.name = name
        self.files = files
        self.record = record
        self.cache = cache
        self.fingerprint = _digest([file.fingerprint for file in files])
        # The fingerprint samples the content, so cached indices also depend on the modification times.
        self.cache_key = _digest([(file.fingerprint, file.idx.stamp.mtime_ns) for file in files])
        self._first_documents = [0, *accumulate(file.count for file in files)]
        self._first_tokens = [0, *accumulate(file.token_count for file in files)]
        self.count = self._first_documents[-1]
        self._verified = False

    def read(self, pieces: Sequence[tuple[int, slice]]) -> list[np.ndarray]:
        """The given part of each numbered document. Each file that is touched is checked once."""
        located = [(*self._locate(number), part) for number, part in pieces]
        pairs = (self.files[index] for index in {index for index, _, _ in located})
        with unchanged(file for pair in pairs for file in (pair.bin, pair.idx)):
            return [self.files[index].read(number, part) for index, number, part in located]

    def place_of(self, number: int) -> str:
        """A document's number, counted from 0 in its own file."""
        index, in_file = self._locate(number)
        return f"document {in_file}" + (f" of {self.files[index].bin.path}" if len(self.files) > 1 else "")

    @cached_property
    def lengths(self) -> np.ndarray | StoredArray:
        large = self.count >= MIN_CACHED_DOCUMENTS
        if len(self.files) == 1 and large:
            return self.files[0].lengths
        if len(self.files) > 1 and (large or self.cache.chosen):
            return self.cache.array("lengths", (self.cache_key,), "<i4", self.length_chunks)
        return np.concatenate(list(self.length_chunks()))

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

    def check_indices(self) -> None:
        for file in self.files:
            file.idx.check()

    def _tokens_before(self, number: int) -> int:
        if number == self.count:
            return self._first_tokens[-1]
        index, number = self._locate(number)
        with unchanged([self.files[index].idx]):
            return self._first_tokens[index] + self.files[index].span(number)[0]

    def _locate(self, number: int) -> tuple[int, int]:
        """The index of a document's file, and the document's number in that file."""
        index = bisect_right(self._first_documents, number) - 1
        return index, number - self._first_documents[index]


def _digest(parts: Sequence[object]) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


DataSource = Documents | Mds


@dataclass(frozen=True)
class WeightedSource:
    """The documents or rows that one source gives to one split."""

    source: DataSource
    numbers: range
    weight: Fraction | None
    pooled: bool = True  # False for a held-out set beside --split's own, which has no part in the split's mean loss.


@dataclass(frozen=True)
class Sources:
    parts: dict[str, list[WeightedSource]]  # Each split's sources.
    record: Record | None  # The sources' common tokenizer record, if any source has one.

    @property
    def fingerprints(self) -> Fingerprints:
        return {part.source.name: part.source.fingerprint for parts in self.parts.values() for part in parts}

    def check_unchanged(self, earlier: Fingerprints) -> None:
        """Refuses sources that were replaced after the launcher had validated them."""
        for name, fingerprint in self.fingerprints.items():
            if earlier.get(name, fingerprint) != fingerprint:
                raise changed_error(name)


def open_sources(data: DataFlags) -> Sources:
    if not (data.data_path or data.train_data_path):
        raise UserError("there is no data to train on. Give --data-path, such as the prefix that preprocess printed.")
    cache = open_cache(data.data_cache_path)
    opener = recent_files()

    def opened(name: str) -> list[tuple[Fraction | None, DataSource]]:
        paths = weighted_paths(getattr(data, name), flag_name(name))
        return [(weight, open_data_source(path, cache, opener)) for weight, path in paths]

    parts: dict[str, list[WeightedSource]] = {}
    divided = opened("data_path")
    shares = split_shares(data)
    for index, split in enumerate(SPLITS):
        low, high = sum(shares[:index]), sum(shares[: index + 1])
        shared = [(source, range(round(low * source.count), round(high * source.count)), w) for w, source in divided]
        added = opened(f"{split}_data_path")
        is_divided = any(numbers for _, numbers, _ in shared)
        parts[split] = [WeightedSource(*fields) for fields in shared if is_divided or not added]
        parts[split] += [WeightedSource(source, range(source.count), w, not is_divided) for w, source in added]
    records = ((part.source.name, part.source.record) for split in SPLITS for part in parts[split])
    return Sources(parts, common_record(records))


def open_data_source(path: str, cache: Cache, opener: Opener) -> DataSource:
    folder = Path(os.path.expanduser(path))
    if (folder / "index.json").is_file() and not os.path.isfile(f"{folder}.idx"):
        return Mds(path, folder, cache, opener)
    prefixes = find_prefixes(path)
    files = [open_indexed(prefix, opener) for prefix in prefixes]
    return Documents(path, files, common_record((prefix, read_record(prefix)) for prefix in prefixes), cache)


def find_prefixes(given: str) -> list[str]:
    """The .bin/.idx prefixes that a prefix, one of its two files, a folder or a glob stands for, sorted."""
    path = os.path.expanduser(given)
    if any(os.path.isfile(path + suffix) for suffix in PAIR):
        return [path]
    if os.path.isfile(path):
        files = [path]
    elif os.path.isdir(path):
        files = glob.glob(os.path.join(glob.escape(path), "*"))
    else:
        files = [file for suffix in ("", *PAIR) for file in glob.glob(path + suffix, recursive=True)]
    # A lone .bin or .idx is included, so that opening it reports the missing file.
    prefixes = sorted({file[: -len(".idx")] for file in files if file.endswith(PAIR)})
    if not prefixes:
        raise UserError(_no_data_message(given, path, files))
    return prefixes


def common_record(records: Iterable[tuple[str, Record | None]]) -> Record | None:
    """Checks that the named data sets share a tokenizer, and returns its record. Those without one are not checked."""
    known = [(name, record) for name, record in records if record is not None]
    for name, record in known:
        if record.fingerprint != known[0][1].fingerprint:
            raise UserError(f"{known[0][0]} and {name} were made with different tokenizers. Preprocess both with one.")
    with_files = (record for _, record in known if record.tokenizer_folder and record.tokenizer_folder.is_dir())
    return next(with_files, known[0][1] if known else None)


def _no_data_message(given: str, path: str, files: list[str]) -> str:
    if os.path.isfile(path):
        return f"{given} is not tokenized data. Run `megalm preprocess` on text, and give the prefix that it prints."
    if os.path.isfile(os.path.join(path, "index.json")):
        return f"{given} is an MDS folder, and .bin/.idx data is needed here."
    inside = [file for file in sorted(files) if os.path.isfile(os.path.join(file, "index.json"))]
    if inside:
        return f"{given} holds or matches MDS folders. Give each as a source of its own, such as {inside[0]}."
    near = sorted(glob.glob(glob.escape(path) + "*.idx")) or sorted(glob.glob(glob.escape(path) + "/*/*.idx"))
    if near:
        return f"there is no data at {given}. Did you mean {near[0][: -len('.idx')]}?"
    if os.path.isdir(path):
        return f"the folder {given} holds neither .bin/.idx files nor an MDS index.json."
    hint = " Give each weight and path as a word, or a YAML list item, of its own." if " " in given else ""
    return f"there is no data at {given}. Give a .bin/.idx prefix, a folder or glob of those, or an MDS folder.{hint}"
