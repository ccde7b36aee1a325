"""The base class of encoders whose rows may hold text, chats or token ids."""

from typing import Any

import numpy as np

from megalm.data.rows.encode import Fields, MalformedRow
from megalm.data.rows.forms import RowParser
from megalm.data.rows.template import ChatTemplate
from megalm.data.rows.text import TextFormat
from megalm.errors import UserError
from megalm.tasks.finetune.config import FinetuneSettings, template_arguments
from megalm.tokenizer.load import Tokenizer
from megalm.training.run import Run

VERSION = 2  # The version of how rows are read and rendered. It is part of every subclass's cache key.
IDS_ONLY = "--chat-template-kwargs has no effect on token ids. Drop it"


class TextEncoder:
    def __init__(self, run: Run[FinetuneSettings], tokenizer: Tokenizer | None) -> None:
        self.seq_length = run.seq_length
        self.vocab_size = run.config.vocab_size
        self.eod = next((token for token in (run.vocabulary.eod, *run.config.eos_token_ids) if token is not None), None)
        self.bos = run.vocabulary.bos
        self.bos_flagged = run.settings.chat.prepend_bos is not None
        self.renamed = run.settings.data.renamed_columns()
        arguments = template_arguments(run.settings.chat.chat_template_kwargs)
        self.tokenizer = tokenizer
        self._template = ChatTemplate(tokenizer, arguments) if tokenizer else None
        self._text_format = TextFormat(tokenizer, self.bos, self.eod) if tokenizer else None
        self.warnings_for_ids = [IDS_ONLY] if arguments else []
        self.key: Any = [type(self).__name__, VERSION, self.seq_length, self.vocab_size, self.eod, self.bos]
        self.key += [self.bos_flagged, arguments, self._template and self._template.sources]

    @property
    def template(self) -> ChatTemplate:
        if self._template is None:
            raise UserError("the rows are text, but the model comes with no tokenizer. Give --tokenizer-model.")
        return self._template

    @property
    def text_format(self) -> TextFormat:
        """How plain text, which gets an end token, is tokenized."""
        if self._text_format is None or self.eod is None:
            raise UserError(f"the tokenizer has no end token for answers. {self.template.tokenizer.eod_advice()}")
        return self._text_format

    def parser(self, fields: Fields) -> RowParser:
        return RowParser(fields, self.template, self.renamed)

    def check_ids(self, tokens: np.ndarray, name: str, advice: str = "") -> np.ndarray:
        if len(wrong := tokens[(tokens < 0) | (tokens >= self.vocab_size)]):
            last = self.vocab_size - 1
            raise MalformedRow(f"{name!r} has the id {wrong[0]}, but the model's go from 0 to {last}{advice}")
        return tokens

    def refuse_bos_flag(self) -> None:
        if self.bos_flagged:
            raise UserError("--prepend-bos is for prompts that are text: templates and token ids bring their own.")
