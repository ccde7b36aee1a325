"""Safetensors files, written as a stream and read by byte range, with a checksum for each block.

The safetensors library writes only from a dictionary of all tensors, verifies no checksums, and cannot read bf16
without torch. It is therefore used only to parse and validate the headers of other tools' files.
"""

import errno
import json
import math
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megalm.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

BLOCK = 1 << 20  # The bytes that one checksum covers.
# By torch's name for a dtype: its safetensors code, and its size in bytes.
DTYPES = {"float64": ("F64", 8), "float32": ("F32", 4), "bfloat16": ("BF16", 2), "float16": ("F16", 2)}
Shape = tuple[int, ...]


class Damaged(UserError):
    """A file is missing, truncated, or not what was written."""


@dataclass(frozen=True)
class File:
    path: Path
    size: int
    checksums: str | None = None  # Eight hex digits of CRC-32 for each block. Other tools' files have none.
    checked: set[int] = field(default_factory=set, compare=False)

    def read(self, start: int, stop: int) -> memoryview:
        """Verifies the checksum of each block that the range touches, the first time that the block is read."""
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
        with reading(self.path):
            size = self.path.stat().st_size
        if size != self.size:
            raise Damaged(f"{self.path} is damaged: it has {size} bytes where {self.size} were written.")

    def _bytes(self, start: int, stop: int) -> memoryview:
        data = bytearray(stop - start)
        with reading(self.path), self.path.open("rb") as stream:
            stream.seek(start)
            if stream.readinto(data) != len(data):
                raise Damaged(f"{self.path} is damaged: it ends before byte {stop}.")
        return memoryview(data)


@dataclass(frozen=True)
class FileTensor:
    file: File
    offset: int
    dtype: str
    shape: Shape

    def raw(self, start: int, stop: int) -> memoryview:
        row_bytes = math.prod(self.shape[1:]) * DTYPES[self.dtype][1]
        return self.file.read(self.offset + start * row_bytes, self.offset + stop * row_bytes)

    def rows(self, start: int, stop: int) -> "Tensor":
        import torch

        return torch.frombuffer(self.raw(start, stop), dtype=getattr(torch, self.dtype)).view(-1, *self.shape[1:])


class MappedTensor:
    """A tensor that `torch.load` has memory-mapped, with the interface of a `FileTensor`."""

    def __init__(self, tensor: "Tensor") -> None:
        self.tensor = tensor.detach()
        self.dtype = dtype_name(tensor)
        self.shape = tuple(tensor.shape)

    def raw(self, start: int, stop: int) -> memoryview:
        return bytes_of(self.tensor.new_empty(stop - start, *self.shape[1:]).copy_(self.rows(start, stop)))

    def rows(self, start: int, stop: int) -> "Tensor":
        return self.tensor[start:stop]


TensorReader = FileTensor | MappedTensor


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Reports an OSError as a UserError. Only a missing file or a failing disk is `Damaged`; a permission is not."""
    try:
        yield
    except OSError as error:
        kind = Damaged if error.errno in (errno.ENOENT, errno.EIO, errno.EISDIR) else UserError
        raise kind(f"cannot read {path}: {error.strerror or error}.") from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        with reading(path):
            entries = json.loads(path.read_bytes())
    except ValueError as error:
        raise Damaged(f"{path} is damaged: it is not valid JSON ({error}).") from None
    if not isinstance(entries, dict):
        raise Damaged(f"{path} is damaged: it does not hold a JSON object.")
    return entries


def read_json_or_empty(path: Path) -> dict[str, Any]:
    try:
        return read_json(path)
    except Damaged:
        return {}


def plain_name(name: Any) -> bool:
    """Whether `name` is a bare file name, which cannot lead out of its folder."""
    return isinstance(name, str) and name not in ("", ".", "..") and "/" not in name and "\0" not in name


def header(tensors: Mapping[str, tuple[str, Shape]]) -> tuple[bytes, dict[str, int]]:
    """The safetensors header for tensors of these dtypes and shapes, and each tensor's byte offset in the file."""
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    at = 0
    for name, (dtype, shape) in tensors.items():
        code, size = DTYPES[dtype]
        entries[name] = {"dtype": code, "shape": shape, "data_offsets": [at, at := at + math.prod(shape) * size]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    offsets = {name: 8 + len(text) + entries[name]["data_offsets"][0] for name in tensors}
    return len(text).to_bytes(8, "little") + text, offsets


def dtype_name(tensor: "Tensor") -> str:
    return str(tensor.dtype).removeprefix("torch.")


def bytes_of(tensor: "Tensor") -> memoryview:
    """The bytes of a contiguous CPU tensor, without a copy."""
    import torch

    return tensor.flatten().view(torch.uint8).numpy().data


def write_file(path: Path, chunks: Iterable[bytes | memoryview]) -> dict[str, Any]:
    """Writes and syncs a new file. Returns its size and checksums, as `File` takes them."""
    checksums: list[int] = []
    size = 0
    with path.open("xb") as stream:
        for data in chunks:
            chunk = memoryview(data)
            while chunk:
                room = BLOCK - size % BLOCK
                part, chunk = chunk[:room], chunk[room:]
                checksums.append(zlib.crc32(part, 0 if room == BLOCK else checksums.pop()))
                size += stream.write(part)
        stream.flush()
        os.fsync(stream.fileno())
    return {"size": size, "checksums": "".join(f"{crc:08x}" for crc in checksums)}


def open_safetensors(path: Path) -> dict[str, FileTensor]:
    """The tensors in another tool's safetensors file. A dtype that is not in `DTYPES` keeps its safetensors code."""
    from safetensors import SafetensorError, safe_open

    try:
        # Python opens the file too, because safe_open reports any failure to open it as a missing file.
        with reading(path), path.open("rb"), safe_open(path, framework="numpy") as reader:
            file = File(path, path.stat().st_size)
            slices = {name: reader.get_slice(name) for name in reader.offset_keys()}
    except SafetensorError as error:
        raise Damaged(
            f"{path} is not an intact safetensors file ({error}). It may be truncated, or a Git LFS pointer. "
            "Download or copy it again."
        ) from None
    dtypes = {code: name for name, (code, _) in DTYPES.items()}
    tensors = {}
    offset = file.size  # safe_open has checked that the tensors lie back to back, up to the end of the file.
    for name, view in reversed(slices.items()):
        code = view.get_dtype()
        bits = re.search(r"\d+", code)  # The first number in a code such as BF16 or F8_E4M3. Only BOOL has none.
        offset -= math.prod(view.get_shape()) * (int(bits[0]) if bits else 8) // 8
        tensors[name] = FileTensor(file, offset, dtypes.get(code, code), tuple(view.get_shape()))
    return tensors
