"""Plain text: a document for each file, paragraph or line."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import TextIO

from megalm.config.preprocess import ReadFlags
from megalm.data.text.decoding import BAD_ENCODING, is_unicode, lines_of
from megalm.data.text.row import BadRow, Row, too_large

Documents = Iterator[tuple[int, str | None]]  # Each one's first line, and its text unless it is over the limit.
ADVICE = "Cut the text with --text-unit paragraph or line, or raise the limit with --max-record-mb"


def text_rows(text: TextIO, name: str, flags: ReadFlags, keys: Sequence[str]) -> Iterator[Row | BadRow]:
    key = keys[0] if len(keys) == 1 else "text"
    for number, document in UNITS[flags.text_unit](text, flags.record_limit):
        if document is None:
            yield BadRow(f"{name}, line {number}", too_large(flags, ADVICE))
        elif is_unicode(document):
            yield Row({key: document}, name, number)
        else:
            offset = next(index for index, line in enumerate(document.split("\n")) if not is_unicode(line))
            yield BadRow(f"{name}, line {number + offset}", BAD_ENCODING)


def _file(text: TextIO, limit: int) -> Documents:
    parts, size = [], 0
    while size <= limit and (part := text.read(1 << 16)):
        parts.append(part)
        size += len(part)
    yield 1, "".join(parts) if size <= limit else None


def _lines(text: TextIO, limit: int) -> Documents:
    for number, line in lines_of(text, limit):
        if not _blank(line):
            yield number, line and line.removesuffix("\n")


def _paragraphs(text: TextIO, limit: int) -> Documents:
    for blank, lines in groupby(lines_of(text, limit), lambda numbered: _blank(numbered[1])):
        if blank:
            continue
        parts: list[str] = []
        size = first = 0
        for number, line in lines:
            first, size = first or number, size + len(line or "")
            if line is None or size > limit + 1:
                yield first, None
                break
            parts.append(line)
        else:
            yield first, "".join(parts).removesuffix("\n")


def _blank(line: str | None) -> bool:
    return line is not None and not line.strip()


UNITS = {"file": _file, "paragraph": _paragraphs, "line": _lines}
