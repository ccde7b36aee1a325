"""A MosaicML MDS folder, read as one list of rows."""

import hashlib
import json
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path

import numpy as np

from megalm.data.cache import Cache
from megalm.data.pretraining.indexed import Mapper
from megalm.data.pretraining.masks import Row
from megalm.data.pretraining.mds_format import CODECS, DamagedShard, Shard, check_header, read_index, read_row, unpacked
from megalm.errors import UserError

SMALL_BYTES = 32 << 20
HASHES = hashlib.algorithms_guaranteed - {"shake_128", "shake_256"}


class Mds:
    """A compressed shard is unpacked once, into the cache, and from then on is mapped like a raw one."""

    record = None

    def __init__(self, name: str, folder: Path, cache: Cache, mapped: Mapper) -> None:
        self.name, self.folder, self.cache, self._mapped = name, folder, cache, mapped
        self.shards = [shard for shard in read_index(folder) if shard.rows]
        self._files = [self._find(shard) for shard in self.shards]
        self._firsts = [0, *accumulate(shard.rows for shard in self.shards)]
        self.count = self._firsts[-1]
        self.small = sum(shard.size for shard in self.shards) <= SMALL_BYTES
        self.has_boundaries = all("indices" in shard.columns["column_names"] for shard in self.shards)
        self.packed_bytes = sum(shard.size for number, shard in enumerate(self.shards) if self._packing(number))
        self.fingerprint = self._fingerprint()
        self._ready: dict[int, str | np.ndarray] = {}  # a file to map, or the bytes themselves

    def __getitem__(self, number: int) -> Row:
        part = bisect_right(self._firsts, number) - 1
        with self._blaming(part):
            if part not in self._ready:
                self._ready[part] = self._prepare(part)
        with self._blaming(part, f" in row {number - self._firsts[part]}"):
            return read_row(self.shards[part], self._content(self._ready[part]), number - self._firsts[part])

    def scan(self) -> Iterator[Row]:
        """Every row, with each shard checked against its hash. It writes nothing and holds one shard at a time."""
        for part, shard in enumerate(self.shards):
            with self._blaming(part):
                content = np.frombuffer(b"".join(self._verified(part)), np.uint8)
                check_header(shard, content)
                yield from (read_row(shard, content, number) for number in range(shard.rows))

    def _find(self, shard: Shard) -> Path:
        for name, size in (shard.name, shard.size), (shard.packed_name, shard.packed_size):
            if name is None or not (path := self.folder / name).is_file():
                continue
            if path.stat().st_size != size:
                raise UserError(
                    f"{path} is truncated or damaged: it has {path.stat().st_size:,} bytes, and index.json gives it "
                    f"{size:,}. Copy it again."
                )
            if name != shard.name and shard.compression not in CODECS:
                raise UserError(f"{path} is compressed with {shard.compression!r}. Use one of {', '.join(CODECS)}.")
            return path
        raise UserError(f"{self.folder / (shard.packed_name or shard.name)} is missing. Copy the whole MDS folder.")

    def _packing(self, part: int) -> str | None:
        """The compression of the file that is on the disk."""
        shard = self.shards[part]
        return None if self._files[part] == self.folder / shard.name else shard.compression

    def _fingerprint(self) -> str:
        """The index, and the first rows of a few shards: without hashes, two folders can have the same index."""
        digest = hashlib.sha256(json.dumps([(s.rows, s.size, s.hashes) for s in self.shards], sort_keys=True).encode())
        for part in range(0, len(self.shards), len(self.shards) // 4 + 1):
            wanted, head = min(4 * self.shards[part].rows + (1 << 16), self.shards[part].size), bytearray()
            with self._blaming(part):
                for block in self._blocks(part, 1 << 16):
                    head += block
                    if len(head) >= wanted:
                        break
            digest.update(head[:wanted])
        return digest.hexdigest()[:32]

    def _blocks(self, part: int, block: int) -> Iterator[bytes]:
        if compression := self._packing(part):
            yield from unpacked(self._files[part], compression, self.shards[part].size, block)
        else:
            with self._files[part].open("rb") as file:
                yield from iter(lambda: file.read(block), b"")

    def _verified(self, part: int) -> Iterable[bytes]:
        hashes = self.shards[part].hashes
        kind = min(HASHES & set(hashes), default=None)
        digest = hashlib.new(kind, usedforsecurity=False) if kind else None
        for block in self._blocks(part, 1 << 20):
            if digest:
                digest.update(block)
            yield block
        if digest and digest.hexdigest() != hashes[str(kind)]:
            raise DamagedShard(f"its {kind} is not the one in index.json")

    def _prepare(self, part: int) -> str | np.ndarray:
        ready: str | np.ndarray = str(self._files[part])
        if self._packing(part):
            in_memory = self.small and not self.cache.chosen
            ready = np.frombuffer(b"".join(self._verified(part)), np.uint8) if in_memory else self._unpack(part)
        elif self.small:  # Otherwise every rank would read each raw shard whole, for the few rows that it needs.
            for _ in self._verified(part):
                pass
        check_header(self.shards[part], self._content(ready))
        return ready

    def _unpack(self, part: int) -> str:
        path = self.cache.path("shard", (self.fingerprint, part, self._files[part].stat().st_mtime_ns))
        try:
            if not path.is_file() or path.stat().st_size != self.shards[part].size:
                self.cache.store(path, self._verified(part))
        except OSError as error:
            raise UserError(
                f"cannot unpack {self._files[part]} into {self.cache.folder}: {error.strerror}. "
                f"Give --data-cache-path a folder with room for {self.packed_bytes:,} bytes."
            ) from None
        return str(path)

    def _content(self, ready: str | np.ndarray) -> np.ndarray:
        return self._mapped(ready) if isinstance(ready, str) else ready

    @contextmanager
    def _blaming(self, part: int, where: str = "") -> Iterator[None]:
        try:
            yield
        except DamagedShard as error:
            raise UserError(f"{self._files[part]} is damaged{where}: {error}. Copy or write it again.") from None
