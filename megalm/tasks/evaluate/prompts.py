"""Turns benchmarks' texts into token ids, as the model saw text in training. Needs no torch."""

from dataclasses import dataclass

from megalm.data.rows.encode import MalformedRow
from megalm.data.rows.template import ChatTemplate
from megalm.errors import UserError
from megalm.tokenizer.load import Tokenizer
from megalm.tokenizer.resolve import with_bos


@dataclass(frozen=True)
class Prompting:
    tokenizer: Tokenizer
    template_arguments: dict[str, object]
    bos: int | None  # The token before each text that no template has wrapped, if any.
    stops: tuple[int, ...]  # The tokens that end a generated answer.
    vocab_size: int
    max_length: int  # The most tokens that the model reads.

    def template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, self.template_arguments)

    def encode(self, texts: list[str], add_bos: bool) -> list[list[int]]:
        rows = [with_bos(tokens, self.bos if add_bos else None) for tokens in self.tokenizer.encode_batch(texts)]
        if (token := max((max(tokens, default=0) for tokens in rows), default=0)) >= self.vocab_size:
            raise MalformedRow(f"the model has no embedding for the token {self.tokenizer.decode([token])}")
        return rows

    @property
    def first_token(self) -> int:
        """The context of a text that has none."""
        token = self.tokenizer.eod if self.tokenizer.bos is None else self.tokenizer.bos
        if token is None:
            raise UserError(f"a text with no prompt is scored after the end token. {self.tokenizer.eod_advice()}")
        return token
