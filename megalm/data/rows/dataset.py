"""Rows, encoded once into a memory-mapped file that is named by all that it depends on.

The file holds each array's values end to end and its offsets, then a JSON footer, the footer's length and a SHA-256
of all that.
"""

import fcntl
import hashlib
import json
import math
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from megalm.data.pretraining.indexed import map_file
from megalm.data.shuffle import Key, Shuffle
from megalm.errors import UserError
from megalm.files import atomic_write

VERSION = 1
LENGTH_BYTES, CHECKSUM_BYTES, ALIGNMENT = 8, 32, 8
Arrays = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Rows:
    """A sequence of examples, each a few named flat arrays. It pickles as its path."""

    path: Path
    size: int
    digest: str  # Of the examples alone.
    notes: dict[str, Any]  # What the builder counted.
    places: dict[str, tuple[str, int, int]]  # For each array: its dtype, and where its values and its offsets start.

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        """Read-only views."""
        return {name: values[edges[index] : edges[index + 1]] for name, (values, edges) in self.columns.items()}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "columns"}

    @cached_property
    def columns(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """For each name, all examples' values end to end, and the size + 1 offsets between them."""
        content, columns = map_file(str(self.path)), {}
        for name, (dtype, start, middle) in self.places.items():
            edges = np.frombuffer(content, "<i8", self.size + 1, middle)
            columns[name] = np.frombuffer(content, dtype, int(edges[-1]), start), edges
        return columns


def cached_rows(path: Path, dtypes: Mapping[str, str], build: Callable[[dict[str, Any]], Iterable[Arrays]]) -> Rows:
    """`build` yields the examples, and fills in the notes that it is given. It runs only if `path` is not whole."""
    try:
        if (rows := _open(path)) is None:
            with _locked(path):
                if (rows := _open(path)) is None:
                    notes: dict[str, Any] = {}
                    _write(path, dtypes, build(notes), notes)
                    rows = _open(path)
    except OSError as error:
        raise UserError(
            f"cannot write the encoded rows in {path.parent}: {error.strerror}. Use another --data-cache-path."
        ) from None
    if rows is None:
        raise UserError(f"{path} does not read back as it was written. Use another --data-cache-path.")
    return rows


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """The system releases a dead builder's lock. Where locks do not work, each rank builds the same file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_name(f".{path.name}.lock").open("a") as lock:
        with suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _write(path: Path, dtypes: Mapping[str, str], examples: Iterable[Arrays], notes: dict[str, Any]) -> None:
    with ExitStack() as stack:
        spools = {name: stack.enter_context(tempfile.TemporaryFile(dir=path.parent)) for name in dtypes}
        edges = {name: [0] for name in dtypes}
        for example in examples:
            for name, dtype in dtypes.items():
                array = np.asarray(example[name], dtype)
                spools[name].write(array.tobytes())
                edges[name].append(edges[name][-1] + array.size)

        checksum, places = hashlib.sha256(), {}
        with atomic_write(path) as aside, aside.open("wb") as file:

            def add(data: bytes) -> None:
                file.write(data)
                checksum.update(data)

            for name, spool in spools.items():
                start = file.tell()
                spool.seek(0)
                while block := spool.read(1 << 22):
                    add(block)
                add(bytes(-file.tell() % ALIGNMENT))
                places[name] = (np.dtype(dtypes[name]).str, start, file.tell())
                add(np.array(edges[name], "<i8").tobytes())
            size = len(next(iter(edges.values()))) - 1
            entries = {"size": size, "digest": checksum.hexdigest(), "notes": notes, "places": places}
            footer = json.dumps({"version": VERSION, **entries}).encode()
            add(footer + len(footer).to_bytes(LENGTH_BYTES, "little"))
            file.write(checksum.digest())


def _open(path: Path) -> Rows | None:
    """None if the file is absent or damaged."""
    if not path.is_file():
        return None
    stored = map_file(str(path))
    content = stored[:-CHECKSUM_BYTES]
    if hashlib.sha256(content.data).digest() != stored[-CHECKSUM_BYTES:].tobytes():
        return None
    length = int.from_bytes(content[-LENGTH_BYTES:].tobytes(), "little")
    footer = json.loads(content[-LENGTH_BYTES - length : -LENGTH_BYTES].tobytes())
    return Rows(path, **footer) if footer.pop("version") == VERSION else None


@dataclass(frozen=True)
class Subset:
    """Some of the rows: all of them in order, or a stretch of one fixed permutation."""

    rows: Rows
    stretch: range | None = None

    def __len__(self) -> int:
        return len(self.rows if self.stretch is None else self.stretch)

    def read(self, indices: Sequence[int]) -> list[Arrays]:
        places = np.array(indices, np.int64)
        if self.stretch is not None:
            places = _shuffle(len(self.rows), ("held out",))[places + self.stretch.start]
        return [self.rows[place] for place in places.tolist()]


def hold_out(rows: Rows, share: float) -> tuple[Subset, Subset]:
    """The training part and the held-out part. No seed moves them, so that runs are compared on the same examples."""
    held = math.ceil(round(share * len(rows), 6))
    return Subset(rows, range(held, len(rows))), Subset(rows, range(held))


def in_epochs(samples: Sequence[int], size: int, seed: int) -> list[int]:
    """The examples that these sample numbers stand for. Each epoch is a permutation of its own."""
    epochs, places = np.divmod(np.array(samples, np.int64), size)
    for epoch in np.unique(epochs).tolist():
        places[epochs == epoch] = _shuffle(size, ("epoch", seed, epoch))[places[epochs == epoch]]
    return places.tolist()


@lru_cache(8)
def _shuffle(size: int, key: Key) -> Shuffle:
    return Shuffle(size, key)
