"""The bytes of MosaicML's MDS format: index.json, a shard's header, and a row."""

import bz2
import gzip
import io
import json
import math
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from megalm.data.pretraining.masks import Row
from megalm.errors import UserError

TOKEN_COLUMNS = ("input_ids", "tokens")
COLUMN_KEYS = ("column_names", "column_encodings", "column_sizes")
# By the byte that begins an `ndarray` value of no declared type.
TYPE_BYTES = {bits + signed: f"{'' if signed else 'u'}int{bits}" for bits in (8, 16, 32, 64) for signed in (0, 1)}
INTEGERS = {name: np.dtype(name).newbyteorder("<") for name in TYPE_BYTES.values()}


class DamagedShard(Exception):
    """Bytes that contradict the format. The reader adds where they are."""


@dataclass(frozen=True)
class Shard:
    rows: int
    columns: dict[str, list[Any]]  # by COLUMN_KEYS
    token_column: str
    name: str
    size: int
    hashes: dict[str, str]
    compression: str | None
    packed_name: str | None
    packed_size: int | None


def read_index(folder: Path) -> list[Shard]:
    path = folder / "index.json"
    try:
        index = json.loads(path.read_bytes())
        if index["version"] != 2:
            raise UserError(f"has version {index['version']!r}, and megalm reads MDS version 2.")
        return [_shard(entry) for entry in _typed(index["shards"], list)]
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}.") from None
    except UserError as error:
        raise UserError(f"{path} {error}") from None
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise UserError(f"{path} is damaged, or is no MDS index: {cause}. Copy or write the folder again.") from None


def check_header(shard: Shard, content: np.ndarray) -> None:
    offsets = np.frombuffer(content.data, "<u4", shard.rows + 1, 4)
    if struct.unpack_from("<I", content.data)[0] != shard.rows:
        raise DamagedShard(f"it does not hold the {shard.rows} rows that index.json gives it")
    if offsets[0] < 4 * (shard.rows + 2) or offsets[-1] != len(content) or (offsets[1:] < offsets[:-1]).any():
        raise DamagedShard("its row offsets are out of order")
    try:
        settings = json.loads(content[4 * (shard.rows + 2) : offsets[0]].tobytes() or b"{}")
        agree = all(settings.get(key, shard.columns[key]) == shard.columns[key] for key in COLUMN_KEYS)
    except (ValueError, AttributeError, RecursionError):
        agree = False
    if not agree:
        raise DamagedShard("its columns are not those in index.json")


def read_row(shard: Shard, content: np.ndarray, number: int) -> Row:
    """The arrays are views of `content`, unless the row's documents leave gaps and have to be joined."""
    start, stop = struct.unpack_from("<II", content.data, 4 + 4 * number)
    arrays = _arrays(shard, content.data[start:stop])
    tokens, spans, mask = arrays[shard.token_column], arrays.get("indices"), arrays.get("mask")
    if tokens.ndim != 1 or (mask is not None and mask.shape != tokens.shape):
        raise DamagedShard(f"{shard.token_column} must be a flat array, and mask one of the same length")
    if spans is None:
        return Row(tokens, None, mask)
    edges = np.concatenate([[0], spans.ravel().astype(np.int64), [len(tokens)]])
    steps = np.diff(edges)
    if spans.shape[1:] != (2,) or (steps < 0).any():
        raise DamagedShard("indices must be ascending [start, end) pairs inside the row")
    gaps, lengths = steps[::2], steps[1::2]
    if gaps.any():
        kept = np.repeat(np.arange(len(steps)) % 2 == 1, steps)
        tokens, mask = tokens[kept], None if mask is None else mask[kept]
    return Row(tokens, np.cumsum(lengths[lengths > 0]), mask)


def _shard(entry: dict[str, Any]) -> Shard:
    if entry["format"] != "mds":
        raise UserError(f"has shards in the format {entry['format']!r}. Write them with MDSWriter.")
    names, encodings, sizes = (_typed(entry[key], list) for key in COLUMN_KEYS)
    token_column = next((name for name in TOKEN_COLUMNS if name in names), None)
    for name, encoding, size in zip(names, encodings, sizes, strict=True):
        _typed(name, str), _typed(encoding, str), _typed(0 if size is None else size, int)
        if encoding == "pkl":
            raise UserError(f"has the pickled column {name!r}, which could run code. Write the folder without it.")
        kind, *details = encoding.split(":")
        if name in (token_column, "indices", "mask") and (kind != "ndarray" or not set(details[:1]) <= set(INTEGERS)):
            raise UserError(f"stores {name} as {encoding!r}. It must be an array of integers, such as ndarray:uint32.")
    if token_column is None:
        raise UserError(f"has no column input_ids or tokens, only {', '.join(names)}. megalm reads tokenized MDS.")
    raw, packed = entry["raw_data"], entry.get("zip_data")
    shard = Shard(
        rows=_typed(entry["samples"], int),
        columns={key: entry[key] for key in COLUMN_KEYS},
        token_column=token_column,
        name=_inside(raw["basename"]),
        size=_typed(raw["bytes"], int),
        hashes=_typed(raw.get("hashes") or {}, dict),
        compression=_typed(entry["compression"], str).partition(":")[0] if packed else None,
        packed_name=_inside(packed["basename"]) if packed else None,
        packed_size=_typed(packed["bytes"], int) if packed else None,
    )
    if not 4 * (shard.rows + 2) <= shard.size < 2**32:
        raise ValueError(f"{shard.name} cannot hold {shard.rows} rows in {shard.size} bytes")
    return shard


def _typed(value: Any, kind: type) -> Any:
    if type(value) is not kind or (isinstance(value, int) and value < 0):
        raise TypeError(f"{str(value)[:40]!r} is not a valid {kind.__name__}")
    return value


def _inside(name: Any) -> str:
    path = PurePosixPath(_typed(name, str))
    if path.is_absolute() or ".." in path.parts or not name.isprintable():
        raise ValueError(f"the shard {name!r} is not inside the folder")
    return name


def _arrays(shard: Shard, row: memoryview) -> dict[str, np.ndarray]:
    """The columns that training uses. The others are stepped over, never decoded."""
    names, encodings, declared = shard.columns.values()
    varying = declared.count(None)
    try:
        stored = iter(struct.unpack_from(f"<{varying}I", row))
        sizes = [next(stored) if size is None else size for size in declared]
        place, arrays = 4 * varying, {}
        if place + sum(sizes) != len(row):
            raise ValueError
        for name, encoding, size in zip(names, encodings, sizes, strict=True):
            if name in (shard.token_column, "indices", "mask"):
                arrays[name] = _array(encoding, row[place : place + size])
            place += size
    except (struct.error, ValueError, IndexError, KeyError):
        raise DamagedShard("its columns do not have the sizes and integer types that it declares") from None
    return arrays


def _array(encoding: str, value: memoryview) -> np.ndarray:
    """`ndarray[:TYPE[:SHAPE]]`: what the encoding leaves out comes before the data."""
    _, *details = encoding.split(":")
    dtype, value = (INTEGERS[details[0]], value) if details else (INTEGERS[TYPE_BYTES[value[0]]], value[1:])
    if len(details) > 1:
        shape = tuple(int(side) for side in details[1].split(","))
    else:
        layout = f"<{value[0] >> 2}{'BHIQ'[value[0] & 3]}"
        shape, value = struct.unpack_from(layout, value, 1), value[1 + struct.calcsize(layout) :]
    if math.prod(shape) * dtype.itemsize != len(value):
        raise ValueError
    return np.frombuffer(value, dtype).reshape(shape)


BLOCK = 1 << 20
SNAPPY_MOST = 22  # Its best case is 64 bytes from 3.


def _zstd(file: Any) -> Any:
    import zstandard

    return zstandard.ZstdDecompressor().stream_reader(file, read_across_frames=True)


def _brotli(file: Any) -> Any:
    import pyarrow

    return pyarrow.CompressedInputStream(file, "brotli")


def _snappy(file: Any) -> Any:
    import pyarrow

    packed, size = file.read(), 0
    for place, byte in enumerate(packed[:5]):
        size |= (byte & 127) << 7 * place
        if byte < 128:
            break
    if size > SNAPPY_MOST * len(packed):
        raise ValueError("its length is impossible")
    return io.BytesIO(pyarrow.decompress(packed, size, "snappy", asbytes=True))


CODECS: dict[str, Callable[[Any], Any]] = {
    "zstd": _zstd,
    "gz": gzip.open,
    "bz2": bz2.open,
    "br": _brotli,
    "snappy": _snappy,
}


def unpacked(path: Path, compression: str, size: int, block: int = BLOCK) -> Iterator[bytes]:
    """The shard's bytes, in blocks. They must come to `size`."""
    left = size
    try:
        with path.open("rb") as file:
            stream = CODECS[compression](file)
            while (part := stream.read(block)) and (left := left - len(part)) >= 0:
                yield part
    except ImportError as error:
        raise UserError(f"{path} is compressed with {compression}. Run `pip install {error.name}`.") from None
    except Exception as error:  # Each library has exceptions of its own.
        raise DamagedShard(f"it cannot be unpacked ({error})") from None
    if left:
        raise DamagedShard(f"it does not unpack to the {size:,} bytes that index.json gives it")
