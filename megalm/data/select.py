"""`megalm data select`: samples documents without replacement, with odds of exp(score / temperature).

That is the same as adding Gumbel noise to each score and taking the highest. Scores and lengths wait in a temporary
file, and the lowest key that is taken is found 16 bits at a time, so memory does not grow with the corpus.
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
from megalm.files import atomic_write

TOKENS_FIELD = "num_tokens"


@dataclass(frozen=True, kw_only=True)
class SelectConfig:
    """Selection."""

    input: tuple[str, ...] = flag(help=INPUT_HELP)
    output: str = flag(help="the JSON Lines file to write: the chosen rows, whole and in their order")
    score_field: str = flag("score", "the column to choose by; rows with nothing in it are left out")
    token_budget: int = flag(help="documents are drawn until they hold so many tokens", least=1)
    tokens_field: str = flag(TOKENS_FIELD, "the column with each document's length, as `megalm score` writes it")
    temperature: float = flag(1.0, "in standard deviations of the score; 0 takes the best", least=0)
    seed: int = flag(1234, "of the draw", least=0)
    overwrite: bool = flag(False, "replace the output")
    read: ReadFlags = field(default_factory=ReadFlags)


def checked_inputs(names: Sequence[str], flags: ReadFlags, output: Path, overwrite: bool) -> list[Input]:
    """The inputs, once it is sure that writing `output` loses nothing."""
    inputs, suffix = list_inputs(names, flags), output.suffix.lower()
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
    """For what a table has and JSON has not: dates, decimals and bytes."""
    if not isinstance(value, bytes):
        return str(value.isoformat() if hasattr(value, "isoformat") else value)
    try:
        return value.decode()
    except UnicodeDecodeError:
        return base64.b64encode(value).decode()


CHUNK = 1 << 16  # Documents held at once.
ENTRY = np.dtype([("score", "f8"), ("tokens", "i8")])
NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.ASCII | re.IGNORECASE)
Keys = Iterator[tuple[np.ndarray, np.ndarray]]  # Chunks of keys, and of their documents' lengths.


@dataclass
class Tally:
    documents: int = 0
    tokens: int = 0
    mean: float = 0.0
    squares: float = 0.0  # Of the scores' distances from their mean.

    def add(self, score: float, tokens: int) -> None:
        self.documents, self.tokens, distance = self.documents + 1, self.tokens + tokens, score - self.mean
        self.mean += distance / self.documents
        self.squares += distance * (score - self.mean)


@dataclass
class Candidates:
    """One pass over the rows that have a score."""

    config: SelectConfig
    inputs: list[Input]

    def __post_init__(self) -> None:
        self.reader, self.unscored = Reader(self.config.read, (self.config.score_field, self.config.tokens_field)), 0

    def __iter__(self) -> Iterator[tuple[Row, float, int]]:
        for row in (row for source in self.inputs for row in self.reader.rows(source)):
            try:
                score = _number(row, self.config.score_field)
                tokens = 0 if score is None else _length(row, self.config.tokens_field)
            except ValueError as error:
                self.reader.reject(BadRow(row.where, str(error)))
                continue
            self.unscored += score is None
            if score is not None:
                yield row, score, tokens


def select(config: SelectConfig) -> tuple[Tally, Tally, Candidates]:
    """What was chosen, what there was to choose from, and what was left out."""
    output = Path(config.output).expanduser()
    inputs = checked_inputs(config.input, config.read, output, config.overwrite)
    corpus, chosen, candidates = Tally(), Tally(), Candidates(config, inputs)
    with atomic_write(output) as aside, tempfile.TemporaryFile(dir=aside.parent) as entries, aside.open("wb") as out:
        for _, score, tokens in candidates:
            corpus.add(score, tokens)
            entries.write(np.array((score, tokens), ENTRY).tobytes())
        if not corpus.documents:
            raise UserError(f"no row has a score in {config.score_field!r}. `megalm score` writes one.")
        if corpus.tokens < config.token_budget:
            raise UserError(f"the documents hold only {corpus.tokens:,} tokens. Use a lower --token-budget.")
        keys = partial(_keys, entries, config.temperature * math.sqrt(corpus.squares / corpus.documents), config)
        lowest, room = _threshold(keys, config.token_budget)
        drawn = (pair for chunk, lengths in keys() for pair in zip(chunk.tolist(), lengths.tolist(), strict=True))
        for candidate, pair in zip_longest(Candidates(config, inputs), drawn):
            if candidate is None or pair is None or candidate[2] != pair[1]:
                raise UserError("the input changed while it was being read. Run the command again.")
            (row, score, tokens), key = candidate, pair[0]
            if key > lowest or (key == lowest and room > 0):
                room -= tokens * (key == lowest)
                chosen.add(score, tokens)
                out.write(line_of(row.fields))
    return chosen, corpus, candidates


def _keys(entries: IO[bytes], spread: float, config: SelectConfig) -> Keys:
    """The noisy scores, as unsigned integers in the same order. Each call gives the same."""
    noise = np.random.default_rng(config.seed)
    entries.seek(0)
    while len(chunk := np.frombuffer(entries.read(CHUNK * ENTRY.itemsize), ENTRY)):
        # Scores that are all the same have no spread, and are drawn evenly.
        noisy = chunk["score"] + (spread or config.temperature) * noise.gumbel(size=len(chunk))
        bits = (noisy + 0.0).view(np.uint64)  # -0 becomes 0.
        yield np.where(noisy < 0, ~bits, bits | np.uint64(1 << 63)), chunk["tokens"]


def _threshold(keys: Callable[[], Keys], budget: int) -> tuple[int, int]:
    """The key at which the budget is met, and what is left of the budget for the documents with just that key."""
    prefix = 0
    for shift in (48, 32, 16, 0):
        weights = np.zeros(1 << 16, np.int64)
        for chunk, lengths in keys():
            leading = chunk >> np.uint64(shift)
            inside = leading >> np.uint64(16) == prefix
            np.add.at(weights, leading[inside].astype(np.uint16), lengths[inside])
        from_top = np.cumsum(weights[::-1])
        place = int(np.searchsorted(from_top, budget))
        budget -= int(from_top[place - 1]) if place else 0
        prefix = prefix << 16 | 0xFFFF - place
    return prefix, budget


def _number(row: Row, key: str) -> float | None:
    value: Any = row.fields[key]
    if isinstance(value, str):  # As in CSV.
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
