"""The data cache. An entry is named by a hash of everything that it depends on, and is written atomically."""

import errno
import hashlib
import json
import os
import sys
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np

from megalm.data.datafile import DataFile, Stamp, StoredArray
from megalm.data.shuffle import Key
from megalm.errors import UserError
from megalm.files import DISK_FULL, atomic_write, file_lock

NAME_VERSION = 1
ARRAY_VERSION = 2
CHECKSUM_BYTES = 32
BLOCK_BYTES = 1 << 22
MIN_MAPPED_BYTES = 1 << 20  # A node's ranks share a memory map, but each map holds a file descriptor.
T = TypeVar("T")


@dataclass(frozen=True)
class Cache:
    folder: Path
    chosen: bool  # Whether the user named the folder with --data-cache-path.

    def path(self, kind: str, key: Key) -> Path:
        return self.folder / f"{kind}-{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]}.v{NAME_VERSION}"

    def store(self, path: Path, parts: Iterable[bytes]) -> None:
        with atomic_write(path) as temporary, temporary.open("wb") as file:
            file.writelines(parts)

    def array(
        self, kind: str, key: Key, dtype: str, build: Callable[[], Iterable[np.ndarray]]
    ) -> np.ndarray | StoredArray:
        """The chunks that `build` yields, concatenated. The array stays in memory if the cache cannot be written."""
        path = self.path(kind, (ARRAY_VERSION, *key))

        def write() -> None:
            write_checksummed(path, (chunk.astype(dtype).tobytes() for chunk in build()))

        try:  # No lock: an index takes seconds to build, less than many ranks take to queue.
            content = load_or_build(path, read_checksummed, write, lock=False)
        except OSError as error:
            if error.errno in DISK_FULL:
                advice = "The index is kept in memory instead. Free some space, or give another --data-cache-path"
                print(f"warning: cannot write {path}: {error.strerror}. {advice}.", file=sys.stderr)
            return np.concatenate(list(build()), dtype=dtype)
        array = StoredArray(content.file, dtype, len(content) // np.dtype(dtype).itemsize)
        return array if len(content) >= MIN_MAPPED_BYTES else array[:]


def open_cache(chosen: str | None) -> Cache:
    if chosen is None:
        return Cache(Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "megalm", "data"), False)
    folder = Path(chosen).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"cannot make --data-cache-path {chosen}: {error.strerror}. Name a writable folder.") from None
    return Cache(folder, True)


def load_or_build(path: Path, load: Callable[[Path], T | None], build: Callable[[], object], lock: bool = True) -> T:
    """Runs `build` if `load` finds the entry missing or damaged. With `lock`, one process builds and the rest wait."""
    if (entry := load(path)) is None:
        with file_lock(path, wait=True) if lock else nullcontext():
            if (entry := load(path)) is None:
                build()
                entry = load(path)
    if entry is None:
        raise OSError(errno.EIO, "the file does not read back as it was written", str(path))
    return entry


def write_checksummed(path: Path, parts: Iterable[bytes]) -> None:
    """Writes the parts, and then their SHA-256."""
    checksum = hashlib.sha256()
    with atomic_write(path) as temporary, temporary.open("wb") as file:
        for part in parts:
            file.write(part)
            checksum.update(part)
        file.write(checksum.digest())


def read_checksummed(path: Path) -> StoredArray | None:
    """The bytes that `write_checksummed` was given, or None if the file is missing, unreadable or damaged."""
    checksum = hashlib.sha256()
    try:
        file = DataFile(str(path), Stamp.of(path), in_cache=True)
        content = StoredArray(file, np.uint8, max(file.stamp.size - CHECKSUM_BYTES, 0))
        for start in range(0, len(content), BLOCK_BYTES):
            checksum.update(content[start : start + BLOCK_BYTES])
        return content if checksum.digest() == file.read(len(content), CHECKSUM_BYTES) else None
    except (OSError, UserError):
        return None
