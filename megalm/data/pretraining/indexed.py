"""Megatron's MMIDIDX format: tokens back to back in PREFIX.bin, and their lengths and offsets in PREFIX.idx."""

import hashlib
import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from megalm.data.datafile import DataFile, Opener, Stamp, StoredArray, recent_files, unchanged
from megalm.errors import UserError

MAGIC = b"MMIDIDX\0\0"
HEADER = struct.Struct("<9sQBQQ")  # magic, version, type code, sequences, documents + 1
CODES = {np.dtype(name): code for code, name in {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}.items()}
# DeepSpeed's data sampler has other codes under the same magic. These two can be told apart by their item size.
TYPES = [*((code, dtype) for dtype, code in CODES.items()), (6, np.dtype("<u2")), (8, np.dtype("<u8"))]
CHUNK = 1 << 20


def token_dtype(vocab_size: int) -> np.dtype:
    """The storage type that Megatron chooses."""
    return np.dtype("<u2" if vocab_size < 65500 else "<i4")


def chunks(count: int, size: int = CHUNK) -> Iterator[slice]:
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


def _byte_offsets(lengths: np.ndarray | StoredArray, dtype: np.dtype) -> Iterator[tuple[slice, np.ndarray]]:
    """Where each sequence starts in the .bin, a chunk of sequences at a time."""
    total = 0
    for part in chunks(len(lengths)):
        widths = lengths[part].astype(np.int64) * dtype.itemsize
        yield part, total + np.cumsum(widths) - widths
        total += int(widths.sum())


def write_index(path: Path | str, dtype: DTypeLike, lengths: ArrayLike, documents: ArrayLike | None = None) -> None:
    """`documents` has each document's first sequence, then the sequence count. By default a sequence is a document."""
    dtype = np.dtype(dtype)
    sizes = np.asarray(lengths)
    firsts = None if documents is None else np.asarray(documents)
    entries = len(sizes) + 1 if firsts is None else len(firsts)
    with open(path, "wb") as file:
        file.write(HEADER.pack(MAGIC, 1, CODES[dtype], len(sizes), entries))
        for part in chunks(len(sizes)):
            if sizes[part].max() >= 2**31:
                raise UserError(f"a document of {sizes[part].max():,} tokens is too long for .idx. Split it.")
            file.write(sizes[part].astype("<i4").tobytes())
        file.writelines(offsets.astype("<i8").tobytes() for _, offsets in _byte_offsets(sizes, dtype))
        for part in chunks(entries):
            file.write((np.arange(part.start, part.stop) if firsts is None else firsts[part]).astype("<i8").tobytes())


@dataclass(frozen=True)
class Indexed:
    """A .bin/.idx pair, as a sequence of token arrays."""

    prefix: str
    dtype: np.dtype
    count: int  # The number of sequences.
    entries: int  # The length of the `documents` table.
    token_count: int
    has_modes: bool  # Megatron's multimodal index has a mode byte for each sequence.
    fingerprint: str  # A hash of a sample of the content.
    idx: DataFile
    bin: DataFile

    @property
    def lengths(self) -> StoredArray:
        return StoredArray(self.idx, "<i4", self.count, HEADER.size)

    @property
    def offsets(self) -> StoredArray:
        return StoredArray(self.idx, "<i8", self.count, HEADER.size + 4 * self.count)

    @property
    def documents(self) -> StoredArray:
        return StoredArray(self.idx, "<i8", self.entries, HEADER.size + 12 * self.count)

    @property
    def tokens(self) -> StoredArray:
        return StoredArray(self.bin, self.dtype, self.token_count)

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, number: int) -> np.ndarray:
        with unchanged((self.bin, self.idx)):
            return self.read(range(self.count)[number], slice(None))

    def read(self, number: int, part: slice) -> np.ndarray:
        """A part of a sequence. The caller must check both files afterwards."""
        tokens = range(*self.span(number))[part]
        width = self.dtype.itemsize
        return np.frombuffer(self.bin.read(tokens.start * width, len(tokens) * width), self.dtype)

    def span(self, number: int) -> tuple[int, int]:
        """A sequence's [start, stop) in tokens. Checks its stored length against the offsets."""
        width = self.dtype.itemsize
        (length,) = struct.unpack("<i", self.idx.read(HEADER.size + 4 * number, 4))
        position = HEADER.size + 4 * self.count + 8 * number
        if number + 1 < self.count:
            start, stop = struct.unpack("<qq", self.idx.read(position, 16))
        else:
            (start,) = struct.unpack("<q", self.idx.read(position, 8))
            stop = self.token_count * width
        if not 0 <= start <= stop <= self.token_count * width or start % width or stop - start != length * width:
            raise self._damaged(number)
        return start // width, stop // width

    def verify(self) -> None:
        """Checks every length against the offsets, in one pass over the .idx."""
        for part, expected in _byte_offsets(self.lengths, self.dtype):
            wrong = (self.lengths[part] < 0) | (self.offsets[part] != expected)
            if wrong.any():
                raise self._damaged(part.start + int(wrong.argmax()))

    def _damaged(self, number: int) -> UserError:
        return _bad_index(self.prefix, f"is damaged: lengths and offsets disagree at sequence {number:,}")


def open_indexed(prefix: Path | str, opener: Opener | None = None) -> Indexed:
    """Reads a few pages of each file, and refuses a pair whose sizes do not agree."""
    try:
        with open(f"{prefix}.idx", "rb") as index, open(f"{prefix}.bin", "rb") as tokens:
            return _read_header(str(prefix), index, tokens, opener or recent_files())
    except OSError as error:
        cause = f"cannot read {error.filename or prefix}: {error.strerror}"
        raise UserError(f"{cause}. A data set is a .bin and an .idx file.") from None


def _bad_index(prefix: str, cause: str) -> UserError:
    return UserError(f"{prefix}.idx {cause}. Copy or preprocess it again.")


def _read_header(prefix: str, index: BinaryIO, tokens: BinaryIO, opener: Opener) -> Indexed:
    def read_int(position: int, size: int) -> int:
        return int.from_bytes(os.pread(index.fileno(), size, HEADER.size + position), "little", signed=True)

    refused = partial(_bad_index, prefix)
    idx = DataFile(index.name, Stamp.of(index.fileno()), opener)
    bin_file = DataFile(tokens.name, Stamp.of(tokens.fileno()), opener)
    index_bytes, token_bytes = idx.stamp.size, bin_file.stamp.size
    header = index.read(HEADER.size)
    if header.startswith(b"TNTIDX"):
        raise UserError(f"{prefix}.idx is in Megatron's old lazy format. Preprocess the text again to get mmap.")
    if len(header) < HEADER.size or not header.startswith(MAGIC):
        raise refused("does not begin with an MMIDIDX header")
    _, version, code, count, entries = HEADER.unpack(header)
    if version != 1:
        raise refused(f"has version {version}, and only 1 exists")
    size = HEADER.size + 12 * count + 8 * entries
    if index_bytes not in (size, size + count):
        raise refused(f"is truncated or damaged: it has {index_bytes:,} bytes, and its header calls for {size:,}")
    if count and read_int(4 * count, 8) != 0:
        raise refused("is damaged: its first offset is not 0")

    last_length, last_offset = (read_int(4 * count - 4, 4), read_int(12 * count - 8, 8)) if count else (0, 0)
    sizes = {dtype: last_offset + last_length * dtype.itemsize for known, dtype in TYPES if known == code}
    fitting = [dtype for dtype, size in sizes.items() if size == token_bytes and size % dtype.itemsize == 0]
    if not fitting and code in (6, 7):
        raise UserError(f"{prefix}.idx has type code {code}, which means floats. Tokens must be stored as integers.")
    if not sizes:
        raise refused(f"has the unknown type code {code}")
    if not fitting or last_length < 0:
        raise refused(
            f"calls for {next(iter(sizes.values())):,} bytes of tokens, and {prefix}.bin has {token_bytes:,}: "
            "one of them is truncated, or they are not a pair"
        )
    if count > 1 and read_int(4 * count + 8, 8) != read_int(0, 4) * fitting[0].itemsize:
        raise refused("is damaged: its token type does not agree with its offsets")

    digest = hashlib.sha256(header)
    for file, start, length in (index, HEADER.size + 4 * count, 8 * count), (tokens, 0, token_bytes):
        for window in range(8):
            digest.update(os.pread(file.fileno(), min(length, 8192), start + max(length - 8192, 0) * window // 7))
    return Indexed(
        prefix=prefix,
        dtype=fitting[0],
        count=count,
        entries=entries,
        token_count=token_bytes // fitting[0].itemsize,
        has_modes=index_bytes != size,
        fingerprint=digest.hexdigest()[:32],
        idx=idx,
        bin=bin_file,
    )
