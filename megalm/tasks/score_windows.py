"""What `megalm score` reads in a row, cut into windows."""

from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from megalm.data.chat import Chat
from megalm.data.rows import MalformedRow
from megalm.data.rows_fields import text_of
from megalm.data.text.row import missing_keys
from megalm.data.tokenizer import Tokenizer
from megalm.tasks.reward_rows import exchange


class Text(NamedTuple):
    pieces: list[str]  # Tokenized apart.
    windowed: bool  # An answer is judged whole, and a document in parts.
    is_chat: bool = False

    @property
    def size(self) -> int:
        return sum(map(len, self.pieces))


class Cut(NamedTuple):
    texts: list[np.ndarray]
    shares: list[float]  # Of each text in the row's score.
    tokens: int
    cut: bool


class Windows:
    def __init__(
        self, tokenizer: Tokenizer, length: int, bos: int | None, end: Sequence[int], field: str | None
    ) -> None:
        self.opening = [] if bos is None else [bos]
        self.chat, self.length, self.end, self.field = Chat(tokenizer), length, list(end), field

    def of(self, fields: Mapping[str, Any]) -> Text:
        for name in () if self.field else ("messages", "completion"):
            if fields.get(name) is not None:
                pieces, is_chat = exchange(self.chat, fields, name)
                return Text(pieces, False, is_chat)
        name = self.field or "text"
        if name not in fields:
            raise MalformedRow(f"{missing_keys([name], fields)}. --text-field names the documents' column")
        value = fields[name]
        if isinstance(value, bytes):
            value = value.decode(errors="surrogateescape")
        return Text([text_of("" if value is None or value != value else value, name)], True)  # pandas writes NaN.

    def cut(self, texts: Sequence[Text]) -> list[Cut]:
        pieces = iter(self.chat.tokenizer.encode_batch([piece for text in texts for piece in text.pieces]))
        return [self._cut(text, [t for ids in islice(pieces, len(text.pieces)) for t in ids]) for text in texts]

    def _cut(self, text: Text, tokens: list[int]) -> Cut:
        opening, end = ([], []) if text.is_chat else (self.opening, self.end)
        tokens = tokens[len(opening) :] if tokens[:1] == opening else tokens  # A text may spell out its BOS.
        room = max(1, self.length - len(opening) - len(end))
        starts = range(0, len(tokens), room) if text.windowed or not tokens else [max(0, len(tokens) - room)]
        windows = [tokens[start : start + room] for start in starts]
        total = sum(map(len, windows))
        shares = [len(window) / total for window in windows]
        return Cut(
            [np.array(opening + window + end, np.int32) for window in windows], shares, len(tokens), total < len(tokens)
        )
