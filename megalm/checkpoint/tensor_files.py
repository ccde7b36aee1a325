"""Safetensors files, written as a stream and read by byte range, with a checksum for each block.

The safetensors library maps whole files and writes from whole dictionaries. A checkpoint needs neither, and has to
check the bytes that it reads.
"""

import errno
import json
import math
import os
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megalm.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

BLOCK = 1 << 20
# torch's name: the format's name, and bytes for each element.
DTYPES = {"float64": ("F64", 8), "float32": ("F32", 4), "bfloat16": ("BF16", 2), "float16": ("F16", 2)}
Shape = tuple[int, ...]


class Damaged(UserError):
    """A file is missing, cut short, or not what was written."""


@dataclass(frozen=True)
class File:
    path: Path
    size: int
    checksums: str | None = None  # Eight hex digits of CRC-32 for each block. Other tools' files have none.
    checked: set[int] = field(default_factory=set, compare=False)

    def read(self, start: int, stop: int) -> memoryview:
        """Every block that these bytes touch is checked, the first time."""
        blocks = range(start // BLOCK, -(-stop // BLOCK))
        if self.checksums is None or self.checked.issuperset(blocks):
            return self._bytes(start, stop)
        first = blocks.start * BLOCK
        data = self._bytes(first, min(blocks.stop * BLOCK, self.size))
        for block in set(blocks) - self.checked:
            at = block * BLOCK - first
            if f"{zlib.crc32(data[at : at + BLOCK]):08x}" != self.checksums[8 * block : 8 * block + 8]:
                raise Damaged(f"{self.path} is damaged: the checksum of its block at byte {block * BLOCK} is wrong.")
        self.checked.update(blocks)
        return data[start - first : stop - first]

    def check_size(self) -> None:
        try:
            size = self.path.stat().st_size
        except OSError as error:
            raise unreadable(self.path, error) from None
        if size != self.size:
            raise Damaged(f"{self.path} is damaged: it has {size} bytes where {self.size} were written.")

    def _bytes(self, start: int, stop: int) -> memoryview:
        data = bytearray(stop - start)
        try:
            with self.path.open("rb") as stream:
                stream.seek(start)
                if stream.readinto(data) != len(data):
                    raise Damaged(f"{self.path} is damaged: it ends before byte {stop}.")
        except OSError as error:
            raise unreadable(self.path, error) from None
        return memoryview(data)


@dataclass(frozen=True)
class FileTensor:
    file: File
    offset: int
    dtype: str
    shape: Shape

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * DTYPES[self.dtype][1]

    def raw(self, start: int, stop: int) -> memoryview:
        return self.file.read(self.offset + start * self.row_bytes, self.offset + stop * self.row_bytes)

    def rows(self, start: int, stop: int) -> "Tensor":
        import torch

        return torch.frombuffer(self.raw(start, stop), dtype=getattr(torch, self.dtype)).view(-1, *self.shape[1:])


def unreadable(path: Path, error: OSError) -> UserError:
    """Only a missing file or a failing disk is damage. A permission, say, is for the user to put right."""
    kind = Damaged if error.errno in (errno.ENOENT, errno.EIO, errno.EISDIR) else UserError
    return kind(f"cannot read {path}: {error.strerror}.")


def read_json(path: Path) -> dict[str, Any]:
    try:
        entries = json.loads(path.read_bytes())
    except OSError as error:
        raise unreadable(path, error) from None
    except ValueError as error:
        raise Damaged(f"{path} is damaged: it is not valid JSON ({error}).") from None
    if not isinstance(entries, dict):
        raise Damaged(f"{path} is damaged: it does not hold a JSON object.")
    return entries


def plain_name(name: Any) -> bool:
    """Whether this names a file in a folder, and cannot lead out of it."""
    return isinstance(name, str) and name not in ("", ".", "..") and "/" not in name and "\0" not in name


def header(tensors: Mapping[str, tuple[str, Shape]]) -> tuple[bytes, dict[str, int]]:
    """What precedes the bytes of tensors of these dtypes and shapes, and where in the file each will start."""
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    at = 0
    for name, (dtype, shape) in tensors.items():
        code, size = DTYPES[dtype]
        entries[name] = {"dtype": code, "shape": shape, "data_offsets": [at, at := at + math.prod(shape) * size]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    offsets = {name: 8 + len(text) + entries[name]["data_offsets"][0] for name in tensors}
    return len(text).to_bytes(8, "little") + text, offsets


def bytes_of(tensor: "Tensor") -> memoryview:
    """Of a contiguous tensor on the host, without a copy."""
    import torch

    return tensor.flatten().view(torch.uint8).numpy().data


def write_file(path: Path, chunks: Iterable[bytes | memoryview]) -> dict[str, Any]:
    """Writes and syncs a new file. Returns its size and checksums, as `File` takes them."""
    sums: list[int] = []
    size = 0
    with path.open("xb") as stream:
        for data in chunks:
            chunk = memoryview(data)
            while chunk:
                room = BLOCK - size % BLOCK
                part, chunk = chunk[:room], chunk[room:]
                sums.append(zlib.crc32(part, 0 if room == BLOCK else sums.pop()))
                size += stream.write(part)
        stream.flush()
        os.fsync(stream.fileno())
    return {"size": size, "checksums": "".join(f"{crc:08x}" for crc in sums)}


def read_header(path: Path) -> dict[str, FileTensor]:
    """The tensors in another tool's safetensors file. A dtype that is not in `DTYPES` keeps the format's name."""
    try:
        file = File(path, path.stat().st_size)
    except OSError as error:
        raise unreadable(path, error) from None
    start = 8 + int.from_bytes(file.read(0, 8), "little")
    names = {code: name for name, (code, _) in DTYPES.items()}
    tensors = {}
    try:
        if start > min(file.size, 100 * BLOCK):
            raise ValueError("it has no header, as happens with a Git LFS pointer")
        entries = json.loads(bytes(file.read(8, start)))
        entries.pop("__metadata__", None)
        for name, entry in entries.items():
            low, high = map(int, entry["data_offsets"])
            dtype, shape = names.get(entry["dtype"], str(entry["dtype"])), tuple(map(int, entry["shape"]))
            if not 0 <= low <= high <= file.size - start:
                raise ValueError(f"it ends before {name} does")
            if dtype in DTYPES and high - low != math.prod(shape) * DTYPES[dtype][1]:
                raise ValueError(f"the bytes of {name} do not fit its shape")
            tensors[name] = FileTensor(file, start + low, dtype, shape)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise Damaged(f"{path} is not a whole safetensors file: {error}. Download or copy it again.") from None
    return tensors
