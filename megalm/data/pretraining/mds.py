"""A MosaicML MDS folder, read as one list of rows."""

import hashlib
import json
import math
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate, islice
from pathlib import Path

import numpy as np

from megalm.data.cache import Cache
from megalm.data.pretraining import mds_format
from megalm.data.pretraining.indexed import Mapper
from megalm.data.pretraining.masks import Row
from megalm.data.pretraining.mds_format import COMPRESSIONS, DamagedShard, Shard, check_header, read_row
from megalm.errors import UserError

SMALL_BYTES = 32 << 20  # Folders up to this size are decompressed in memory, and raw shards' hashes are checked.
HASHES = hashlib.algorithms_guaranteed - {"shake_128", "shake_256"}


class Mds:
    """Shards are memory-mapped. A compressed shard is first decompressed into the cache, once."""

    record = None

    def __init__(self, name: str, folder: Path, cache: Cache, mapped: Mapper) -> None:
        self.name = name
        self.folder = folder
        self.cache = cache
        self._mapped = mapped
        self.shards = [shard for shard in mds_format.read_index(folder) if shard.rows]
        self._files = [self._find_file(shard) for shard in self.shards]
        self._first_rows = [0, *accumulate(shard.rows for shard in self.shards)]
        self.count = self._first_rows[-1]
        self.small = sum(shard.size for shard in self.shards) <= SMALL_BYTES
        self.has_boundaries = all("indices" in shard.columns["column_names"] for shard in self.shards)
        self.packed_bytes = sum(shard.size for index, shard in enumerate(self.shards) if self._compression(index))
        self.fingerprint = self._fingerprint()
        self._loaded: dict[int, str | np.ndarray] = {}  # By shard index: a file to memory-map, or the content.

    def __getitem__(self, number: int) -> Row:
        index = bisect_right(self._first_rows, number) - 1
        with self._naming_shard(index):
            if index not in self._loaded:
                self._loaded[index] = self._load(index)
        with self._naming_shard(index, f" in row {number - self._first_rows[index]}"):
            return read_row(self.shards[index], self._content(self._loaded[index]), number - self._first_rows[index])

    def scan(self) -> Iterator[Row]:
        """Every row, with each shard checked against its hash. It writes nothing and holds one shard at a time."""
        for index, shard in enumerate(self.shards):
            with self._naming_shard(index):
                content = self._read_whole(index)
                check_header(shard, content)
                yield from (read_row(shard, content, number) for number in range(shard.rows))

    def _find_file(self, shard: Shard) -> Path:
        for name, size in (shard.name, shard.size), (shard.compressed_name, shard.compressed_size):
            if name is None or not (path := self.folder / name).is_file():
                continue
            if path.stat().st_size != size:
                raise UserError(
                    f"{path} is truncated or damaged: it has {path.stat().st_size:,} bytes, and index.json gives it "
                    f"{size:,}. Copy it again."
                )
            if name != shard.name and shard.compression not in COMPRESSIONS:
                supported = ", ".join(COMPRESSIONS)
                raise UserError(f"{path} is compressed with {shard.compression!r}. Use one of {supported}.")
            return path
        raise UserError(f"{self.folder / (shard.compressed_name or shard.name)} is missing. Copy the whole MDS folder.")

    def _compression(self, index: int) -> str | None:
        """The compression of the shard's file, or None if the folder has the raw shard."""
        shard = self.shards[index]
        return None if self._files[index] == self.folder / shard.name else shard.compression

    def _fingerprint(self) -> str:
        """Hashes index.json and the start of a few shards: index.json alone may be equal for two folders."""
        digest = hashlib.sha256(json.dumps([(s.rows, s.size, s.hashes) for s in self.shards], sort_keys=True).encode())
        for index in range(0, len(self.shards), len(self.shards) // 4 + 1):
            wanted = min(4 * self.shards[index].rows + (1 << 16), self.shards[index].size)
            with self._naming_shard(index):
                blocks = islice(self._blocks(index, 1 << 16), math.ceil(wanted / (1 << 16)))
                digest.update(b"".join(blocks)[:wanted])
        return digest.hexdigest()[:32]

    def _blocks(self, index: int, block_size: int) -> Iterator[bytes]:
        if compression := self._compression(index):
            yield from mds_format.decompress_shard(self._files[index], compression, self.shards[index].size, block_size)
        else:
            with self._files[index].open("rb") as file:
                yield from iter(lambda: file.read(block_size), b"")

    def _verified_blocks(self, index: int) -> Iterator[bytes]:
        hashes = self.shards[index].hashes
        algorithm = min(HASHES & set(hashes), default=None)
        digest = hashlib.new(algorithm, usedforsecurity=False) if algorithm else None
        for block in self._blocks(index, 1 << 20):
            if digest:
                digest.update(block)
            yield block
        if digest and digest.hexdigest() != hashes[str(algorithm)]:
            raise DamagedShard(f"its {algorithm} is not the one in index.json")

    def _read_whole(self, index: int) -> np.ndarray:
        return np.frombuffer(b"".join(self._verified_blocks(index)), np.uint8)

    def _load(self, index: int) -> str | np.ndarray:
        loaded: str | np.ndarray = str(self._files[index])
        if self._compression(index):
            in_memory = self.small and not self.cache.chosen
            loaded = self._read_whole(index) if in_memory else self._decompress_to_cache(index)
        elif self.small:  # Checks the hash. For large raw shards, that would make every rank read all the data.
            self._read_whole(index)
        check_header(self.shards[index], self._content(loaded))
        return loaded

    def _decompress_to_cache(self, index: int) -> str:
        path = self.cache.path("shard", (self.fingerprint, index, self._files[index].stat().st_mtime_ns))
        try:
            if not path.is_file() or path.stat().st_size != self.shards[index].size:
                self.cache.store(path, self._verified_blocks(index))
        except OSError as error:
            raise UserError(
                f"cannot decompress {self._files[index]} into {self.cache.folder}: {error.strerror}. "
                f"Give --data-cache-path a folder with room for {self.packed_bytes:,} bytes."
            ) from None
        return str(path)

    def _content(self, loaded: str | np.ndarray) -> np.ndarray:
        return self._mapped(loaded) if isinstance(loaded, str) else loaded

    @contextmanager
    def _naming_shard(self, index: int, where: str = "") -> Iterator[None]:
        try:
            yield
        except DamagedShard as error:
            raise UserError(f"{self._files[index]} is damaged{where}: {error}. Copy or write it again.") from None
