"""Tells a file's format: from its content where that is clear, since names mislead, and else from its name."""

import json
import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby
from pathlib import PurePath
from typing import Any, TextIO

from megalm.config.data import ReadFlags
from megalm.data.readers.csv import DELIMITERS, csv_rows, find_header
from megalm.data.readers.json import json_rows, jsonl_rows
from megalm.data.readers.row import BadRow, Row, too_large
from megalm.data.readers.streams import (
    BAD_ENCODING,
    BOM,
    MARK_BAD_BYTES,
    Chunks,
    as_text,
    encoding_of,
    is_unicode,
    lines_of,
)
from megalm.errors import UserError

HEAD_BYTES = 1 << 16
COMPRESSED = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
EXTENSIONS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".jsonlines", ".jl", ".json"), "jsonl"),
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".tsv", ".tab"), "tsv"),
    **dict.fromkeys((".parquet", ".pq", ".arrow", ".feather"), "table"),
    ".csv": "csv",
}
NOT_TEXT = {
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": "a zip archive or an Office file. Unpack it, or save it as CSV or text",
    rb"(?s).{257}ustar[\x00 ][0 ][0\x00]": "a tar archive. Unpack it, and give the folder",
    rb"%PDF-": "a PDF file. Extract its text first",
    rb"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
}
OBJECT_START = re.compile(r'\{\s*"(?:[^"\\\n]|\\.)*"\s*:')
OBJECT_LINE = re.compile(r"^" + OBJECT_START.pattern, re.MULTILINE)


def extension_of(name: str) -> str:
    """In lower case, and from under any compression's."""
    path = PurePath(name.lower())
    while path.suffix in COMPRESSED:
        path = PurePath(path.stem)
    return path.suffix


def rows_of_text(
    head: bytes, chunks: Chunks, name: str, flags: ReadFlags, keys: Sequence[str]
) -> Iterator[Row | BadRow]:
    """`head` repeats the first HEAD_BYTES of `chunks`."""
    encoding = encoding_of(head, flags.encoding)
    start = re.sub(r"\r\n?", "\n", head.decode(encoding, MARK_BAD_BYTES)).removeprefix(BOM)
    for magic, what in NOT_TEXT.items():
        if re.match(magic, head):
            raise UserError(f"{name} is {what}.")
    if not flags.input_format and start.count("\0") * 100 > len(start) and not OBJECT_START.match(start):
        raise UserError(f"{name} is not text, Parquet or Arrow. If it is text after all, give --input-format.")
    kind = flags.input_format or _format_of(start, name, keys, whole=len(head) < HEAD_BYTES)
    readers: dict[str, Any] = {"jsonl": jsonl_rows, "json": json_rows, "text": text_rows}
    delimiters = {"csv": DELIMITERS, "tsv": "\t" if flags.input_format else "\t" + DELIMITERS}.get(kind, "\t")
    reader = readers.get(kind) or partial(csv_rows, header=find_header(start, keys, delimiters))
    return reader(as_text(chunks, encoding), name, flags, keys)


def _format_of(start: str, name: str, keys: Sequence[str], whole: bool) -> str:
    named, body = EXTENSIONS.get(extension_of(name)), start.lstrip()
    if named == "table" and not body:
        raise UserError(f"{name} is empty, which no Parquet or Arrow file is. Fetch it again.")
    if body.startswith("[") and (named == "jsonl" or OBJECT_START.match(body[1:].lstrip())):
        return "json"
    if OBJECT_START.match(body):
        # A first line that is no whole object is a broken line if objects follow it, and else starts an indented one.
        first, _, rest = body.partition("\n")
        indented = rest.lstrip("\n")[:1] in (" ", "\t", '"') and not _is_json(first)
        if named != "text" or indented or _is_json(first) or OBJECT_LINE.search(rest) or not (rest or whole):
            return "json" if indented else "jsonl"
    if len(OBJECT_LINE.findall(body)) * 2 > len(body.rstrip().split("\n")):  # Only the first line is broken.
        return "jsonl"
    if named in ("csv", "tsv"):
        return named
    if _is_table(body, keys):
        return "csv"
    return "jsonl" if named in ("jsonl", "table") else "text"


def _is_json(line: str) -> bool:
    try:
        json.loads(line, strict=False)
    except (ValueError, RecursionError):
        return False
    return True


def _is_table(body: str, keys: Sequence[str]) -> bool:
    """Whether the first line is a header with the keys in it, and not a sentence with commas."""
    header = find_header(body.partition("\n")[0], keys)
    return bool(keys and header and header.filled > 1 and not header.spaced and set(keys) <= set(header.names))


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
