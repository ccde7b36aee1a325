"""CSV and TSV with a header row, as spreadsheets and libraries write them."""

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import TextIO

from megalm.config.data import ReadFlags
from megalm.data.readers.row import BadRow, Row, Rows, missing_keys, too_large
from megalm.data.readers.streams import BAD_ENCODING, is_unicode, numbered_lines
from megalm.errors import UserError

DELIMITERS = ",\t;|"
TITLE_LINES = 10  # The number of lines that are searched for the header.
EXCEL_SEP_LINE = re.compile(r'"?sep=(.)"?\s*')


@dataclass(frozen=True)
class Header:
    line: int
    delimiter: str
    names: list[str]
    spaced: bool  # The header is written `a, b, c`, so the spaces after a delimiter may not be part of a cell.
    # The spaces before each column's name. A cell keeps any more that it has. Empty if spaces only align the columns.
    margins: tuple[int, ...] = ()

    @property
    def named_columns(self) -> int:
        return sum(map(bool, self.names))


def find_header(head: str, keys: Sequence[str], delimiters: str = DELIMITERS) -> Header | None:
    """The first line that has every key as a cell, or else the first non-empty line. Earlier delimiters win ties."""
    lines = head.split("\n")[:TITLE_LINES]
    sep_line = EXCEL_SEP_LINE.fullmatch(lines[0])
    headers: list[Header] = []
    for number, line in enumerate(lines[1:], 2) if sep_line else enumerate(lines, 1):
        candidates = sep_line[1] if sep_line else delimiters
        parses = [Header(number, sep, _column_names(line, sep, keys), f"{sep} " in line) for sep in candidates]
        header = max(parses, key=lambda header: (set(keys) <= set(header.names), len(header.names)))
        # A header has more cells than any title above it, which rules out a record that contains a key's name.
        if header.named_columns > (headers[-1].named_columns if headers else 0):
            headers.append(header)
    found = next((header for header in headers if set(keys) <= set(header.names)), headers[0] if headers else None)
    return _with_margins(found, lines[found.line - 1 :]) if found and found.spaced else found


def _with_margins(header: Header, lines: Sequence[str]) -> Header:
    """`lines` start with the header's own. Columns are aligned if a name is padded, or second cells line up."""
    margins = tuple(len(cell["spaces"]) for cell in _cells(lines[0], header.delimiter))
    starts = [cell.end("spaces") for line in lines for cell in islice(_cells(line, header.delimiter), 1, 2)]
    is_aligned = max(margins) > 1 or (len(starts) > 2 and len(set(starts)) == 1 and margins[1:2] == (1,))
    return header if is_aligned else replace(header, margins=margins)


def _cells(record: str, delimiter: str, quote: str | None = '"') -> Iterator[re.Match[str]]:
    """Each cell as it is written, with the groups `spaces`, before the cell, and `quoted`, if it is in quotes."""
    separator = re.escape(delimiter)
    quoted = '(?:"[^"]*+")++' if quote else "(?!)"
    return re.finditer(rf"{separator}(?P<spaces> *+)(?P<quoted>{quoted})?[^{separator}]*+", delimiter + record)


def _column_names(line: str, delimiter: str, keys: Sequence[str]) -> list[str]:
    names = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
    spellings = {key.casefold(): key for key in keys if key not in names}  # The column "Text" matches the key "text".
    return [spellings.get(name.casefold(), name) for name in names]


def csv_rows(text: TextIO, name: str, flags: ReadFlags, keys: Sequence[str], header: Header | None) -> Rows:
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
            advice = f"One with {header.delimiter!r} or a newline must be in double quotes"
            yield BadRow(f"{name}, line {line}", f"the header has {width} cells and this row {len(cells)}. {advice}")
        else:
            yield Row({column: cell for column, cell in zip(names, cells, strict=False) if column}, name, line, "csv")


def _records(text: TextIO, name: str, flags: ReadFlags, header: Header) -> Iterator[tuple[int, list[str] | str]]:
    """Each record's first line number, with its cells or the description of a syntax error."""
    first = header.line + 1  # `first`, `last` and `size` describe the record that is being parsed.
    last = size = 0
    written: list[str] = []

    def lines() -> Iterator[str]:
        nonlocal last, size
        for last, line in numbered_lines(text, flags.record_limit):
            if last <= header.line:
                continue
            size += len(line or "")
            if line is None or size > flags.record_limit:  # This record cannot be skipped, since its end is unknown.
                raise UserError(f"{name}, line {first}: {too_large(flags)}, or close its quote.")
            written.append(line)
            yield line

    csv.field_size_limit(2**31 - 1)  # The default limit of 128 KiB is less than a long article.
    quote = None if flags.input_format == "tsv-unquoted" else '"'
    delimiter = header.delimiter
    reader = csv.reader(lines(), delimiter=delimiter, quotechar=quote, skipinitialspace=header.spaced, strict=True)
    advice = ". If quotes in this file are plain text, give --input-format tsv-unquoted"
    while True:
        try:
            cells = next(reader)
            yield first, _with_own_spaces(cells, "".join(written), header, quote) if header.margins else cells
        except StopIteration:
            return
        except csv.Error as error:
            problem = f"a quote is not closed where its cell ends ({error}, line {last})"
            problem += advice if delimiter == "\t" else ""
            if last > first:  # Skipping a multi-line record could drop good records without counting them.
                raise UserError(f"{name}, line {first}: {problem}.") from None
            yield first, problem
        first = last + 1
        size = 0
        written.clear()


def _with_own_spaces(cells: list[str], record: str, header: Header, quote: str | None) -> list[str]:
    """Gives unquoted cells back the leading spaces that their column's name lacks. `csv` skips all or none of them."""
    margins = zip(_cells(record, header.delimiter, quote), header.margins, strict=False)
    own = ["" if cell["quoted"] else cell["spaces"][margin:] for cell, margin in margins]
    return [spaces + cell if cell else "" for spaces, cell in zip(own, cells, strict=False)] + cells[len(own) :]
