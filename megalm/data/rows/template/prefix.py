"""Tokenizes only as much of a long text as its first tokens need."""

import re
from collections.abc import Iterator

import numpy as np

from megalm.data.rows.encode import MalformedRow
from megalm.tokenizer.backends import Tokenizer

# Tokenizers need a few hundred bytes of memory per character. A large `max_tokens` raises this limit.
MAX_CHARACTERS = 2_000_000
MAX_CHARACTERS_PER_TOKEN = 16
# Cutting a text can change its last few tokens, so a prefix must give this many more tokens than are kept.
SPARE_TOKENS = 64
LONGEST_WORD = 65_536
WORD_END = re.compile(r"(?<=\S)\s")


def encode_prefix(tokenizer: Tokenizer, text: str, max_tokens: int | None) -> tuple[list[int], bool]:
    """The first `max_tokens` ids of `text`, and whether it has more. Time and memory do not grow with the rest.

    Raises MalformedRow if that takes more than 2,000,000 characters, and more than 16 for each of `max_tokens`.
    """
    for prefix in _prefixes(text, max_tokens):
        ids = tokenizer.encode_batch([prefix])[0]
        if len(prefix) == len(text) or len(ids) > (max_tokens or 0) + SPARE_TOKENS:
            break
    return ids[:max_tokens], max_tokens is not None and len(ids) > max_tokens


def encode_prefix_with_offsets(
    tokenizer: Tokenizer, text: str, max_tokens: int | None
) -> tuple[list[int], np.ndarray, bool]:
    """As `encode_prefix`, with an array [tokens, 2] of each token's start and end offsets, in characters."""
    for prefix in _prefixes(text, max_tokens):
        ids, offsets = tokenizer.encode_with_places(prefix)
        if len(prefix) == len(text) or len(ids) > (max_tokens or 0) + SPARE_TOKENS:
            break
    return ids[:max_tokens], offsets[:max_tokens], max_tokens is not None and len(ids) > max_tokens


def _prefixes(text: str, max_tokens: int | None) -> Iterator[str]:
    """Prefixes that double in length, up to the whole text or the limit.

    Each ends with a word, since tokenizers split text into words first. Only a word of more than LONGEST_WORD
    characters is cut, and then that far from the tokens that are likely to be kept.
    """
    limit = max(MAX_CHARACTERS, MAX_CHARACTERS_PER_TOKEN * (max_tokens or 0))
    length = len(text) if max_tokens is None else 6 * (max_tokens + SPARE_TOKENS)
    while length <= limit:
        word_end = WORD_END.search(text, length, length + LONGEST_WORD)
        prefix = text[: word_end.start() if word_end else length + LONGEST_WORD]
        yield prefix
        length = min(2 * len(prefix), max(limit, len(prefix) + 1))
    raise MalformedRow(f"the row has {len(text):,} characters, and at most {limit:,} are tokenized. Shorten the row")
