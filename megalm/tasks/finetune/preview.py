"""Shows encoded examples: as one line in the log, and token by token for --preview."""

from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from megalm.data.rows.dataset import Arrays, Rows, Subset
from megalm.data.rows.mixture import read_in_a_row
from megalm.errors import UserError
from megalm.tokenizer.load import Tokenizer

SHOWN_CHARACTERS = 2000  # The most characters that the log shows of each scored or unscored span.
SHOWN_SPANS = 32


class ScoredText(NamedTuple):
    title: str  # Such as "chosen". Empty if the example has only this text.
    tokens: np.ndarray
    scored: np.ndarray  # For each token, whether it is in the loss, or is where a scalar head is read.


def scored_at_end(title: str, tokens: np.ndarray) -> ScoredText:
    return ScoredText(title, tokens, np.arange(len(tokens)) == len(tokens) - 1)


class Decoder:
    """Decodes without losing a space. Alone, SentencePiece drops one at the start and after each special token."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self.tokenizer = tokenizer
        self.spellings = {number: token for token, number in tokenizer.vocabulary.items()} if tokenizer else {}
        self.context = tokenizer.encode_batch(["a"])[0] if tokenizer else []
        self.special = {"", *tokenizer.special_tokens()} if tokenizer else set()  # "" is an id with no token.

    def text(self, ids: Sequence[int]) -> str:
        if self.tokenizer is None:
            return ", ".join(map(str, ids))
        before = self.tokenizer.decode(self.context)
        pieces = []
        for is_text, run in groupby(ids, lambda number: self.spellings.get(number, "") not in self.special):
            if is_text:
                pieces.append(self.tokenizer.decode([*self.context, *run]).removeprefix(before))
            else:
                pieces += [self.spellings.get(number, f"<id {number}>") for number in run]
        return "".join(pieces)

    def first_example(self, texts: Sequence[ScoredText]) -> list[str]:
        """The log's lines for the first example."""
        lines = ["data: --preview N prints any example token by token"]
        for text in texts:
            marks = ["with the scored part in [[ ]]"] if text.scored.any() else []
            lines.append(f"{', '.join(filter(None, ['first example', text.title, *marks]))}: {self.marked(text)}")
        return lines

    def marked(self, text: ScoredText) -> str:
        """The text on one line, with its scored spans in [[ ]]. Long spans are shortened, and omitted ones counted."""
        spans = []
        for scored, pairs in groupby(zip(text.tokens.tolist(), text.scored, strict=True), lambda pair: pair[1]):
            span = _shortened(self.text([number for number, _ in pairs]))
            spans.append(f"[[{span}]]" if scored else span)
        more = f" ... ({len(spans) - SHOWN_SPANS:,} more spans)" if len(spans) > SHOWN_SPANS else ""
        return "".join(spans[:SHOWN_SPANS]) + more

    def table(self, text: ScoredText) -> list[str]:
        """A line for each token. `token` is the vocabulary's spelling, which also shows a part of a character."""
        lines = [f"{'position':>8} {'id':>7} {'scored':<6} {'text':<24} token"]
        for position, (number, scored) in enumerate(zip(text.tokens.tolist(), text.scored, strict=True)):
            spelling = f"{self.text([number])!r:<24} {self.spellings.get(number, '')!r}" if self.tokenizer else ""
            lines.append(f"{position:>8} {number:>7} {'yes' if scored else 'no':<6} {spelling}".rstrip())
        return lines


def preview_lines(
    wanted: Sequence[str],
    sets: Mapping[str, list[Rows]],
    texts_of: Callable[[Arrays], list[ScoredText]],
    decoder: Decoder,
) -> list[str]:
    """The tables for --preview's [SET:]N. In `sets`, the training data has the empty name.

    The examples of a set's sources are numbered in a row.
    """
    lines = []
    for word in wanted:
        name, _, number = word.rpartition(":")
        if name not in sets:
            forms = ", ".join(f"{known}:N" if known else "N" for known in sets)
            raise UserError(f"--preview {word} names no data. Use {forms or 'N, with --train-data'}.")
        size = sum(map(len, sets[name]))
        if not (number.isascii() and number.isdigit() and len(number) < 20 and 1 <= int(number) <= size):
            raise UserError(f"--preview {word} names no example. Use a number from 1 to {size}.")
        for text in texts_of(read_in_a_row(list(map(Subset, sets[name])), [int(number) - 1])[0]):
            title = ", ".join(filter(None, [f"example {word}", text.title]))
            lines += ["", f"{title}: {len(text.tokens):,} tokens, {text.scored.sum():,} scored", *decoder.table(text)]
    return lines


def _shortened(text: str) -> str:
    if len(text) > SHOWN_CHARACTERS:
        half = SHOWN_CHARACTERS // 2
        text = f"{text[:half]} ... ({len(text) - 2 * half:,} more characters) ... {text[-half:]}"
    return repr(text)[1:-1]
