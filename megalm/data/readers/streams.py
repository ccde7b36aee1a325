"""Decompresses and decodes a file into lines of text. Nothing seeks, so pipes work."""

import codecs
import io
import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, BinaryIO, TextIO

from megalm.errors import UserError

HEAD_BYTES = 1 << 16  # How much of a file is inspected to detect its format.
BOM = "\ufeff"
BAD_ENCODING = "bytes that are not valid in the file's encoding. If it is not UTF-8, give --encoding, such as cp1252"
# xopen's own detection takes some text for bz2, and misses the skippable frame that pzstd writes first.
ARCHIVE_STARTS = {
    "gz": re.compile(rb"\x1f\x8b"),
    "bz2": re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P)"),
    "xz": re.compile(rb"\xfd7zXZ\x00"),
    "zst": re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),
}


class _RawStream(io.RawIOBase):
    """A stream over a `read` function."""

    def __init__(self, read: Callable[[int], bytes]) -> None:
        self._read = read

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def decompressed(file: BinaryIO, name: str, on_bytes: Callable[[int], object]) -> io.BufferedReader:
    """The file's content, whose `peek` returns HEAD_BYTES. `on_bytes` gets the size of each read from `file`."""

    def read_file(size: int) -> bytes:
        data = file.read(size)
        on_bytes(len(data))
        return data

    def read_archive(archive: BinaryIO, size: int) -> bytes:
        try:
            return archive.read(size)
        except UserError:
            raise
        except Exception as error:  # Each of xopen's back ends has its own exception types.
            raise UserError(f"{name} is a damaged or incomplete archive ({error}). Download it again.") from None

    stream: io.BufferedReader = io.BufferedReader(_RawStream(read_file), HEAD_BYTES)
    for _ in range(2):  # A web server may have compressed an archive a second time.
        head = stream.peek()
        if compression := next((name for name, start in ARCHIVE_STARTS.items() if start.match(head)), None):
            from xopen import xopen  # Plain files open without it, on machines where nothing can be installed.

            archive = xopen(stream, "rb", threads=0, format=compression)
            stream = io.BufferedReader(_RawStream(partial(read_archive, archive)), HEAD_BYTES)
    return stream


def as_text(stream: io.BufferedReader, requested: str | None) -> io.TextIOWrapper:
    """Decodes by the byte-order mark, or else as `requested`. Invalid bytes become surrogates, for `is_unicode`."""
    encoding: str = json.detect_encoding(stream.peek())
    if requested and encoding not in ("utf-8-sig", "utf-16", "utf-32"):
        requested = codecs.lookup(requested).name
        if not encoding.startswith(requested):  # Otherwise the detected name only adds the byte order.
            encoding = f"{requested}-le" if requested in ("utf-16", "utf-32") else requested
    errors = "surrogatepass" if encoding.startswith(("utf-16", "utf-32")) else "surrogateescape"
    return io.TextIOWrapper(stream, encoding, errors)


def is_unicode(text: str) -> bool:
    """False if `text` has a surrogate, which stands for an invalid byte or for half of a character."""
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


def numbered_lines(text: TextIO, limit: int) -> Iterator[tuple[int, str | None]]:
    """Each line with its number. A line of more than `limit` characters is None, and is never held in memory."""
    for number, line in enumerate(iter(partial(text.readline, limit + 1), ""), 1):
        if len(line) <= limit or line.endswith("\n"):
            yield number, line.removeprefix(BOM)  # Files joined with `cat` have byte-order marks inside.
            continue
        yield number, None
        while line and not line.endswith("\n"):
            line = text.readline(limit)
