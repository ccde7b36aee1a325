"""Unpacks a compressed MDS shard as a stream, so that no size in a header decides an allocation."""

import bz2
import gzip
import io
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from megalm.data.mds_format import DamagedShard
from megalm.errors import UserError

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
