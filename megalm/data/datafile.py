"""Random access to files that must not change during a run.

Reads use pread, because touching a memory map of a truncated file kills the process with SIGBUS. A file's size and
modification time are checked after a read, so bytes from a changed file are never used.
"""

import mmap
import os
import resource
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from megalm.errors import UserError

MAX_OPEN_FILES = 16_384  # Linux allows a process 65,530 memory maps.


class Stamp(NamedTuple):
    size: int
    mtime_ns: int
    ctime_ns: int
    inode: int

    @classmethod
    def of(cls, file: str | os.PathLike | int) -> "Stamp":
        status = os.stat(file)
        return cls(status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)

    def matches(self, other: "Stamp") -> bool:
        # chmod changes only the ctime, and some FUSE file systems renumber inodes. A rename over a file changes both.
        same_file = self.inode == other.inode or self.ctime_ns == other.ctime_ns
        return same_file and self.size == other.size and self.mtime_ns == other.mtime_ns


def changed_error(path: str | os.PathLike) -> UserError:
    return UserError(
        f"{path} was changed, replaced or deleted while it was in use. Run the command again: training resumes "
        "from its last checkpoint, and needs --allow-data-change if the data is different."
    )


class _Descriptor:
    """An open file, which is closed when nothing refers to it."""

    def __init__(self, path: str, expected: Stamp, in_cache: bool) -> None:
        try:
            self.number = os.open(path, os.O_RDONLY)
        except FileNotFoundError:
            raise changed_error(path) from None
        weakref.finalize(self, os.close, self.number)
        self.stamp = Stamp.of(self.number)
        rebuilt = in_cache and self.stamp.size == expected.size and self.stamp.inode != expected.inode
        if not (rebuilt or self.stamp.matches(expected)):
            raise changed_error(path)

    @cached_property
    def mapped(self) -> mmap.mmap:
        return mmap.mmap(self.number, self.stamp.size, access=mmap.ACCESS_READ)


Opener = Callable[[str, Stamp, bool], _Descriptor]


def recent_files() -> Opener:
    """Opens files through an LRU cache, because a corpus may exceed the open-file limit."""
    allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return lru_cache(min(allowed // 4, MAX_OPEN_FILES) if allowed > 0 else MAX_OPEN_FILES)(_Descriptor)


@dataclass(frozen=True, eq=False)
class DataFile:
    """A file as it was when `stamp` was taken. It is opened on the first read."""

    path: str
    stamp: Stamp
    opener: Opener = field(default_factory=recent_files)
    # Another process may rename an identical cache entry over this one, so only changes in place count.
    in_cache: bool = False

    def read(self, start: int, size: int) -> bytes:
        """Reads bytes from the file. They may be used only after a later `check` has passed."""
        descriptor = self._descriptor()
        content = b""
        try:
            while missing := size - len(content):  # Linux returns at most 2 GiB for each call.
                if not (more := os.pread(descriptor.number, missing, start + len(content))):
                    raise changed_error(self.path)
                content += more
        except OSError as error:
            self.check()
            raise OSError(error.errno, error.strerror, self.path) from None
        return content

    def mapped(self) -> mmap.mmap:
        """The whole file, for immediate use."""
        self.check()
        return self._descriptor().mapped

    def check(self) -> None:
        descriptor = self._descriptor() if self.in_cache else None
        file, expected = (descriptor.number, descriptor.stamp) if descriptor else (self.path, self.stamp)
        with suppress(OSError):
            if Stamp.of(file).matches(expected):
                return
        raise changed_error(self.path)

    def _descriptor(self) -> _Descriptor:
        return self.opener(self.path, self.stamp, self.in_cache)


@contextmanager
def unchanged(files: Iterable[DataFile]) -> Iterator[None]:
    """Checks `files` after the block. A change replaces any other error, since it is the likely cause."""
    try:
        yield
    finally:
        for file in files:
            file.check()


@dataclass(frozen=True)
class StoredArray:
    """A flat array in a DataFile. Every access checks the file: a slice is copied, and other indices use a map."""

    file: DataFile
    dtype: DTypeLike
    count: int
    start: int = 0  # The array's offset in the file, in bytes.

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, slice) or index.step:
            return np.asarray(self)[index]
        items, width = range(self.count)[index], np.dtype(self.dtype).itemsize
        content = self.file.read(self.start + items.start * width, len(items) * width)
        self.file.check()
        return np.frombuffer(content, self.dtype)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        array = np.frombuffer(self.file.mapped(), self.dtype, self.count, self.start)
        return array.astype(self.dtype if dtype is None else dtype, copy=bool(copy))
