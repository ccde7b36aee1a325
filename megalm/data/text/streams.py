"""A file's bytes as a stream of chunks, decompressed by what they start with. Nothing seeks, so pipes work."""

import bz2
import gzip
import io
import itertools
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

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
