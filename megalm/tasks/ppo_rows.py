"""What `megalm ppo` makes of a row: a prompt's tokens, and what its reward will need. Needs no torch."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from megalm.data.chat import CLOSE, Chat
from megalm.data.rows import Dropped, Encoded, MalformedRow
from megalm.data.rows_cache import Arrays
from megalm.data.rows_fields import (
    Message,
    check_ids,
    field_of,
    integers_of,
    list_of,
    messages_of,
    real_span,
    shortened,
    text_of,
)
from megalm.data.tokenizer import Tokenizer
from megalm.engine.job import Run
from megalm.engine.opening import BOS_IS_FOR_TEXT, with_bos
from megalm.errors import UserError

VERSION = 1
Fields = Mapping[str, Any]


class Prompt(NamedTuple):
    tokens: np.ndarray
    closing: list[int]  # What a chat's template puts after the end token. A reward model was trained with it.
    reference: str | None  # The row's own answer, for ROUGE.
    given: Any = None  # For a reward function: the text or the messages, and the row's other columns.
    columns: Fields | None = None


def prompt_of(arrays: Arrays) -> Prompt:
    return Prompt(arrays["tokens"].astype(np.int64), *json.loads(arrays["notes"].tobytes()))


class PromptEncoder:
    dtypes: Mapping[str, str] = {"tokens": "<i4", "notes": "u1"}
    forms = (("prompt",), ("messages",))

    def __init__(self, job: Run, tokenizer: Tokenizer | None) -> None:
        flags, self.bos, self.vocab_size = job.settings.ppo, job.vocabulary.bos, job.config.vocab_size
        self.column, self.pad, self.room = flags.token_column, flags.pad_token_id, job.seq_length - flags.max_new_tokens
        self.bos_flagged = job.settings.chat.prepend_bos is not None
        self.for_function = job.settings.scoring.reward_function is not None
        self.chat = Chat(tokenizer) if tokenizer else None
        self.closing = _closing(self.chat) if self.chat and self.chat.template else []
        self.key = ["ppo", VERSION, self.column, self.pad, self.room, self.vocab_size, self.for_function]
        self.key += [self.bos, self.bos_flagged]

    def encode(self, fields: Fields) -> Encoded | Dropped:
        name = self.column or ("messages" if fields.get("prompt") is None and "messages" in fields else "prompt")
        prompt = self._ready(fields, name) if self.column else self._tokenized(fields, name)
        if not len(prompt.tokens):
            raise MalformedRow(f"{name!r} has no tokens")
        check_ids(prompt.tokens, name, self.vocab_size)
        if len(prompt.tokens) + len(prompt.closing) > self.room:
            return Dropped(f"--seq-length less --max-new-tokens leaves only {self.room} tokens for the prompt")
        answer = fields.get("completion")
        notes: list[object] = [prompt.closing, answer if isinstance(answer, str) else prompt.reference]
        if self.for_function:
            taken = (name, "prompts", "completions")
            notes += [prompt.given, {key: value for key, value in fields.items() if key not in taken}]
        stored = np.frombuffer(json.dumps(notes, default=str).encode(), np.uint8)
        return Encoded({"tokens": prompt.tokens, "notes": stored})

    def show(self, arrays: Arrays) -> list[str]:
        ids = arrays["tokens"].tolist()
        return [f"first prompt: {shortened(self.chat.tokenizer.decode(ids) if self.chat else json.dumps(ids)[1:-1])}"]

    def _ready(self, fields: Fields, name: str) -> Prompt:
        self._check_no_bos_flag()
        tokens = integers_of(field_of(fields, name), name)
        tokens = tokens[real_span(tokens, self.pad, None)]
        check_ids(tokens, name, self.vocab_size)
        text = self.chat.tokenizer.decode(tokens.tolist()) if self.chat and self.for_function else None
        return Prompt(tokens, [], None, text)

    def _tokenized(self, fields: Fields, name: str) -> Prompt:
        value = field_of(fields, name)
        if self.chat is None:
            raise UserError("the rows are text, but the model comes with no tokenizer. Give --tokenizer-model.")
        if name != "messages" and not isinstance(value, list):
            tokens = self.chat.tokenizer.encode_batch([text_of(value, name)])[0]
            return Prompt(np.array(with_bos(tokens, self.bos), np.int64), [], None, value)
        self._check_no_bos_flag()
        messages = messages_of(value, name)
        answer = messages.pop()["content"] if messages[-1]["role"] == "assistant" else None
        if not messages:
            raise MalformedRow(f"{name!r} has nothing before the assistant's answer")
        tools = list_of(fields["tools"], "tools") if fields.get("tools") else None
        return Prompt(np.array(self.chat.tokens(messages, True, tools), np.int64), self.closing, answer, messages)

    def _check_no_bos_flag(self) -> None:
        if self.bos_flagged:
            raise UserError(BOS_IS_FOR_TEXT)


def _closing(chat: Chat) -> list[int]:
    exchange: list[Message] = [{"role": "user", "content": "?"}, {"role": "assistant", "content": CLOSE}]
    stop = chat.stop_token()
    if stop is None:
        return []
    after = chat.tokenizer.encode_batch([chat.render(exchange).partition(CLOSE)[2]])[0]
    return after[after.index(stop) + 1 :] if stop in after else []
