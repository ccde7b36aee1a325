"""A MosaicML MDS folder, read as one list of rows."""

import hashlib
import json
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path

import numpy as np

from megalm.data.cache import Cache
from megalm.data.pretraining.indexed import Mapper
from megalm.data.pretraining.masks import Row
from megalm.data.pretraining.mds_format import DamagedShard, Shard, check_header, read_index, read_row, shard_blocks
from megalm.errors import UserError

SMALL_BYTES = 32 << 20  # Folders up to this size are decompressed in memory, and raw shards' hashes are checked.
HASHES = hashlib.algorithms_guaranteed - {"shake_128", "shake_256"}


class Mds:
    """Shards are memory-mapped. A compressed shard is first decompressed into the cache, once."""

    record = None

    def __init__(self, name: str, folder: Path, cache: Cache, mapped: Mapper) -> None:
        self.name = name
        self.cache = cache
        self._mapped = mapped
        self.shards = read_index(folder)
        self._first_rows = [0, *accumulate(shard.rows for shard in self.shards)]
        self.count = self._first_rows[-1]
        self.small = sum(shard.size for shard in self.shards) <= SMALL_BYTES
        self.has_boundaries = all("indices" in shard.columns["column_names"] for shard in self.shards)
        self.packed_bytes = sum(shard.size for shard in self.shards if shard.compression)
        self.fingerprint = self._fingerprint()
        self._loaded: dict[int, str | np.ndarray] = {}  # By shard index: a file to memory-map, or the content.

    def __getitem__(self, number: int) -> Row:
        index = bisect_right(self._first_rows, number) - 1
        shard, row = self.shards[index], number - self._first_rows[index]
        if index not in self._loaded:
            with _naming(shard):
                self._loaded[index] = self._load(index)
        with _naming(shard, f" in row {row}"):
            return read_row(shard, self._content(self._loaded[index]), row)

    def scan(self) -> Iterator[Row]:
        """Every row, with each shard checked against its hash. It writes nothing and holds one shard at a time."""
        for shard in self.shards:
            with _naming(shard):
                content = _read_whole(shard)
                check_header(shard, content)
                yield from (read_row(shard, content, number) for number in range(shard.rows))

    def _fingerprint(self) -> str:
        """Hashes index.json and the start of a few shards: index.json alone may be equal for two folders."""
        digest = hashlib.sha256(json.dumps([(s.rows, s.size, s.hashes) for s in self.shards], sort_keys=True).encode())
        for shard in self.shards[:: len(self.shards) // 4 + 1]:
            with _naming(shard):
                digest.update(next(shard_blocks(shard, min(4 * shard.rows + (1 << 16), shard.size))))
        return digest.hexdigest()[:32]

    def _load(self, index: int) -> str | np.ndarray:
        shard = self.shards[index]
        loaded: str | np.ndarray = str(shard.path)
        if shard.compression:
            loaded = _read_whole(shard) if self.small and not self.cache.chosen else self._decompress_to_cache(index)
        elif self.small:  # Checks the hash. For large raw shards, that would make every rank read all the data.
            _read_whole(shard)
        check_header(shard, self._content(loaded))
        return loaded

    def _decompress_to_cache(self, index: int) -> str:
        shard = self.shards[index]
        path = self.cache.path("shard", (self.fingerprint, index, shard.path.stat().st_mtime_ns))
        try:
            if not path.is_file() or path.stat().st_size != shard.size:
                self.cache.store(path, _verified_blocks(shard))
        except OSError as error:
            raise UserError(
                f"cannot decompress {shard.path} into {self.cache.folder}: {error.strerror}. "
                f"Give --data-cache-path a folder with room for {self.packed_bytes:,} bytes."
            ) from None
        return str(path)

    def _content(self, loaded: str | np.ndarray) -> np.ndarray:
        return self._mapped(loaded) if isinstance(loaded, str) else loaded


def _verified_blocks(shard: Shard) -> Iterator[bytes]:
    algorithm = min(HASHES & set(shard.hashes), default=None)
    digest = hashlib.new(algorithm, usedforsecurity=False) if algorithm else None
    for block in shard_blocks(shard, 1 << 20):
        if digest:
            digest.update(block)
        yield block
    if digest and digest.hexdigest() != shard.hashes[str(algorithm)]:
        raise DamagedShard(f"its {algorithm} is not the one in index.json")


def _read_whole(shard: Shard) -> np.ndarray:
    return np.frombuffer(b"".join(_verified_blocks(shard)), np.uint8)


@contextmanager
def _naming(shard: Shard, where: str = "") -> Iterator[None]:
    try:
        yield
    except DamagedShard as error:
        raise UserError(f"{shard.path} is damaged{where}: {error}. Copy or write it again.") from None
