"""Files derived from data. They are named by all that they depend on and appear whole, so ranks may race for them."""

import hashlib
import json
import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from megalm.data.pretraining.indexed import map_file
from megalm.data.shuffle import Key
from megalm.errors import UserError
from megalm.files import atomic_write

VERSION = 1
CHECKSUM_BYTES = 4
MAPPED_FROM = 1 << 20  # A map is shared by a node's ranks, but holds a file descriptor.

Parts = Callable[[], Iterable[np.ndarray]]


@dataclass(frozen=True)
class Cache:
    folder: Path
    chosen: bool  # by the user

    def path(self, kind: str, key: Key) -> Path:
        return self.folder / f"{kind}-{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]}.v{VERSION}"

    def store(self, path: Path, parts: Iterable[bytes]) -> None:
        with atomic_write(path) as aside, aside.open("wb") as file:
            file.writelines(parts)

    def table(self, kind: str, key: Key, dtype: DTypeLike, build: Parts, keep: bool) -> np.ndarray:
        """What `build` yields, joined. It is built again if its file is damaged, and stays in memory if unwritable."""
        path = self.path(kind, key)
        content = _intact(path) if keep else None
        if keep and content is None:
            try:
                self.store(path, _with_checksum(part.astype(dtype).tobytes() for part in build()))
                content = _intact(path)
            except OSError:
                pass
        return np.concatenate(list(build()), dtype=dtype) if content is None else content.view(dtype)


def open_cache(chosen: str | None) -> Cache:
    if chosen is None:
        return Cache(Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "megalm", "data"), False)
    folder = Path(chosen).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"cannot make --data-cache-path {chosen}: {error.strerror}. Name a writable folder.") from None
    return Cache(folder, True)


def _with_checksum(parts: Iterable[bytes]) -> Iterator[bytes]:
    checksum = 0
    for part in parts:
        checksum = zlib.crc32(part, checksum)
        yield part
    yield checksum.to_bytes(CHECKSUM_BYTES, "little")


def _intact(path: Path) -> np.ndarray | None:
    try:
        stored = map_file(str(path)) if path.stat().st_size >= MAPPED_FROM else np.fromfile(path, np.uint8)
    except OSError:
        return None
    content, checksum = stored[:-CHECKSUM_BYTES], stored[-CHECKSUM_BYTES:].tobytes()
    return content if len(content) and zlib.crc32(content.data).to_bytes(CHECKSUM_BYTES, "little") == checksum else None
