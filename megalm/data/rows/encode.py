"""Reads fine-tuning rows, encodes them with a task's encoder, and caches the examples."""

import hashlib
import json
import os
import sys
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import chain, groupby
from typing import Any, Protocol

import numpy as np

from megalm.config.data import ReadFlags
from megalm.data.cache import Cache
from megalm.data.readers.formats import EXTENSIONS, extension_of
from megalm.data.readers.inputs import Input, inputs_of
from megalm.data.readers.reader import BadRow, Reader, Row
from megalm.data.readers.row import RowFormat, missing_keys
from megalm.data.rows.dataset import VERSION, Arrays, Rows, cached_rows
from megalm.data.workers import ordered_map
from megalm.errors import UserError
from megalm.metrics.samples import printable

JOB_ROWS = 128
JOB_CHARACTERS = 1 << 19  # A job ends early at this size, and a larger row is encoded with no other in memory.
MAX_THREADS = 8
PROGRESS_SECONDS = 30
MAX_WARNINGS = 20  # Kinds of warning for one input. A warning may quote a role or a key, which can differ in every row.


class MalformedRow(Exception):
    """An invalid row. The message has no final full stop, and the reader adds the file and line to it."""


class Fields(dict[str, Any]):
    """A row's values by column. `format` is its file's: a CSV cell holds JSON as text, and a table adds nulls."""

    def __init__(self, values: Mapping[str, Any], format: RowFormat = "json") -> None:
        super().__init__(values)
        self.format = format


@dataclass(frozen=True)
class Encoded:
    arrays: Arrays
    truncated: bool = False
    warnings: Sequence[str] = ()  # What the row holds that is not used as written, each with its remedy.


@dataclass(frozen=True)
class Dropped:
    """A valid row that has nothing to train on."""

    reason: str  # Logged after a count: "3 dropped: the answer starts after --seq-length 512".
    warnings: Sequence[str] = ()


Outcome = Encoded | Dropped | str  # A string is the reason why the row is malformed.


class Encoder(Protocol):
    """Turns a row into an example. Optional `forms` lists the column sets that identify a CSV file's header."""

    dtypes: Mapping[str, str]  # The dtype of each of an example's flat arrays. `tokens` holds all the model's input.
    key: Any  # The cache key, as JSON: a version number and every setting, but the tokenizer, that changes an example.

    def encode(self, fields: Fields) -> Encoded | Dropped:
        """Encodes one row, or raises MalformedRow. Must be thread-safe."""


@dataclass(frozen=True)
class Reading:
    """How rows are read, and where the encoded examples are cached."""

    flags: ReadFlags
    columns: Mapping[str, str]  # --columns: from the encoder's name for a column to the file's.
    cache: Cache
    tokenizer: str  # A hash of all the tokenizer's files.
    vocab_size: int | None = None  # The model's, if the tokenizer has more tokens. A row with one of those is refused.


@dataclass(frozen=True)
class RowInput:
    source: Input
    flags: ReadFlags


def find_inputs(names: Sequence[str], flags: ReadFlags, evaluating: bool = False) -> list[RowInput]:
    """The inputs of each PATH[@SPLIT] in order, without duplicates."""
    found: dict[tuple[str, ...], RowInput] = {}
    for name in names:
        for source in inputs_of(name, flags, evaluating):
            found.setdefault(source.key, RowInput(source, flags))
    return list(found.values())


def encode_rows(inputs: Sequence[RowInput], encoder: Encoder, reading: Reading) -> Rows:
    """The inputs' examples, from the cache. Among concurrent callers, one encodes and the others wait."""
    contents = [_cache_key(row_input) for row_input in inputs]
    read_flags = {name: value for name, value in asdict(reading.flags).items() if not name.startswith("dataset_")}
    tokenizer = [reading.tokenizer, reading.vocab_size] if reading.vocab_size else reading.tokenizer
    key = json.dumps([VERSION, contents, read_flags, reading.columns, tokenizer, encoder.dtypes, encoder.key])
    # A pipe cannot be hashed in advance, so it never hits the cache.
    source = None if None in contents else hashlib.sha256(json.dumps(contents).encode()).hexdigest()
    path = reading.cache.path("rows", (key if source else os.urandom(16).hex(),))
    rows = cached_rows(path, encoder.dtypes, partial(_examples, inputs, encoder, reading))
    rows.notes["source"] = source
    return rows if source else replace(rows, path=path.replace(reading.cache.path("piped-rows", (rows.digest,))))


def counts_of(rows: Rows) -> str:
    """A log line with the counts of examples, tokens, and truncated, dropped and bad rows."""
    notes = rows.notes
    counts = [f"{len(rows):,} examples", f"{len(rows.columns['tokens'][0]):,} tokens"]
    if notes["truncated"]:
        counts.append(f"{notes['truncated']:,} truncated")
    counts += [f"{count:,} dropped: {reason}" for reason, count in notes["dropped"].items()]
    counts += [f"{notes['skipped']:,} bad rows skipped, such as {first}" for first in notes["bad"][:1]]
    return "; ".join(counts)


def count_warnings(counts: dict[str, list[Any]], warnings: Iterable[str], where: str) -> None:
    """Adds one row's warnings to `counts`, which has each warning's number of rows and its first row's place."""
    for warning in warnings:
        is_listed = warning in counts or len(counts) < MAX_WARNINGS
        counts.setdefault(warning if is_listed else "there are more kinds of warning", [0, where])[0] += 1


def warning_lines(counts: Mapping[str, Sequence[Any]], title: str) -> list[str]:
    return [
        printable(f"warning: {title}: in {count:,} {'row' if count == 1 else 'rows'} (first: {where}), {warning}.")
        for warning, (count, where) in counts.items()
    ]


def _cache_key(row_input: RowInput) -> list[str | None] | None:
    """An input's part of the cache key: a file's hash, a hub data set's name, or None for a pipe."""
    name = row_input.source.name
    if row_input.source.on_hub:
        return [name, row_input.source.config, row_input.source.split]
    if not os.path.isfile(name):
        return None
    try:
        with open(name, "rb") as file:
            return [hashlib.file_digest(file, "sha256").hexdigest(), extension_of(name)]
    except OSError as error:
        raise UserError(f"cannot read {name}: {error.strerror}.") from None


def _examples(inputs: Sequence[RowInput], encoder: Encoder, reading: Reading, notes: dict) -> Iterator[Arrays]:
    reader = Reader(reading.flags)
    truncated = 0
    reported = time.monotonic()
    dropped: Counter[str] = Counter()
    notes["warnings"] = {}
    forms = [[reading.columns.get(name, name) for name in form] for form in getattr(encoder, "forms", ())]
    rows = (row for named in inputs for row in read_rows(reader, named, forms))
    for count, (where, outcome) in enumerate(_outcomes(rows, encoder, reading), 1):
        if isinstance(outcome, str):
            reader.reject(BadRow(where, outcome))
            continue
        count_warnings(notes["warnings"], outcome.warnings, where)
        if isinstance(outcome, Dropped):
            dropped[outcome.reason] += 1
        else:
            truncated += outcome.truncated
            yield outcome.arrays
        if time.monotonic() - reported > PROGRESS_SECONDS:
            print(f"encoded {count:,} rows, up to {where}", file=sys.stderr)
            reported = time.monotonic()
    notes |= {"truncated": truncated, "dropped": dict(dropped), "skipped": reader.skipped, "bad": reader.examples}


def read_rows(reader: Reader, row_input: RowInput, forms: Iterable[Sequence[str]]) -> Iterator[Row]:
    """An input's rows. A CSV file's header is the first line with one of `forms`, so a title above it is skipped."""
    source = row_input.source
    reader.flags = row_input.flags
    reader.keys = ()
    kind = reader.flags.input_format or EXTENSIONS.get(extension_of(source.name))
    for keys in forms if kind not in ("jsonl", "json", "table") and source.size() else ():
        with suppress(UserError):
            first = next(Reader(replace(reader.flags, skip_bad_lines=False), keys).rows(source), None)
            if first and first.format == "csv":
                reader.keys = keys
                break
    return reader.rows(source)


def _outcomes(rows: Iterator[Row], encoder: Encoder, reading: Reading) -> Iterator[tuple[str, Outcome]]:
    """Each row's place and outcome, in order. Threads suffice, because tokenizers release the GIL."""
    columns = reading.columns

    def encode(row: Row) -> tuple[str, Outcome]:
        if not row.fields.keys() >= set(columns.values()):
            return row.where, missing_keys(columns.values(), row.fields)
        renamed = {ours: row.fields[theirs] for ours, theirs in columns.items()}
        try:
            outcome = encoder.encode(Fields(row.fields | renamed, row.format))
            if isinstance(outcome, Encoded):
                arrays = {name: _cast(outcome.arrays[name], dtype, name) for name, dtype in encoder.dtypes.items()}
                if reading.vocab_size and (token := arrays["tokens"].max(initial=0)) >= reading.vocab_size:
                    raise MalformedRow(f"the model has no embedding for the token with the id {token}. Remove it")
                outcome = replace(outcome, arrays=arrays)
            return row.where, outcome
        except MalformedRow as error:
            return row.where, str(error)

    threads = min(MAX_THREADS, os.cpu_count() or 1)
    sized = ((row, _characters(row.fields)) for row in rows)
    with ThreadPoolExecutor(threads, "megalm-encoder") as pool:
        for are_large, group in groupby(sized, lambda entry: entry[1] > JOB_CHARACTERS):
            if are_large:
                yield from (encode(row) for row, _ in group)
            else:
                jobs = ordered_map(pool, lambda job: list(map(encode, job)), _jobs(group), threads)
                yield from chain.from_iterable(jobs)


def _cast(values: Any, dtype: str, name: str) -> np.ndarray:
    """`values` as an array of `dtype`. Only a floating-point dtype may round them."""
    with suppress(ValueError, TypeError, OverflowError), np.errstate(invalid="ignore"):
        array = np.asarray(values, dtype)
        if array.dtype.kind == "f" or np.array_equal(array, values):
            return array
    problem = f"the example's {name!r} is {' '.join(repr(values).split()):.60}, which {np.dtype(dtype)} cannot hold"
    raise MalformedRow(f"{problem}. Correct the row, or the encoder's `dtypes`")


def _jobs(sized_rows: Iterable[tuple[Row, int]]) -> Iterator[list[Row]]:
    job: list[Row] = []
    characters = 0
    for row, size in sized_rows:
        job.append(row)
        characters += size
        if len(job) == JOB_ROWS or characters >= JOB_CHARACTERS:
            yield job
            job = []
            characters = 0
    yield job


def _characters(fields: Mapping[str, Any]) -> int:
    """Roughly the row's length as JSON."""
    total = 0
    pending: list[Any] = [fields]
    while pending:
        value = pending.pop()
        total += len(value) if isinstance(value, str | bytes | list) else 1
        if isinstance(value, dict):
            pending += [*value, *value.values()]
        elif isinstance(value, list) and not set(map(type, value)) <= {int, float}:
            pending += value
    return total
