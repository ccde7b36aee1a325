"""From a file's bytes to lines of text: decompression and decoding. Nothing seeks, so pipes work."""

import bz2
import codecs
import gzip
import io
import itertools
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TextIO

from megalm.errors import UserError

Chunks = Iterator[bytes]
CHUNK_BYTES = 1 << 16
# zstandard's call has no output limit, and four bytes can stand for 128 KiB, so it is given little at a time.
ZSTD_INPUT_BYTES = 1024


class ChunkFile(io.RawIOBase):
    """Chunks as a file, for the libraries that want one."""

    def __init__(self, chunks: Chunks) -> None:
        self.chunks, self.rest = filter(None, chunks), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self.rest = self.rest or memoryview(next(self.chunks, b""))
        count = min(len(buffer), len(self.rest))
        buffer[:count], self.rest = self.rest[:count], self.rest[count:]
        return count


def as_file(chunks: Chunks) -> io.BufferedReader:
    return io.BufferedReader(ChunkFile(chunks), CHUNK_BYTES)


def chunks_of(file: Any) -> Chunks:
    return iter(partial(file.read, CHUNK_BYTES), b"")


def peek(chunks: Chunks, size: int) -> tuple[bytes, Chunks]:
    """The first `size` bytes, and the whole stream again."""
    head = b""
    for chunk in chunks:
        head += chunk
        if len(head) >= size:
            break
    return head[:size], itertools.chain([head], chunks)


def _zstd(chunks: Chunks) -> Chunks:
    """Frame by frame: zstandard's own reader takes a file that was cut short for a whole one."""
    import zstandard

    decompressor, frame, file = zstandard.ZstdDecompressor(max_window_size=2**31), None, as_file(chunks)
    try:
        while data := file.read(ZSTD_INPUT_BYTES):
            while data:
                frame = frame or decompressor.decompressobj()
                yield frame.decompress(data)
                data, frame = (frame.unused_data, None) if frame.eof else (b"", frame)
    except zstandard.ZstdError as error:
        raise OSError(str(error)) from None
    if frame is not None:
        raise EOFError("it ends in the middle of a frame")


COMPRESSIONS: dict[str, tuple[bytes, Callable[[Chunks], Chunks]]] = {
    "gzip": (rb"\x1f\x8b", lambda chunks: chunks_of(gzip.open(as_file(chunks)))),  # noqa: SIM115
    "bz2": (rb"BZh[1-9](1AY&SY|\x17rE8P)", lambda chunks: chunks_of(bz2.open(as_file(chunks)))),  # noqa: SIM115
    "xz": (rb"\xfd7zXZ\x00", lambda chunks: chunks_of(lzma.open(as_file(chunks)))),  # noqa: SIM115
    "zstd": (rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", _zstd),
}


def decompressed(chunks: Chunks, name: str, layers: int = 2) -> Chunks:
    """Two layers, since downloads are sometimes compressed a second time on the way."""
    head, chunks = peek(chunks, 16)
    for kind, (magic, decompress) in COMPRESSIONS.items():
        if layers and re.match(magic, head):
            return decompressed(_checked(decompress(chunks), name, kind), name, layers - 1)
    return chunks


def _checked(chunks: Chunks, name: str, kind: str) -> Chunks:
    try:
        yield from chunks
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise UserError(f"{name} is a damaged or incomplete {kind} file ({error}). Fetch it again.") from None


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
