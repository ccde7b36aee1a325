"""From the rows of any input, through a task's encoder, to cached examples."""

import hashlib
import json
import os
import sys
import time
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from itertools import islice
from typing import Any, Protocol

from megalm.config.data import ReadFlags
from megalm.data.cache import Cache
from megalm.data.readers.formats import EXTENSIONS, extension_of
from megalm.data.readers.inputs import Input, list_inputs
from megalm.data.readers.reader import BadRow, Reader, Row
from megalm.data.readers.row import missing_keys
from megalm.data.rows.dataset import VERSION, Arrays, Rows, cached_rows
from megalm.errors import UserError

BLOCK_ROWS, THREADS, PROGRESS_SECONDS = 128, 8, 30


class MalformedRow(Exception):
    """What is wrong with a row, without a final stop. The reader adds its file and line."""


@dataclass(frozen=True)
class Encoded:
    arrays: Arrays
    truncated: bool = False


@dataclass(frozen=True)
class Dropped:
    """A sound row with nothing to learn."""

    reason: str  # Follows a count: "3 dropped: the answer starts after --seq-length 512".


class Encoder(Protocol):
    """It may also have `forms`: the sets of columns that a row can have, by which a CSV file's header is found."""

    @property
    def dtypes(self) -> Mapping[str, str]:
        """Each example's arrays, which are stored flat. One is `tokens`: all that the model will read."""

    @property
    def key(self) -> Any:
        """JSON with a version number and every setting that changes the result, the tokenizer aside."""

    def encode(self, fields: Mapping[str, Any]) -> Encoded | Dropped:
        """Or raises Malformed. It is called from several threads."""

    def show(self, arrays: Arrays) -> list[str]:
        """An example, for the log."""


@dataclass(frozen=True)
class Reading:
    """How rows are found and where they are kept."""

    flags: ReadFlags
    columns: Mapping[str, str]  # Ours to theirs.
    cache: Cache
    tokenizer: str  # A digest of all its files.


@dataclass(frozen=True)
class Named:
    """An input, and the flags to read it with."""

    source: Input
    flags: ReadFlags


def find_inputs(names: Sequence[str], flags: ReadFlags) -> list[Named]:
    """In the order given, each once. `PATH@SPLIT` is a split of a Hugging Face data set."""
    found: dict[tuple[str, str | None], Named] = {}
    for name in names:
        path, split = split_of(name)
        own = replace(flags, dataset_split=split or flags.dataset_split)
        for source in list_inputs([path], replace(own, dataset_config=None)):
            key = (source.name, own.dataset_split) if source.on_hub else (os.path.abspath(source.name), None)
            found.setdefault(key, Named(source, own))
    return list(found.values())


def split_of(name: str) -> tuple[str, str | None]:
    path, _, split = name.rpartition("@")
    plain = not path or "/" in split or "." in split or os.path.exists(os.path.expanduser(name))
    return (name, None) if plain else (path, split)


def encode_rows(inputs: Sequence[Named], encoder: Encoder, reading: Reading) -> Rows:
    """Any number of processes may call this at once: one encodes, and the others wait for it."""
    contents = [_content(named) for named in inputs]
    how = {name: value for name, value in asdict(reading.flags).items() if not name.startswith("dataset_")}
    key = json.dumps([VERSION, contents, how, reading.columns, reading.tokenizer, encoder.dtypes, encoder.key])
    if None in contents:  # A pipe can be read only once, and not before it is encoded.
        key += os.urandom(16).hex()

    def build(notes: dict[str, Any]) -> Iterator[Arrays]:
        notes["source"] = None if None in contents else hashlib.sha256(json.dumps(contents).encode()).hexdigest()
        return _examples(inputs, encoder, reading, notes)

    rows = cached_rows(reading.cache.path("rows", (key,)), encoder.dtypes, build)
    if None in contents:
        return replace(rows, path=rows.path.replace(reading.cache.path("piped-rows", (rows.digest,))))
    return rows


def counts_of(rows: Rows) -> str:
    """What was made of the rows, in words."""
    notes = rows.notes
    words = [f"{len(rows):,} examples", f"{len(rows.columns['tokens'][0]):,} tokens"]
    words += [f"{notes['truncated']:,} truncated"] * bool(notes["truncated"])
    words += [f"{count:,} dropped: {reason}" for reason, count in notes["dropped"].items()]
    words += [f"{notes['skipped']:,} bad rows skipped, such as {first}" for first in notes["bad"][:1]]
    return "; ".join(words)


def _content(named: Named) -> list[str | None] | None:
    """A file is known by its bytes, and a data set on the hub by its name."""
    name = named.source.name
    if named.source.on_hub:
        return [name, named.flags.dataset_config, named.flags.dataset_split or "train"]
    if not os.path.isfile(name):
        return None
    try:
        with open(name, "rb") as file:
            return [hashlib.file_digest(file, "sha256").hexdigest(), extension_of(name)]
    except OSError as error:
        raise UserError(f"cannot read {name}: {error.strerror}.") from None


def _examples(inputs: Sequence[Named], encoder: Encoder, reading: Reading, notes: dict[str, Any]) -> Iterator[Arrays]:
    reader, truncated, reported = Reader(reading.flags), 0, time.monotonic()
    dropped: Counter[str] = Counter()
    forms = [[reading.columns.get(name, name) for name in form] for form in getattr(encoder, "forms", ())]
    rows = _rows(inputs, reader, forms)
    for count, (row, outcome) in enumerate(_outcomes(rows, encoder, reading.columns), 1):
        if isinstance(outcome, MalformedRow):
            reader.reject(BadRow(row.where, str(outcome)))
        elif isinstance(outcome, Dropped):
            dropped[outcome.reason] += 1
        else:
            truncated += outcome.truncated
            yield outcome.arrays
        if time.monotonic() - reported > PROGRESS_SECONDS:
            print(f"encoded {count:,} rows, up to {row.where}", file=sys.stderr)
            reported = time.monotonic()
    notes |= {"truncated": truncated, "dropped": dict(dropped), "skipped": reader.skipped, "bad": reader.examples}


def _rows(inputs: Sequence[Named], reader: Reader, forms: Sequence[Sequence[str]]) -> Iterator[Row]:
    for named in inputs:
        reader.flags, reader.keys = named.flags, _header(named, forms)
        yield from reader.rows(named.source)


def _header(named: Named, forms: Sequence[Sequence[str]]) -> Sequence[str]:
    """The columns by which a spreadsheet's header is found, though it has a title above it."""
    if EXTENSIONS.get(extension_of(named.source.name)) in ("csv", "tsv") and named.source.size():
        for keys in forms:
            with suppress(UserError):
                if next(Reader(replace(named.flags, skip_bad_lines=False), keys).rows(named.source), None):
                    return keys
    return ()


def _outcomes(
    rows: Iterator[Row], encoder: Encoder, columns: Mapping[str, str]
) -> Iterator[tuple[Row, Encoded | Dropped | MalformedRow]]:
    """In order. Threads are enough, since the tokenizer libraries release the interpreter's lock."""

    def encode(row: Row) -> tuple[Row, Encoded | Dropped | MalformedRow]:
        try:
            if not row.fields.keys() >= set(columns.values()):
                raise MalformedRow(missing_keys(columns.values(), row.fields))
            return row, encoder.encode(row.fields | {ours: row.fields[theirs] for ours, theirs in columns.items()})
        except MalformedRow as error:
            return row, error

    threads = min(THREADS, os.cpu_count() or 1)
    waiting: deque[Future[list[Any]]] = deque()
    with ThreadPoolExecutor(threads, "megalm-encoder") as pool:
        while block := list(islice(rows, BLOCK_ROWS)):
            waiting.append(pool.submit(lambda rows: [encode(row) for row in rows], block))
            if len(waiting) > threads:
                yield from waiting.popleft().result()
        for future in waiting:
            yield from future.result()
