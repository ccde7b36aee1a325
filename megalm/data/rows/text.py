"""Tokenizes plain text: a prompt and its answer, between BOS and one end token."""

from typing import NamedTuple

import numpy as np

from megalm.data.rows.forms import TextPair
from megalm.data.rows.template import encode_prefix
from megalm.tokenizer.backends import Tokenizer

BOUNDARY_CHARACTERS = 200  # How far from the boundary of a prompt and its answer one may change the other's tokens.
MERGED = (
    "one token spans the end of the prompt and the start of the completion, and is scored. End the prompt before a "
    "space, and start the completion with that space"
)


class EncodedText(NamedTuple):
    tokens: list[int]
    answer_start: int  # The index of the first token that has any of the answer.
    truncated: bool
    merged: bool  # Whether that token also has some of the prompt.


class TextFormat:
    """`bos` and `end` are the ids to put around each text, if any. A text that has one already gets no second."""

    def __init__(self, tokenizer: Tokenizer, bos: int | None, end: int | None) -> None:
        self.tokenizer = tokenizer
        self.bos = bos
        self.end = end
        special = (token for token in tokenizer.special_tokens() if tokenizer.vocabulary[token] == end)
        self.end_text = next(special, None)

    def pieces(self, pair: TextPair) -> list[str]:
        """The texts to tokenize one by one, without a written end token, which some tokenizers would split.

        The prompt and the answer stay apart, so that the prompt has the ids that it has in generation. They are joined
        only if that would change the text, as with SentencePiece, which starts each text with a space.
        """
        prompt, answer = pair
        if self.end_text is not None and answer.rstrip().endswith(self.end_text):
            answer = answer.rstrip().removesuffix(self.end_text)
        if not (prompt and answer):
            return [prompt + answer]
        tail = prompt[-BOUNDARY_CHARACTERS:]
        head = answer[:BOUNDARY_CHARACTERS]
        tail_ids, head_ids, joined_ids = self.tokenizer.encode_batch([tail, head, tail + head])
        decode = self.tokenizer.decode
        is_unchanged = decode(tail_ids + head_ids) in (tail + head, decode(joined_ids))
        return [prompt, answer] if is_unchanged else [prompt + answer]

    def opening(self, tokens: list[int]) -> list[int]:
        """The ids that go before a text's tokens."""
        return [] if self.bos is None or tokens[:1] == [self.bos] else [self.bos]

    def closing(self, pair: TextPair, tokens: list[int]) -> list[int]:
        """The ids that go after the tokens of `pieces(pair)`. The end token may be ordinary text, such as a newline."""
        is_closed = self.end_text is None and pair.answer and tokens[-1:] == [self.end]
        return [] if self.end is None or is_closed else [self.end]

    def encode(self, pair: TextPair, max_tokens: int) -> tuple[list[int], bool]:
        """The first `max_tokens` ids, and whether there are more."""
        tokens: list[int] = []
        for piece in self.pieces(pair):
            ids, truncated = encode_prefix(self.tokenizer, piece, max_tokens)
            tokens += ids
            if truncated:
                break
        tokens = [*self.opening(tokens), *tokens, *self.closing(pair, tokens)]
        return tokens[:max_tokens], truncated or len(tokens) > max_tokens

    def encode_with_answer(self, pair: TextPair, max_tokens: int) -> EncodedText:
        tokens, truncated = self.encode(pair, max_tokens)
        prompt, _ = encode_prefix(self.tokenizer, pair.prompt, max_tokens)
        opening = self.opening(prompt)
        prompt = [*opening, *prompt][:max_tokens]
        if tokens[: len(prompt)] == prompt or len(prompt) == max_tokens:
            return EncodedText(tokens, len(prompt), truncated, merged=False)
        _, offsets = self.tokenizer.encode_with_places(pair.prompt + pair.answer[:BOUNDARY_CHARACTERS])
        inside = int(np.count_nonzero(offsets[:, 1] <= len(pair.prompt)))
        merged = inside < len(offsets) and bool(offsets[inside, 0] < len(pair.prompt))
        return EncodedText(tokens, len(opening) + inside, truncated, merged)
