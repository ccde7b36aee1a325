"""`megalm data select`: samples documents without replacement, with odds of exp(score / temperature).

This is Gumbel top-k: add Gumbel noise to each score and take the highest. Scores and lengths are spooled to a
temporary file, and the cut-off is found by a radix select, so memory does not grow with the corpus.
"""

import base64
import json
import math
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import IO, Any

import numpy as np

from megalm.config.data import INPUT_HELP, ReadFlags
from megalm.config.flags import flag
from megalm.data.readers.formats import COMPRESSED, EXTENSIONS
from megalm.data.readers.inputs import Input, list_inputs
from megalm.data.readers.reader import BadRow, Reader, Row
from megalm.errors import UserError
from megalm.files import atomic_write, explaining_full_disk

TOKENS_FIELD = "num_tokens"
CHUNK = 1 << 16  # Documents in memory at once.
ENTRY = np.dtype([("score", "f8"), ("tokens", "i8")])
NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.ASCII | re.IGNORECASE)
Keys = Iterator[tuple[np.ndarray, np.ndarray]]  # Chunks of sort keys, with their documents' token counts.


@dataclass(frozen=True, kw_only=True)
class SelectConfig:
    """Selection."""

    input: tuple[str, ...] = flag(help=INPUT_HELP)
    output: str = flag(help="JSON Lines file for the selected rows, unchanged and in input order")
    score_field: str = flag("score", "column that holds the score; rows without a score are left out")
    token_budget: int = flag(help="select documents until they total this many tokens", least=1)
    tokens_field: str = flag(TOKENS_FIELD, "column that holds each document's token count, from `megalm score`")
    temperature: float = flag(
        1.0, "randomness of the selection, in standard deviations of the score; 0 takes the highest scores", least=0
    )
    seed: int = flag(1234, "random seed for sampling", least=0)
    overwrite: bool = flag(False, "replace an existing --output file")
    read: ReadFlags = field(default_factory=ReadFlags)


def checked_inputs(names: Sequence[str], flags: ReadFlags, output: Path, overwrite: bool) -> list[Input]:
    """Lists the inputs, and checks that they can be read twice and that writing `output` destroys nothing."""
    inputs = list_inputs(names, flags)
    suffix = output.suffix.lower()
    if output.exists() and not output.is_file():
        raise UserError(f"--output {output} is a folder or a device. Name a file, such as rows.jsonl.")
    if suffix in COMPRESSED or EXTENSIONS.get(suffix, "jsonl") != "jsonl":
        raise UserError(f"--output is written as plain JSON Lines, not {suffix}. End its name with .jsonl.")
    for source in inputs:
        if not source.on_hub and source.size() is None:
            raise UserError(f"{source.name} is a pipe, but the input is read more than once. Save it as a file.")
        if not source.on_hub and output.exists() and os.path.samefile(source.name, output):
            raise UserError(f"--output {output} is also an input. Name another file, outside the input's folder.")
    if output.exists() and not overwrite:
        raise UserError(f"{output} already exists. Add --overwrite to replace it.")
    return inputs


def line_of(fields: dict[str, Any]) -> bytes:
    try:
        return json.dumps(fields, ensure_ascii=False, default=_as_text).encode() + b"\n"
    except UnicodeEncodeError:  # Half of a surrogate pair can only be written as an escape.
        return json.dumps(fields, default=_as_text).encode() + b"\n"


def _as_text(value: Any) -> str:
    """Converts the Parquet and Arrow types that JSON lacks: dates, decimals and bytes."""
    if not isinstance(value, bytes):
        return str(value.isoformat() if hasattr(value, "isoformat") else value)
    try:
        return value.decode()
    except UnicodeDecodeError:
        return base64.b64encode(value).decode()


@dataclass
class Tally:
    documents: int = 0
    tokens: int = 0
    mean: float = 0.0
    squares: float = 0.0  # Sum of the scores' squared deviations from the mean (Welford's algorithm).

    def add(self, score: float, tokens: int) -> None:
        self.documents += 1
        self.tokens += tokens
        distance = score - self.mean
        self.mean += distance / self.documents
        self.squares += distance * (score - self.mean)


class Candidates:
    """One pass over the input, which yields each scored row with its score and token count."""

    def __init__(self, config: SelectConfig, inputs: list[Input]) -> None:
        self.config = config
        self.inputs = inputs
        self.reader = Reader(config.read, (config.score_field, config.tokens_field))
        self.unscored = 0

    def __iter__(self) -> Iterator[tuple[Row, float, int]]:
        for row in (row for source in self.inputs for row in self.reader.rows(source)):
            try:
                score = _number(row, self.config.score_field)
                tokens = 0 if score is None else _length(row, self.config.tokens_field)
            except ValueError as error:
                self.reader.reject(BadRow(row.where, str(error)))
                continue
            if score is None:
                self.unscored += 1
            else:
                yield row, score, tokens


def select(config: SelectConfig) -> tuple[Tally, Tally, Candidates]:
    """Writes the selection. Returns its totals, the corpus's totals, and the pass that counted the skipped rows."""
    output = Path(config.output).expanduser()
    inputs = checked_inputs(config.input, config.read, output, config.overwrite)
    corpus, chosen = Tally(), Tally()
    candidates = Candidates(config, inputs)
    with (
        explaining_full_disk(output, "The inputs and any earlier output are unchanged. Free some space and run again"),
        atomic_write(output) as path,
        tempfile.TemporaryFile(dir=path.parent) as entries,
        path.open("wb") as out,
    ):
        for _, score, tokens in candidates:
            corpus.add(score, tokens)
            entries.write(np.array((score, tokens), ENTRY).tobytes())
        if not corpus.documents:
            raise UserError(f"no row has a score in {config.score_field!r}. `megalm score` writes one.")
        if corpus.tokens < config.token_budget:
            raise UserError(f"the documents hold only {corpus.tokens:,} tokens. Use a lower --token-budget.")
        keys = partial(_keys, entries, config.temperature * math.sqrt(corpus.squares / corpus.documents), config)
        cutoff, tie_budget = _threshold(keys, config.token_budget)
        drawn = (pair for chunk, lengths in keys() for pair in zip(chunk.tolist(), lengths.tolist(), strict=True))
        for candidate, pair in zip_longest(Candidates(config, inputs), drawn):
            if candidate is None or pair is None or candidate[2] != pair[1]:
                raise UserError("the input changed while it was being read. Run the command again.")
            row, score, tokens = candidate
            key, _ = pair
            if key > cutoff or (key == cutoff and tie_budget > 0):
                tie_budget -= tokens if key == cutoff else 0
                chosen.add(score, tokens)
                out.write(line_of(row.fields))
    return chosen, corpus, candidates


def _keys(entries: IO[bytes], spread: float, config: SelectConfig) -> Keys:
    """The noisy scores as unsigned integers that sort like the floats. Every call draws the same noise."""
    noise = np.random.default_rng(config.seed)
    entries.seek(0)
    while len(chunk := np.frombuffer(entries.read(CHUNK * ENTRY.itemsize), ENTRY)):
        # If all scores are equal, `spread` is 0 and the documents are sampled uniformly.
        noisy = chunk["score"] + (spread or config.temperature) * noise.gumbel(size=len(chunk))
        bits = (noisy + 0.0).view(np.uint64)  # -0 becomes 0.
        yield np.where(noisy < 0, ~bits, bits | np.uint64(1 << 63)), chunk["tokens"]


def _threshold(keys: Callable[[], Keys], budget: int) -> tuple[int, int]:
    """The lowest selected key, found 16 bits at a time, and the budget left for the documents that tie at it."""
    prefix = 0
    for shift in (48, 32, 16, 0):
        weights = np.zeros(1 << 16, np.int64)
        for chunk, lengths in keys():
            leading = chunk >> np.uint64(shift)
            inside = leading >> np.uint64(16) == prefix
            np.add.at(weights, leading[inside].astype(np.uint16), lengths[inside])
        from_top = np.cumsum(weights[::-1])
        bucket = int(np.searchsorted(from_top, budget))
        budget -= int(from_top[bucket - 1]) if bucket else 0
        prefix = prefix << 16 | 0xFFFF - bucket
    return prefix, budget


def _number(row: Row, key: str) -> float | None:
    value: Any = row.fields[key]
    if isinstance(value, str):  # CSV cells are always text.
        text = value.strip().replace("\N{MINUS SIGN}", "-")
        value = None if text.lower() in ("", "nan", "null") else float(text) if NUMBER.fullmatch(text) else value
    if value is None or value != value:
        return None
    if type(value) not in (int, float, Decimal) or not abs(value) < 1e100:
        raise ValueError(f"{key!r} is {str(value)[:40]!r}, not a plain number such as 1234 or -0.5")
    return float(value)


def _length(row: Row, key: str) -> int:
    number, given = _number(row, key), row.fields[key]
    grouped = isinstance(given, str) and re.search(r"\.\d{3}\s*$", given)  # 2.000 may be two, or two thousand.
    if number is None or grouped or not (0 <= number < 2**40 and number.is_integer()):
        raise ValueError(f"{key!r} is {str(given)[:40]!r}, not a count of tokens such as 1234")
    return int(number)
