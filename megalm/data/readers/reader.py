"""The readers' entry point: yields the rows of any input, and counts or refuses bad rows."""

import math
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import BinaryIO

from megalm.config.data import ReadFlags
from megalm.data.datafile import Stamp
from megalm.data.readers.formats import text_file_rows
from megalm.data.readers.inputs import Input, list_inputs
from megalm.data.readers.json import kind_of
from megalm.data.readers.row import BadRow, Row, Rows, missing_keys, too_large
from megalm.data.readers.streams import decompressed, is_unicode
from megalm.data.readers.tables import hub_rows, is_table, table_rows
from megalm.errors import UserError
from megalm.files import TEMPORARY_ADVICE, explaining_full_disk

MAX_EXAMPLES = 3  # The number of skipped rows that are shown to the user.
SKIP_ADVICE = " To count such records and go on, give --skip-bad-lines."


def read_rows(names: Sequence[str], flags: ReadFlags | None = None, keys: Sequence[str] = ()) -> Iterator[Row]:
    """The rows of files, folders, globs and data sets, in order. Every row has all of `keys`."""
    reader = Reader(flags or ReadFlags(), keys)
    for source in list_inputs(names, reader.flags):
        yield from reader.rows(source)


@dataclass
class Reader:
    """Reads inputs, and counts the bad rows that it skips."""

    flags: ReadFlags
    keys: Sequence[str] = ()
    on_bytes: Callable[[int], object] = lambda count: None  # Progress callback, in bytes before decompression.
    skipped: int = 0
    examples: list[str] = field(default_factory=list)

    def rows(self, source: Input, only_keys: bool = False) -> Iterator[Row]:
        """The rows that have every key. With `only_keys`, the other columns of Parquet and Arrow are not read."""
        wanted = set(self.keys)
        for row in hub_rows(source) if source.on_hub else self._file_rows(source.name, only_keys):
            if isinstance(row, BadRow):
                self.reject(row)
            elif not wanted <= row.fields.keys():
                self.reject(BadRow(row.where, missing_keys(self.keys, row.fields)))
            elif row.unit == "row" and _size(row) > self.flags.record_limit:  # Text readers check sizes themselves.
                self.reject(BadRow(row.where, too_large(self.flags)))
            else:
                yield row

    def texts(self, source: Input) -> Iterator[list[str]]:
        """For each row, the text of each key. A null becomes an empty string."""
        for row in self.rows(source, only_keys=True):
            try:
                texts = [_text(row.fields[key], key) for key in self.keys]
            except ValueError as error:
                self.reject(BadRow(row.where, str(error)))
            else:
                yield texts

    def reject(self, row: BadRow) -> None:
        if not self.flags.skip_bad_lines:
            raise UserError(f"{row}.{SKIP_ADVICE}")
        self.skipped += 1
        if len(self.examples) < MAX_EXAMPLES:
            self.examples.append(str(row))

    def _file_rows(self, name: str, only_keys: bool) -> Rows:
        try:
            file = open(name, "rb")  # noqa: SIM115
        except OSError as error:
            raise UserError(f"cannot read {name}: {error.strerror}.") from None
        with file, _not_rewritten(file, name):
            if file.seekable() and is_table(file.peek()):
                yield from self._with_progress(table_rows(file, name, self.keys, only_keys), file)
            elif not is_table((stream := decompressed(file, name, self.on_bytes)).peek()):
                yield from text_file_rows(stream, name, self.flags, self.keys)
            else:
                # Parquet's footer is read first, which needs a seekable file.
                where = f"a copy of {name} in {tempfile.gettempdir()}"
                with explaining_full_disk(where, TEMPORARY_ADVICE), tempfile.TemporaryFile() as copy:
                    shutil.copyfileobj(stream, copy)
                    copy.flush()
                    yield from table_rows(copy, name, self.keys, only_keys)

    def _with_progress(self, rows: Rows, file: BinaryIO) -> Rows:
        reached = 0
        for number, row in enumerate(rows):
            if number % 1024 == 0 and file.tell() > reached:
                self.on_bytes(file.tell() - reached)
                reached = file.tell()
            yield row
        self.on_bytes(file.seek(0, 2) - reached)


@contextmanager
def _not_rewritten(file: BinaryIO, name: str) -> Iterator[None]:
    """A file that is truncated or overwritten while it is read could otherwise pass for a shorter or a mixed one."""
    before = Stamp.of(file.fileno()) if file.seekable() else None
    yield
    if before and not before.matches(Stamp.of(file.fileno())):
        raise UserError(f"{name} changed while it was being read. Run the command again once it is complete.")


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
