"""Encoded fine-tuning examples in a cache file, their held-out split, and their order in each epoch.

The file holds each array's concatenated values and its offsets, then a JSON footer and the footer's length.
"""

import hashlib
import json
import math
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from megalm.data.cache import load_or_build, read_checksummed, write_checksummed
from megalm.data.datafile import DataFile, Stamp, StoredArray, changed_error
from megalm.data.shuffle import Shuffle
from megalm.errors import UserError

VERSION = 2
LENGTH_BYTES = 8
ALIGNMENT = 8
Arrays = Mapping[str, np.ndarray]
_shuffle = lru_cache(8)(Shuffle)


@dataclass(frozen=True)
class Rows:
    """A sequence of examples, each a few named flat arrays. Pickling sends the path and not the data."""

    path: Path
    stamp: Stamp
    size: int
    digest: str  # SHA-256 of the examples, without the footer. Checkpoints store it.
    notes: dict[str, Any]  # Counts of truncated, dropped and bad rows, warnings, and a hash of the inputs.
    places: dict[str, tuple[str, int, int]]  # For each array: its dtype, and where its values and its offsets start.

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        """One example, as read-only arrays."""
        return {name: values[slice(*offsets[index : index + 2])] for name, (values, offsets) in self.columns.items()}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "columns"}

    @cached_property
    def columns(self) -> dict[str, tuple[StoredArray, StoredArray]]:
        """For each name, all examples' values concatenated, and the `size + 1` offsets that divide them."""
        file = DataFile(str(self.path), self._current_stamp(), in_cache=True)
        columns = {}
        for name, (dtype, values_start, offsets_start) in self.places.items():
            offsets = StoredArray(file, "<i8", self.size + 1, offsets_start)
            columns[name] = StoredArray(file, dtype, int(offsets[-1:][0]), values_start), offsets
        return columns

    def _current_stamp(self) -> Stamp:
        """Another job may have rebuilt the cache entry since it was loaded, which is harmless if the rows are equal."""
        with suppress(OSError):
            if Stamp.of(self.path).matches(self.stamp):
                return self.stamp
        if (rebuilt := _load(self.path)) is None or rebuilt.digest != self.digest:
            raise changed_error(self.path)
        return rebuilt.stamp


def cached_rows(path: Path, dtypes: Mapping[str, str], build: Callable[[dict[str, Any]], Iterable[Arrays]]) -> Rows:
    """Opens the rows at `path`. If they are not cached, `build(notes)` yields the examples and fills in `notes`."""
    try:
        return load_or_build(path, _load, lambda: write_checksummed(path, _serialize(path.parent, dtypes, build)))
    except OSError as error:
        raise UserError(
            f"cannot write the encoded rows in {path.parent}: {error.strerror}. Nothing of them is kept, and the "
            "cache's other entries are unchanged. Free some space, or use another --data-cache-path."
        ) from None


def _serialize(scratch: Path, dtypes: Mapping[str, str], build: Callable[..., Iterable[Arrays]]) -> Iterator[bytes]:
    """The bytes of the cache file. Each array is spooled to a file in `scratch`, to keep it out of memory."""
    footer: dict[str, Any] = {"version": VERSION, "notes": {}, "places": {}}
    with ExitStack() as stack:
        spools = {name: stack.enter_context(tempfile.TemporaryFile(dir=scratch)) for name in dtypes}
        offsets = {name: [0] for name in dtypes}
        for example in build(footer["notes"]):
            for name, dtype in dtypes.items():
                array = np.asarray(example[name], dtype)
                spools[name].write(array.tobytes())
                offsets[name].append(offsets[name][-1] + array.size)
        digest = hashlib.sha256()
        start = 0
        for name, spool in spools.items():
            spool.write(bytes(-spool.tell() % ALIGNMENT))
            footer["places"][name] = (np.dtype(dtypes[name]).str, start, start + spool.tell())
            spool.write(np.array(offsets[name], "<i8").tobytes())
            start += spool.tell()
            spool.seek(0)
            while block := spool.read(1 << 22):
                digest.update(block)
                yield block
    encoded = json.dumps(footer | {"size": len(offsets[name]) - 1, "digest": digest.hexdigest()}).encode()
    yield encoded + len(encoded).to_bytes(LENGTH_BYTES, "little")


def _load(path: Path) -> Rows | None:
    if (content := read_checksummed(path)) is None:
        return None
    length = int.from_bytes(content[-LENGTH_BYTES:].tobytes(), "little")
    footer = json.loads(content[-LENGTH_BYTES - length : -LENGTH_BYTES].tobytes())
    return Rows(path, content.file.stamp, **footer) if footer.pop("version") == VERSION else None


class RowId(NamedTuple):
    rows: Rows
    number: int

    def read(self) -> Arrays:
        return self.rows[self.number]


@dataclass(frozen=True)
class Subset:
    """All the rows in order or, with `span`, a range of one fixed permutation of the rows."""

    rows: Rows
    span: range | None = None

    def __len__(self) -> int:
        return len(self.rows if self.span is None else self.span)

    def read(self, indices: Sequence[int]) -> list[Arrays]:
        return [row.read() for row in self.locate(indices)]

    def locate(self, indices: Sequence[int]) -> list[RowId]:
        row_ids = np.array(indices, np.int64)
        if self.span is not None:
            row_ids = _shuffle(len(self.rows), ("held out",))[row_ids + self.span.start]
        return [RowId(self.rows, row_id) for row_id in row_ids.tolist()]


def hold_out(rows: Rows, share: float) -> tuple[Subset, Subset]:
    """The training and held-out subsets. The split ignores --seed, so that all runs evaluate on the same examples."""
    held = math.ceil(round(share * len(rows), 6))
    return Subset(rows, range(held, len(rows))), Subset(rows, range(held))


def in_epochs(samples: Sequence[int], size: int, seed: int) -> list[int]:
    """Maps a run's sample indices to indices of the `size` examples, which are shuffled anew for each epoch."""
    epochs, indices = np.divmod(np.array(samples, np.int64), size)
    for epoch in np.unique(epochs).tolist():
        indices[epochs == epoch] = _shuffle(size, ("epoch", seed, epoch))[indices[epochs == epoch]]
    return indices.tolist()
