"""Detects a text file's format, from its content if that is clear and else from its name, and reads plain text."""

import codecs
import io
import json
import re
from collections.abc import Iterator, Sequence
from itertools import groupby, islice
from pathlib import PurePath
from typing import TextIO

from megalm.config.data import ReadFlags
from megalm.data.readers.csv import DELIMITERS, csv_rows, find_header
from megalm.data.readers.json import json_rows, jsonl_rows
from megalm.data.readers.row import BadRow, Row, Rows, too_large
from megalm.data.readers.streams import BAD_ENCODING, BOM, HEAD_BYTES, as_text, is_unicode, numbered_lines
from megalm.errors import UserError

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
# Letters of one alphabet in UTF-16 all have the same high byte.
UTF_16_LETTERS = re.compile(r"([\x01-\x08\x0b\x0c\x0e-\x1a])(?:.\1){2,}", re.DOTALL)
OBJECT_LINE = re.compile(r"^" + OBJECT_START.pattern, re.MULTILINE)
Documents = Iterator[tuple[int, str | None]]  # Each document's first line number, and its text (None if too long).
TOO_LARGE_ADVICE = "Cut the text with --text-unit paragraph or line, or raise the limit with --max-record-mb"


def extension_of(name: str) -> str:
    """The lower-case extension, ignoring compression suffixes: `.csv` for `a.CSV.gz`."""
    path = PurePath(name.lower())
    while path.suffix in COMPRESSED:
        path = PurePath(path.stem)
    return path.suffix


def text_file_rows(stream: io.BufferedReader, name: str, flags: ReadFlags, keys: Sequence[str]) -> Rows:
    """The rows of a decompressed JSON Lines, JSON, CSV or plain text file."""
    head = stream.peek()
    for magic, description in NOT_TEXT.items():
        if re.match(magic, head):
            raise UserError(f"{name} is {description}.")
    text = as_text(stream, flags.encoding)
    kind = None
    try:
        start = codecs.getincrementaldecoder(text.encoding)(text.errors or "strict").decode(head)
        start = re.sub(r"\r\n?", "\n", start).removeprefix(BOM)
        _check_encoding(start, name, text.encoding, flags)
        kind = flags.input_format or _detect_format(start, name, keys, whole_file=len(head) < HEAD_BYTES)
        if reader := {"jsonl": jsonl_rows, "json": json_rows, "text": plain_text_rows}.get(kind):
            yield from reader(text, name, flags, keys)
        else:
            delimiters = {"csv": DELIMITERS, "tsv": "\t" if flags.input_format else "\t" + DELIMITERS}.get(kind, "\t")
            yield from csv_rows(text, name, flags, keys, find_header(start, keys, delimiters))
    except UnicodeDecodeError as error:  # UTF-16 and UTF-32 have errors that no surrogate can stand for.
        if kind in (None, "json") or len(error.object) >= 4 or stream.peek():
            raise UserError(f"{name} has {BAD_ENCODING}.") from None
        yield BadRow(f"{name}, last line", "the file ends in the middle of a character")


def _check_encoding(start: str, name: str, encoding: str, flags: ReadFlags) -> None:
    """Refuses a file whose decoded start looks like binary data, or like UTF-16 that was decoded wrongly."""
    requested = flags.encoding and codecs.lookup(flags.encoding).name
    if OBJECT_START.match(start.lstrip("[ \n")) or (requested and flags.input_format and requested != "utf-16"):
        return
    nuls = start.count("\0")
    suspect = nuls * 100 > len(start)
    if encoding in ("utf-16-le", "utf-16-be") and requested != encoding:  # The first character gave the byte order.
        spaces, swapped = (sum(map(start.count, characters)) for characters in (" \n", "\u2000\u0a00"))
        mostly_latin = len(start.encode("latin-1", "ignore")) >= 0.9 * len(start)
        suspect |= swapped > spaces or not (spaces or mostly_latin or requested)
    elif encoding == "utf-8" and not requested:
        # UTF-16 has a NUL in each line break and space, and a control byte in each letter of most alphabets.
        suspect |= nuls > 0 and (nuls * 2 >= start.count("\n") or not is_unicode(start))
        suspect |= 2 * sum(len(run[0]) for run in UTF_16_LETTERS.finditer(start)) > len(start)
    if suspect:
        raise UserError(
            f"{name} is not text, Parquet or Arrow, or its encoding is unclear. If it is UTF-16 without a byte-order "
            "mark, give --encoding utf-16-le or utf-16-be. If it is other text, give --encoding and --input-format."
        )


def _detect_format(start: str, name: str, keys: Sequence[str], whole_file: bool) -> str:
    by_name = EXTENSIONS.get(extension_of(name))
    body = start.lstrip()
    if by_name == "table" and not body:
        raise UserError(f"{name} is empty, which no Parquet or Arrow file is. Download it again.")
    if body.startswith("[") and (by_name == "jsonl" or OBJECT_START.match(body[1:].lstrip())):
        return "json"
    if OBJECT_START.match(body):
        # An incomplete object on the first line is either the start of indented JSON or a broken line of JSON Lines.
        first, _, rest = body.partition("\n")
        if rest.lstrip("\n")[:1] in (" ", "\t", '"') and not _is_json(first):
            return "json"
        if by_name != "text" or _is_json(first) or OBJECT_LINE.search(rest) or not (rest or whole_file):
            return "jsonl"
    if len(OBJECT_LINE.findall(body)) * 2 > len(body.rstrip().split("\n")):  # Most lines are JSON objects.
        return "jsonl"
    if by_name in ("csv", "tsv"):
        return by_name
    header = find_header(body.partition("\n")[0], keys)
    if keys and header and header.named_columns > 1 and not header.spaced and set(keys) <= set(header.names):
        return "csv"  # The first line is a header with the keys in it, and not a sentence with commas.
    return "jsonl" if by_name in ("jsonl", "table") else "text"


def _is_json(line: str) -> bool:
    try:
        json.loads(line, strict=False)
    except (ValueError, RecursionError):
        return False
    return True


def plain_text_rows(text: TextIO, name: str, flags: ReadFlags, keys: Sequence[str]) -> Rows:
    key = keys[0] if len(keys) == 1 else "text"
    documents = {"file": _whole_file, "paragraph": _paragraphs, "line": _lines}[flags.text_unit]
    for number, document in documents(text, flags.record_limit):
        if document is None:
            yield BadRow(f"{name}, line {number}", too_large(flags, TOO_LARGE_ADVICE))
        elif is_unicode(document):
            yield Row({key: document}, name, number, "text")
        else:
            offset = next(index for index, line in enumerate(document.split("\n")) if not is_unicode(line))
            yield BadRow(f"{name}, line {number + offset}", BAD_ENCODING)


def _whole_file(text: TextIO, limit: int) -> Documents:
    # Reading in blocks avoids allocating `limit` characters for every small file.
    document = "".join(islice(iter(lambda: text.read(1 << 16), ""), (limit >> 16) + 1))
    yield 1, document if len(document) <= limit else None


def _lines(text: TextIO, limit: int) -> Documents:
    for number, line in numbered_lines(text, limit):
        if line is None or line.strip():
            yield number, line and line.removesuffix("\n")


def _paragraphs(text: TextIO, limit: int) -> Documents:
    for blank, lines in groupby(numbered_lines(text, limit), lambda pair: pair[1] is not None and not pair[1].strip()):
        if blank:
            continue
        parts: list[str] = []
        size = first = 0
        for number, line in lines:
            first = first or number
            size += len(line or "")
            if line is None or size > limit + 1:
                yield first, None
                break
            parts.append(line)
        else:
            yield first, "".join(parts).removesuffix("\n")
