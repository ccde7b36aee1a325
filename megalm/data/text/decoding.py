"""Bytes to lines of text. A bad byte becomes a lone surrogate, so that its line can be named and the rest read."""

import codecs
import io
from collections.abc import Iterator
from typing import TextIO

from megalm.data.text.streams import Chunks, as_file

BOM = "\ufeff"
BYTE_ORDER_MARKS = {  # UTF-32's little-endian mark starts with UTF-16's.
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
MARK_BAD_BYTES = "megalm.mark"
BAD_ENCODING = "bytes that are not valid in the file's encoding. If it is not UTF-8, give --encoding, such as cp1252"

codecs.register_error(MARK_BAD_BYTES, lambda error: ("\udcff", error.end))


def encoding_of(head: bytes, given: str | None) -> str:
    for mark, encoding in BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows as a zero in one half of each space, digit and Latin letter.
    even, odd = head[0:4096:2].count(0), head[1:4096:2].count(0)
    wide = max(even, odd) * 20 > len(head[:4096]) and min(even, odd) * 4 < max(even, odd)
    if wide and (given is None or codecs.lookup(given).name == "utf-16"):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-16-le" if given and codecs.lookup(given).name == "utf-16" else given or "utf-8"


def as_text(chunks: Chunks, encoding: str) -> TextIO:
    """CRLF and CR become LF. Unicode's other line separators stay inside their lines."""
    return io.TextIOWrapper(as_file(chunks), encoding, MARK_BAD_BYTES)


def is_unicode(text: str) -> bool:
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


def lines_of(text: TextIO, limit: int) -> Iterator[tuple[int, str | None]]:
    """Each line with its number. One that is over the limit is None, and is never held whole."""
    number = 0
    while line := text.readline(limit + 1):
        number += 1
        if len(line) <= limit or line.endswith("\n"):
            yield number, line.removeprefix(BOM)  # Files joined with `cat` have marks inside.
            continue
        yield number, None
        while line and not line.endswith("\n"):
            line = text.readline(limit)
