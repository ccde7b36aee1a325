"""CSV and TSV with a header row, as spreadsheets and libraries write them."""

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TextIO

from megalm.config.data import ReadFlags
from megalm.data.readers.row import BadRow, Row, missing_keys, too_large
from megalm.data.readers.streams import BAD_ENCODING, is_unicode, lines_of
from megalm.errors import UserError

DELIMITERS = ",\t;|"
TITLE_LINES = 10  # How far down a header is looked for.
EXCEL_HINT = re.compile(r'"?sep=(.)"?\s*')


@dataclass(frozen=True)
class Header:
    line: int
    delimiter: str
    names: list[str]
    spaced: bool  # Typed as `a, b, c`, so the space after a delimiter is no part of a cell.

    @property
    def filled(self) -> int:
        return sum(map(bool, self.names))


def find_header(head: str, keys: Sequence[str], delimiters: str = DELIMITERS) -> Header | None:
    """The first line that has every key as a cell, or else the first with any cell. Ties go to the first delimiter."""
    lines = head.split("\n")[:TITLE_LINES]
    hint = EXCEL_HINT.fullmatch(lines[0])
    headers: list[Header] = []
    for number, line in list(enumerate(lines, 1))[bool(hint) :]:
        marks = hint[1] if hint else delimiters
        splits = [Header(number, mark, _names(line, mark, keys), f"{mark} " in line) for mark in marks]
        header = max(splits, key=lambda header: (set(keys) <= set(header.names), len(header.names)))
        # Titles above a header are narrower than it. A record that happens to hold a key's name is not wider.
        if header.filled > (headers[-1].filled if headers else 0):
            headers.append(header)
    return next((header for header in headers if set(keys) <= set(header.names)), headers[0] if headers else None)


def _names(line: str, delimiter: str, keys: Sequence[str]) -> list[str]:
    names = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
    spellings = {key.casefold(): key for key in keys if key not in names}  # A typed header may say "Text".
    return [spellings.get(name.casefold(), name) for name in names]


def csv_rows(
    text: TextIO, name: str, flags: ReadFlags, keys: Sequence[str], *, header: Header | None
) -> Iterator[Row | BadRow]:
    if header is None:
        return
    names = header.names
    if not all(map(is_unicode, names)):
        raise UserError(f"{name}, line {header.line}: {BAD_ENCODING}.")
    if not set(keys) <= set(names):
        raise UserError(f"{name}, line {header.line}: {missing_keys(keys, names)}. This line was read as the header.")
    if repeated := [key for key in keys if names.count(key) > 1]:
        raise UserError(f"{name}, line {header.line}: two columns are named {repeated[0]!r}. Rename one.")
    width = max(index for index, column in enumerate(names) if column) + 1
    for line, cells in _records(text, name, flags, header):
        if isinstance(cells, str):
            yield BadRow(f"{name}, line {line}", cells)
        elif not any(cells) or (len(cells) == 1 < width and cells[0].isspace()):
            continue
        elif not all(map(is_unicode, cells)):
            yield BadRow(f"{name}, line {line}", BAD_ENCODING)
        elif len(cells) < width or any(cells[len(names) :]):
            problem = (
                f"the header has {width} cells and this row {len(cells)}. One with {header.delimiter!r} or a newline"
            )
            yield BadRow(f"{name}, line {line}", f"{problem} must be in double quotes")
        else:
            yield Row({column: cell for column, cell in zip(names, cells, strict=False) if column}, name, line)


def _records(text: TextIO, name: str, flags: ReadFlags, header: Header) -> Iterator[tuple[int, list[str] | str]]:
    """Each record's first line, and its cells or what is wrong with it."""
    first, last, size = header.line + 1, header.line, 0

    def lines() -> Iterator[str]:
        nonlocal last, size
        for last, line in lines_of(text, flags.record_limit):
            if last <= header.line:
                continue
            size += len(line or "")
            if line is None or size > flags.record_limit:  # Never skipped: where it ends cannot be told.
                raise UserError(f"{name}, line {first}: {too_large(flags)}, or close its quote.")
            yield line

    csv.field_size_limit(2**31 - 1)  # Its default refuses a long article.
    quote = None if flags.input_format == "tsv-unquoted" else '"'
    reader = csv.reader(
        lines(), delimiter=header.delimiter, quotechar=quote, skipinitialspace=header.spaced, strict=True
    )
    advice = ". If quotes in this file are plain text, give --input-format tsv-unquoted" * (header.delimiter == "\t")
    while True:
        try:
            yield first, next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            problem = f"a quote is not closed where its cell ends ({error}, line {last}){advice}"
            if last > first:  # Skipping it would drop the good records that it swallowed, uncounted.
                raise UserError(f"{name}, line {first}: {problem}.") from None
            yield first, problem
        first, size = last + 1, 0
