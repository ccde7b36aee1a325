"""A MosaicML MDS folder, read as one list of rows."""

import hashlib
import json
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path

from megalm.data.cache import Cache
from megalm.data.datafile import DataFile, Opener, Stamp, unchanged
from megalm.data.pretraining.masks import Row
from megalm.data.pretraining.mds_format import (
    DamagedShard,
    Read,
    Shard,
    check_header,
    check_row_count,
    read_index,
    read_row,
    shard_blocks,
)
from megalm.errors import UserError

SMALL_BYTES = 32 << 20  # Folders up to this size are decompressed in memory, and raw shards' hashes are checked.
MAX_COUNTED_SHARDS = 256  # With more, a raw shard's row count is checked only when the shard is first read.
HASHES = hashlib.algorithms_guaranteed - {"shake_128", "shake_256"}


class Mds:
    """Rows are read from the shards on demand. A compressed shard is first decompressed into the cache, once."""

    record = None

    def __init__(self, name: str, folder: Path, cache: Cache, opener: Opener) -> None:
        self.name = name
        self.cache = cache
        self._opener = opener
        listed = read_index(folder)
        self.shards = [shard for shard in listed if shard.rows]
        self._files = [DataFile(str(shard.path), shard.stamp, opener) for shard in self.shards]
        self._first_rows = [0, *accumulate(shard.rows for shard in self.shards)]
        self.count = self._first_rows[-1]
        self.small = sum(shard.size for shard in self.shards) <= SMALL_BYTES
        self.has_boundaries = all("indices" in shard.columns["column_names"] for shard in self.shards)
        self.packed_bytes = sum(shard.size for shard in self.shards if shard.compression)
        self.fingerprint = self._fingerprint()
        self._readers: dict[int, Read] = {}  # The open readers, by shard index.
        self._decompressed: dict[int, DataFile] = {}  # The shards' copies in the cache.
        for shard in listed:
            if not shard.rows or self.small or (not shard.compression and len(listed) <= MAX_COUNTED_SHARDS):
                with _naming(shard):
                    check_row_count(shard, next(shard_blocks(shard, 4)))

    def __getitem__(self, number: int) -> Row:
        return self.read([number])[0]

    def read(self, numbers: Sequence[int]) -> list[Row]:
        """Reads the rows with these numbers, and checks once for each shard file that it has not changed."""
        indices = [bisect_right(self._first_rows, number) - 1 for number in numbers]
        rows = []
        with unchanged(self._files_of(set(indices))):
            for index, number in zip(indices, numbers, strict=True):
                shard, row = self.shards[index], number - self._first_rows[index]
                if index not in self._readers:
                    with _naming(shard):
                        self._readers[index] = self._load(index)
                with _naming(shard, f" in row {row}"):
                    rows.append(read_row(shard, self._readers[index], row))
        return rows

    def scan(self) -> Iterator[Row]:
        """Every row, with each shard checked against its hash. It writes nothing and holds one shard at a time."""
        for index, shard in enumerate(self.shards):
            with _naming(shard):
                read = self._in_memory(index)
                check_header(shard, read)
                yield from (read_row(shard, read, number) for number in range(shard.rows))

    def _files_of(self, indices: set[int]) -> Iterator[DataFile]:
        yield from (self._files[index] for index in indices)
        yield from (self._decompressed[index] for index in indices if index in self._decompressed)

    def _fingerprint(self) -> str:
        """Hashes index.json and the start of a few shards: index.json alone may be equal for two folders."""
        digest = hashlib.sha256(json.dumps([(s.rows, s.size, s.hashes) for s in self.shards], sort_keys=True).encode())
        for shard in self.shards[:: len(self.shards) // 4 + 1]:
            with _naming(shard):
                digest.update(next(shard_blocks(shard, min(4 * shard.rows + (1 << 16), shard.size))))
        return digest.hexdigest()[:32]

    def _load(self, index: int) -> Read:
        shard = self.shards[index]
        read: Read = self._files[index].read
        if shard.compression and self.small and not self.cache.chosen:
            read = self._in_memory(index)
        elif shard.compression:
            self._decompressed[index] = self._decompress_to_cache(index)
            read = self._decompressed[index].read
        elif self.small:  # Only small shards are hashed: for large ones, every rank would read all the data.
            self._in_memory(index)
        check_header(shard, read)
        return read

    def _in_memory(self, index: int) -> Read:
        content = b"".join(self._verified_blocks(index))
        return lambda start, size: content[start : start + size]

    def _decompress_to_cache(self, index: int) -> DataFile:
        shard = self.shards[index]
        path = self.cache.path("shard", (self.fingerprint, index, shard.stamp.mtime_ns))
        try:
            if not path.is_file() or path.stat().st_size != shard.size:
                self.cache.store(path, self._verified_blocks(index))
            return DataFile(str(path), Stamp.of(path), self._opener, in_cache=True)
        except OSError as error:
            raise UserError(
                f"cannot decompress {shard.path} into {self.cache.folder}: {error.strerror}. Shards that are already "
                f"there are kept. Give --data-cache-path a folder with room for {self.packed_bytes:,} bytes."
            ) from None

    def _verified_blocks(self, index: int) -> Iterator[bytes]:
        shard = self.shards[index]
        algorithm = min(HASHES & set(shard.hashes), default=None)
        digest = hashlib.new(algorithm, usedforsecurity=False) if algorithm else None
        with unchanged([self._files[index]]):
            for block in shard_blocks(shard, 1 << 20):
                if digest:
                    digest.update(block)
                yield block
        if digest and digest.hexdigest() != shard.hashes[str(algorithm)]:
            raise DamagedShard(f"its {algorithm} is not the one in index.json")


@contextmanager
def _naming(shard: Shard, where: str = "") -> Iterator[None]:
    try:
        yield
    except DamagedShard as error:
        raise UserError(f"{shard.path} is damaged{where}: {error}. Copy or write it again.") from None
