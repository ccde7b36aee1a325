"""Small .bin/.idx and MDS data for tests, written without megalm's own writers."""

import bz2
import gzip
import hashlib
import json
import struct
from pathlib import Path

import numpy as np

from megalm.config.data import DataFlags, MaskFlags, check_data
from megalm.data.pretraining.corpus import Corpus
from megalm.data.pretraining.sources import open_sources

EOD = 0
TYPE_CODES = {"uint8": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5, "uint16": 8}


def write_pair(prefix, documents, dtype="uint16", code=None, firsts=None):
    width, lengths = np.dtype(dtype).itemsize, [len(document) for document in documents]
    firsts = range(len(lengths) + 1) if firsts is None else firsts
    offsets = np.cumsum([0, *lengths])[:-1] * width
    Path(prefix).parent.mkdir(parents=True, exist_ok=True)
    Path(f"{prefix}.bin").write_bytes(b"".join(np.array(document, dtype).tobytes() for document in documents))
    Path(f"{prefix}.idx").write_bytes(
        b"MMIDIDX\0\0"
        + struct.pack("<QBQQ", 1, code or TYPE_CODES[dtype], len(lengths), len(firsts))
        + struct.pack(f"<{len(lengths)}i{len(lengths)}q{len(firsts)}q", *lengths, *offsets, *firsts)
    )
    return str(prefix)


def counting(count, first=1, seed=0, longest=12, eod=False):
    """Documents whose tokens count up from `first`, so that each token tells where it came from."""
    lengths = np.random.default_rng(seed).integers(1, longest + 1, count)
    documents = np.split(np.arange(first, first + lengths.sum()), lengths.cumsum()[:-1])
    return [[*document.tolist(), *[EOD] * eod] for document in documents]


def packed(content, compression):
    if compression in ("br", "snappy"):
        import pyarrow

        return pyarrow.compress(content, "brotli" if compression == "br" else "snappy", asbytes=True)
    import zstandard

    return {"zstd": zstandard.compress, "gz": gzip.compress, "bz2": bz2.compress}[compression.split(":")[0]](content)


def encoded(value, encoding):
    if not encoding.startswith("ndarray"):
        return value.encode()
    _, *details = encoding.split(":")
    array = np.array(value, details[0] if details else "int32")
    width = next(width for width in range(4) if max(array.shape) < 256**2**width)
    shape = bytes([4 * array.ndim + width]) + np.array(array.shape, f"u{2**width}").tobytes()
    return (b"" if details else bytes([33])) + (shape if len(details) < 2 else b"") + array.tobytes()


def write_mds(folder, rows, per_shard=4, compression=None, hashed=True, **encodings):
    """`rows` are dictionaries of columns. Each is `ndarray:uint32` unless it is text or `encodings` names it."""
    names = sorted(rows[0])
    kinds = [encodings.get(name, "str" if isinstance(rows[0][name], str) else "ndarray:uint32") for name in names]
    sizes = [len(encoded(rows[0][n], k)) if k.count(":") == 2 else None for n, k in zip(names, kinds, strict=True)]
    columns = {"column_names": names, "column_encodings": kinds, "column_sizes": sizes}
    shards = []
    for first in range(0, len(rows), per_shard):
        bodies = []
        for row in rows[first : first + per_shard]:
            values = [encoded(row[name], kind) for name, kind in zip(names, kinds, strict=True)]
            lengths = [len(value) for value, size in zip(values, sizes, strict=True) if size is None]
            bodies.append(struct.pack(f"<{len(lengths)}I", *lengths) + b"".join(values))
        settings = json.dumps(columns).encode()
        offsets = np.cumsum([4 * (len(bodies) + 2) + len(settings), *map(len, bodies)])
        raw = np.array([len(bodies), *offsets], "<u4").tobytes() + settings + b"".join(bodies)
        name = f"worker/shard.{len(shards):05}.mds"
        stored, suffix = (packed(raw, compression), "." + compression.split(":")[0]) if compression else (raw, "")
        (folder / "worker").mkdir(parents=True, exist_ok=True)
        (folder / (name + suffix)).write_bytes(stored)
        hashes = {"sha1": hashlib.sha1(raw).hexdigest()} if hashed else {}
        shards.append(
            columns
            | {"format": "mds", "version": 2, "samples": len(bodies), "compression": compression}
            | {"raw_data": {"basename": name, "bytes": len(raw), "hashes": hashes}}
            | {"zip_data": {"basename": name + suffix, "bytes": len(stored), "hashes": {}} if compression else None}
        )
    (folder / "index.json").write_text(json.dumps({"version": 2, "shards": shards}))
    return str(folder)


def corpus_of(*words, seq_length=8, seed=1, vocab_size=60_000, eod=EOD, position=None, consumed=0, **flags):
    """All of the data is for training, unless a split or separate paths are given."""
    masks = MaskFlags(**{name: flags.pop(name) for name in vars(MaskFlags()) if name in flags})
    data = DataFlags(**({"data_path": tuple(map(str, words)), "split": "1"} if words else {}) | flags)
    check_data(data, masks)
    settings = {"seq_length": seq_length, "seed": seed, "vocab_size": vocab_size, "eod": eod}
    position = json.loads(json.dumps(position))
    return Corpus(open_sources(data), data, masks, **settings, position=position, consumed=consumed)


def spans(examples):
    """Each sample's inputs and its last target."""
    return [(*example.tokens.tolist(), int(example.targets[-1])) for example in examples]
