"""Parses MosaicML's MDS format: index.json, compressed shards, a shard's header, and a row."""

import io
import json
import math
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

import numpy as np

from megalm.data.datafile import Stamp
from megalm.data.pretraining.masks import Row
from megalm.errors import UserError

TOKEN_COLUMNS = ("input_ids", "tokens")
COLUMN_KEYS = ("column_names", "column_encodings", "column_sizes")
# An `ndarray` column with no declared dtype starts each value with one of these bytes.
DTYPE_CODES = {bits + signed: f"{'' if signed else 'u'}int{bits}" for bits in (8, 16, 32, 64) for signed in (0, 1)}
INTEGERS = {name: np.dtype(name).newbyteorder("<") for name in DTYPE_CODES.values()}
COMPRESSIONS = ("zstd", "gz", "bz2", "br", "snappy")
SNAPPY_MAX_RATIO = 22  # Snappy encodes at most 64 bytes in 3.
Read = Callable[[int, int], bytes]  # Returns a shard's decompressed bytes, given their start and size.


class DamagedShard(Exception):
    """A shard's bytes contradict the format. The caller adds the file name and row number."""


@dataclass(frozen=True)
class Shard:
    rows: int
    columns: dict[str, list[Any]]  # index.json's list for each of COLUMN_KEYS.
    token_column: str
    size: int  # Bytes after decompression.
    hashes: dict[str, str]
    path: Path  # The raw shard if the folder has it, and otherwise the compressed one.
    stamp: Stamp
    compression: str | None  # The compression of the file at `path`.


def read_index(folder: Path) -> list[Shard]:
    path = folder / "index.json"
    try:
        index = json.loads(path.read_bytes())
        if index["version"] != 2:
            raise UserError(f"{path} has version {index['version']!r}, and megalm reads MDS version 2.")
        return [_parse_shard(path, entry) for entry in _typed(index["shards"], list)]
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}.") from None
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise UserError(f"{path} is damaged, or is no MDS index: {cause}. Copy or write the folder again.") from None


def check_row_count(shard: Shard, start: bytes) -> None:
    if (rows := int.from_bytes(start[:4], "little")) != shard.rows:
        raise DamagedShard(f"it does not hold the {shard.rows} rows that index.json gives it, but {rows}")


def check_header(shard: Shard, read: Read) -> None:
    check_row_count(shard, read(0, 4))
    offsets = np.frombuffer(read(4, 4 * (shard.rows + 1)), "<u4")
    settings_start = 4 * (shard.rows + 2)
    if offsets[0] < settings_start or offsets[-1] != shard.size or (offsets[1:] < offsets[:-1]).any():
        raise DamagedShard("its row offsets are out of order")
    try:
        settings = json.loads(read(settings_start, int(offsets[0]) - settings_start) or b"{}")
        agree = all(settings.get(key, shard.columns[key]) == shard.columns[key] for key in COLUMN_KEYS)
    except (ValueError, AttributeError, RecursionError):
        agree = False
    if not agree:
        raise DamagedShard("its columns are not those in index.json")


def read_row(shard: Shard, read: Read, number: int) -> Row:
    start, stop = struct.unpack("<II", read(4 + 4 * number, 8))
    if not start <= stop <= shard.size:
        raise DamagedShard("its row offsets are out of order")
    arrays = _decode_columns(shard, memoryview(read(start, stop - start)))
    tokens = arrays[shard.token_column]
    spans = arrays.get("indices")
    mask = arrays.get("mask")
    if tokens.ndim != 1 or (mask is not None and mask.shape != tokens.shape):
        raise DamagedShard(f"{shard.token_column} must be a flat array, and mask one of the same length")
    if spans is None:
        return Row(tokens, None, mask)
    edges = np.concatenate([[0], spans.ravel().astype(np.int64), [len(tokens)]])
    steps = np.diff(edges)
    if spans.shape[1:] != (2,) or (steps < 0).any():
        raise DamagedShard("indices must be ascending [start, end) pairs inside the row")
    lengths = steps[1::2]
    if steps[::2].any():  # Drop the tokens in the gaps between documents.
        kept = np.repeat(np.arange(len(steps)) % 2 == 1, steps)
        tokens = tokens[kept]
        mask = None if mask is None else mask[kept]
    return Row(tokens, np.cumsum(lengths[lengths > 0]), mask)


def _parse_shard(index: Path, entry: dict[str, Any]) -> Shard:
    if entry["format"] != "mds":
        raise UserError(f"{index} has shards in the format {entry['format']!r}. Write them with MDSWriter.")
    names, encodings, sizes = (_typed(entry[key], list) for key in COLUMN_KEYS)
    token_column = next((name for name in TOKEN_COLUMNS if name in names), None)
    for name, encoding, size in zip(names, encodings, sizes, strict=True):
        _typed(name, str), _typed(encoding, str), _typed(0 if size is None else size, int)
        if encoding == "pkl":
            raise UserError(f"{index} has the pickled column {name!r}, which could run code. Write it without that.")
        kind, *details = encoding.split(":")
        if name in (token_column, "indices", "mask") and (kind != "ndarray" or not set(details[:1]) <= set(INTEGERS)):
            raise UserError(f"{index} stores {name} as {encoding!r}. It must be an array of integers (ndarray:uint32).")
    if token_column is None:
        raise UserError(f"{index} has no column input_ids or tokens, only {', '.join(names)}. Tokenize it first.")
    raw, rows = entry["raw_data"], _typed(entry["samples"], int)
    if not 4 * (rows + 2) <= _typed(raw["bytes"], int) < 2**32:
        raise ValueError(f"{raw['basename']} cannot hold {rows} rows in {raw['bytes']} bytes")
    columns = {key: entry[key] for key in COLUMN_KEYS}
    hashes = _typed(raw.get("hashes") or {}, dict)
    return Shard(rows, columns, token_column, raw["bytes"], hashes, *_find_file(index.parent, entry))


def _find_file(folder: Path, entry: dict[str, Any]) -> tuple[Path, Stamp, str | None]:
    """A shard's file, with its stamp and compression."""
    raw = entry["raw_data"]
    for stored in filter(None, (raw, entry.get("zip_data"))):
        name = PurePosixPath(_typed(stored["basename"], str))
        if name.is_absolute() or ".." in name.parts or not str(name).isprintable():
            raise ValueError(f"the shard {stored['basename']!r} is not inside the folder")
        if not (path := folder / name).is_file():
            continue
        if (stamp := Stamp.of(path)).size != _typed(stored["bytes"], int):
            sizes = f"it has {stamp.size:,} bytes, and index.json gives it {stored['bytes']:,}"
            raise UserError(f"{path} is truncated or damaged: {sizes}. Copy it again.")
        compression = None if stored is raw else _typed(entry["compression"], str).partition(":")[0]
        if compression not in (None, *COMPRESSIONS):
            raise UserError(f"{path} is compressed with {compression!r}. Use one of {', '.join(COMPRESSIONS)}.")
        return path, stamp, compression
    raise UserError(f"{path} is missing. Copy the whole MDS folder.")


def _typed(value: Any, kind: type) -> Any:
    if type(value) is not kind or (isinstance(value, int) and value < 0):
        raise TypeError(f"{str(value)[:40]!r} is not a valid {kind.__name__}")
    return value


def _decode_columns(shard: Shard, row: memoryview) -> dict[str, np.ndarray]:
    """Decodes the token, `indices` and `mask` columns of a row, and skips the others."""
    names, encodings, declared = shard.columns.values()
    variable_columns = declared.count(None)
    try:
        stored = iter(struct.unpack_from(f"<{variable_columns}I", row))
        sizes = [next(stored) if size is None else size for size in declared]
        offset = 4 * variable_columns
        arrays = {}
        if offset + sum(sizes) != len(row):
            raise ValueError
        for name, encoding, size in zip(names, encodings, sizes, strict=True):
            if name in (shard.token_column, "indices", "mask"):
                arrays[name] = _decode_array(encoding, row[offset : offset + size])
            offset += size
    except (struct.error, ValueError, IndexError, KeyError):
        raise DamagedShard("its columns do not have the sizes and integer types that it declares") from None
    return arrays


def _decode_array(encoding: str, value: memoryview) -> np.ndarray:
    """Decodes `ndarray[:DTYPE[:SHAPE]]`. A dtype or shape that the encoding omits is stored before the data."""
    _, *details = encoding.split(":")
    dtype, value = (INTEGERS[details[0]], value) if details else (INTEGERS[DTYPE_CODES[value[0]]], value[1:])
    if len(details) > 1:
        shape = tuple(int(side) for side in details[1].split(","))
    else:
        layout = f"<{value[0] >> 2}{'BHIQ'[value[0] & 3]}"
        shape, value = struct.unpack_from(layout, value, 1), value[1 + struct.calcsize(layout) :]
    if math.prod(shape) * dtype.itemsize != len(value):
        raise ValueError
    return np.frombuffer(value, dtype).reshape(shape)


def shard_blocks(shard: Shard, block_size: int) -> Iterator[bytes]:
    """Yields a shard's decompressed content in blocks, and checks that it has exactly `shard.size` bytes."""
    remaining = shard.size
    try:
        with shard.path.open("rb") as file:
            stream = _open_compressed(file, shard.compression) if shard.compression else file
            while (block := stream.read(block_size)) and (remaining := remaining - len(block)) >= 0:
                yield block
    except ImportError as error:
        raise UserError(f"{shard.path} has {shard.compression} compression. Run `pip install {error.name}`.") from None
    except Exception as error:  # Each decompressor has its own exception types.
        raise DamagedShard(f"it cannot be {'decompressed' if shard.compression else 'read'} ({error})") from None
    if remaining:
        raise DamagedShard(f"it does not decompress to the {shard.size:,} bytes that index.json gives it")


def _open_compressed(file: BinaryIO, compression: str) -> BinaryIO:
    if compression not in ("br", "snappy"):
        from xopen import xopen

        return xopen(file, "rb", threads=0, format="zst" if compression == "zstd" else compression)
    import pyarrow

    if compression == "br":
        return pyarrow.CompressedInputStream(file, "brotli")
    data = file.read()
    size = 0
    for index, byte in enumerate(data[:5]):  # Snappy starts with the decompressed size, as a varint.
        size |= (byte & 127) << 7 * index
        if byte < 128:
            break
    if size > SNAPPY_MAX_RATIO * len(data):
        raise ValueError("its length is impossible")
    return io.BytesIO(pyarrow.decompress(data, size, "snappy", asbytes=True))
