"""The way in: rows from any input."""

import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import BinaryIO

from megalm.config.data import ReadFlags
from megalm.data.readers.formats import HEAD_BYTES, rows_of_text
from megalm.data.readers.inputs import Input, list_inputs
from megalm.data.readers.json import kind_of
from megalm.data.readers.row import BadRow, Row, missing_keys, too_large
from megalm.data.readers.streams import Chunks, chunks_of, decompressed, is_unicode, peek
from megalm.data.readers.tables import hub_rows, is_table, table_rows
from megalm.errors import UserError

EXAMPLES = 3


def read_rows(names: Sequence[str], flags: ReadFlags | None = None, keys: Sequence[str] = ()) -> Iterator[Row]:
    """Whole rows of files, folders, globs and data sets, in order. Each has all of `keys`.

    To learn how many rows --skip-bad-lines dropped, or to reject more, use a `Reader`.
    """
    reader = Reader(flags or ReadFlags(), keys)
    for source in list_inputs(names, reader.flags):
        yield from reader.rows(source)


@dataclass
class Reader:
    """Reads inputs, and counts the bad rows that it skips."""

    flags: ReadFlags
    keys: Sequence[str] = ()
    on_bytes: Callable[[int], object] = lambda count: None  # Told of progress through the files as stored.
    skipped: int = 0
    examples: list[str] = field(default_factory=list)

    def rows(self, source: Input, only_keys: bool = False) -> Iterator[Row]:
        """With `only_keys`, a table's other columns are not even read."""
        wanted = set(self.keys)
        for row in hub_rows(source.name, self.flags) if source.on_hub else self._file_rows(source.name, only_keys):
            if isinstance(row, BadRow):
                self.reject(row)
            elif not wanted <= row.fields.keys():
                self.reject(BadRow(row.where, missing_keys(self.keys, row.fields)))
            elif row.unit == "row" and _size(row) > self.flags.record_limit:  # Text is measured while it is read.
                self.reject(BadRow(row.where, too_large(self.flags)))
            else:
                yield row

    def texts(self, source: Input) -> Iterator[list[str]]:
        """Each row's text under each key. Null is empty text."""
        for row in self.rows(source, only_keys=True):
            try:
                texts = [_text(row.fields[key], key) for key in self.keys]
            except ValueError as error:
                self.reject(BadRow(row.where, str(error)))
            else:
                yield texts

    def reject(self, row: BadRow) -> None:
        if not self.flags.skip_bad_lines:
            raise UserError(f"{row}. To count such records and go on, give --skip-bad-lines.")
        self.skipped += 1
        if len(self.examples) < EXAMPLES:
            self.examples.append(str(row))

    def _file_rows(self, name: str, only_keys: bool) -> Iterator[Row | BadRow]:
        with ExitStack() as stack:
            try:
                file: BinaryIO = stack.enter_context(open(name, "rb"))
            except OSError as error:
                raise UserError(f"cannot read {name}: {error.strerror}.") from None
            if file.seekable():
                in_place = is_table(file.read(8))
                file.seek(0)
                if in_place:
                    yield from self._followed(table_rows(file, name, self.keys, only_keys), file)
                    return
            head, chunks = peek(decompressed(self._counted(chunks_of(file)), name), HEAD_BYTES)
            if is_table(head):  # Parquet's index is at its end.
                file = stack.enter_context(tempfile.TemporaryFile())
                file.writelines(chunks)
                file.seek(0)
                yield from table_rows(file, name, self.keys, only_keys)
            else:
                yield from rows_of_text(head, chunks, name, self.flags, self.keys)

    def _counted(self, chunks: Chunks) -> Chunks:
        for chunk in chunks:
            self.on_bytes(len(chunk))
            yield chunk

    def _followed(self, rows: Iterator[Row | BadRow], file: BinaryIO) -> Iterator[Row | BadRow]:
        reached = 0
        for number, row in enumerate(rows):
            if number % 1024 == 0 and file.tell() > reached:
                self.on_bytes(file.tell() - reached)
                reached = file.tell()
            yield row
        self.on_bytes(file.seek(0, 2) - reached)


def _size(row: Row) -> int:
    return sum(len(value) for value in row.fields.values() if isinstance(value, str | bytes))


def _text(value: object, key: str) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):  # pandas writes missing text as NaN.
        return ""
    if isinstance(value, bytes):
        value = value.decode(errors="surrogateescape")
    if not isinstance(value, str):
        raise ValueError(f"{key!r} holds {kind_of(value)}, not text")
    if not is_unicode(value):
        raise ValueError(f"{key!r} is not valid Unicode: it has half of a surrogate pair, or bytes that are not UTF-8")
    return value
