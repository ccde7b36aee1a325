"""The unfinished output: a hidden folder of growing token files, and a journal of the inputs that they hold.

Tokens are written once, and renamed into place at the end, so a terabyte needs no second terabyte.
"""

import errno
import fcntl
import json
import os
import shutil
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, BinaryIO, Self

import numpy as np

from megalm.data.pretraining.indexed import write_index
from megalm.data.pretraining.record import Record, write_record
from megalm.errors import UserError
from megalm.files import fsync

VERSION = 1
LENGTH = np.dtype("<i4")


@dataclass(frozen=True)
class Totals:
    """Counts from the start of the run. The lists have an entry for each key."""

    rows: int
    bad: int
    documents: list[int]
    tokens: list[int]


class Draft:
    """`settings` is whatever decides the bytes, and work done under others is dropped.

    `skipping` decides only which rows are bad, so a change in it keeps the inputs before the first such row.
    """

    def __init__(self, stem: Path, keys: int, dtype: np.dtype, settings: Any, skipping: Any) -> None:
        self.folder = stem.with_name(f".{stem.name}.preprocessing")
        self.dtype, self.skipping, self.finished = dtype, skipping, 0
        self.totals = Totals(0, 0, [0] * keys, [0] * keys)
        self.heading = _line({"version": VERSION, "settings": settings})
        self.folder.mkdir(parents=True, exist_ok=True)
        with ExitStack() as self.files:
            self.journal = self._open("journal")
            try:
                fcntl.lockf(self.journal, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno in (errno.EACCES, errno.EAGAIN):  # Other errors mean a file system without locks.
                    raise UserError(f"another run is writing {stem}. Wait for it, or share work by --shard.") from None
            self.bins = [self._open(f"{key}.tokens") for key in range(keys)]
            self.lengths = [self._open(f"{key}.lengths") for key in range(keys)]
            self.files = self.files.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self.files:
            if not self.finished:
                shutil.rmtree(self.folder, ignore_errors=True)

    def resume(self, identities: Sequence[Any]) -> None:
        """Keeps the first inputs that the journal lists unchanged, and cuts off whatever followed them."""
        self.journal.seek(0)
        heading = self.journal.readline()
        kept = len(heading) if heading == self.heading else 0
        if heading and not kept:
            print("starting afresh: the unfinished run had another tokenizer or other settings", file=sys.stderr)
        for identity, line in zip(identities if kept else (), self.journal, strict=False):
            try:
                entry = json.loads(line)
                totals = Totals(**entry["totals"])
                whole = line.endswith(b"\n") and all(_size(file) >= size for file, size in self._sizes(totals))
                same = entry["input"] == identity and (entry["skipping"] == self.skipping or not totals.bad)
                if identity is None or not (whole and same):
                    break
            except (ValueError, KeyError, TypeError):  # The line that was being written at the kill.
                break
            self.totals, self.finished, kept = totals, self.finished + 1, kept + len(line)
        self.journal.truncate(kept)
        self.journal.seek(kept)
        self.journal.write(b"" if kept else self.heading)
        _flush(self.journal)  # Before the tokens change, so that it never describes others.
        for file, size in self._sizes(self.totals):
            file.truncate(size)

    def append(self, encoded: Sequence[tuple[np.ndarray, np.ndarray]], rows: int, bad: int) -> None:
        """Adds each key's tokens and document lengths; `rows` and `bad` count what they came from."""
        for (tokens, lengths), tokens_file, lengths_file in zip(encoded, self.bins, self.lengths, strict=True):
            tokens_file.write(tokens.data)
            lengths_file.write(lengths.data)
        self.totals = Totals(
            self.totals.rows + rows,
            self.totals.bad + bad,
            [count + len(lengths) for count, (_, lengths) in zip(self.totals.documents, encoded, strict=True)],
            [count + len(tokens) for count, (tokens, _) in zip(self.totals.tokens, encoded, strict=True)],
        )

    def commit(self, finished: Sequence[tuple[Any, Totals]]) -> None:
        """Records whole inputs, each with the totals at its end, once their tokens are on the disk."""
        for file in (*self.bins, *self.lengths):
            _flush(file)
        for identity, totals in finished:
            self.journal.write(_line({"input": identity, "skipping": self.skipping, "totals": asdict(totals)}))
        self.journal.flush()
        self.finished += len(finished)

    def publish(self, prefixes: Sequence[Path], record: Record) -> None:
        """Without its .idx a data set cannot be opened, so an old one goes first and the new one comes last."""
        pairs = [(self.folder / f"{key}.tokens", self.folder / f"{key}.index") for key in range(len(prefixes))]
        for key, (_, index) in enumerate(pairs):
            index.unlink(missing_ok=True)
            write_index(index, self.dtype, np.memmap(self.folder / f"{key}.lengths", LENGTH, "r"))
            fsync(index)
        for prefix, pair in zip(prefixes, pairs, strict=True):
            Path(f"{prefix}.idx").unlink(missing_ok=True)
            write_record(prefix, record, pair)
        for position, suffix in enumerate((".bin", ".idx")):
            for prefix, pair in zip(prefixes, pairs, strict=True):
                pair[position].replace(f"{prefix}{suffix}")
        fsync(self.folder.parent)
        self.discard()

    def discard(self) -> None:
        self.finished = 0

    def _open(self, name: str) -> BinaryIO:
        return self.files.enter_context((self.folder / name).open("a+b"))

    def _sizes(self, totals: Totals) -> list[tuple[BinaryIO, int]]:
        tokens = [count * self.dtype.itemsize for count in totals.tokens]
        lengths = [count * LENGTH.itemsize for count in totals.documents]
        return list(zip(self.bins + self.lengths, tokens + lengths, strict=True))


def _line(entry: Any) -> bytes:
    return json.dumps(entry).encode() + b"\n"


def _size(file: BinaryIO) -> int:
    return os.fstat(file.fileno()).st_size


def _flush(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())
