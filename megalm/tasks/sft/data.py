"""What `megalm sft` makes of a row: its tokens, and which of them are scored. Needs no torch."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np

from megalm.data.rows.dataset import Arrays
from megalm.data.rows.encode import Dropped, Encoded, Fields, MalformedRow
from megalm.data.rows.fields import integers_of, is_missing, real_span
from megalm.data.rows.forms import EXAMPLE_HEADERS, Chat, TextPair
from megalm.data.rows.text import MERGED
from megalm.errors import UserError
from megalm.tasks.finetune.data import RowRecipe
from megalm.tasks.finetune.encoder import TextEncoder
from megalm.tasks.finetune.preview import ScoredText
from megalm.tasks.sft.config import SftSettings
from megalm.tokenizer.load import Tokenizer
from megalm.training.run import Run
from megalm.training.start import Start

VERSION = 3
IGNORED = -100  # The value in a `labels` column that excludes a token from the loss.
MASKED = -1


class Turns(NamedTuple):
    """A row's tokens. Text is tokenized only to one token past --seq-length."""

    tokens: Any
    answers: np.ndarray  # Each token's answer, numbered from 1. It is MASKED in a turn of weight 0, and else 0.
    last_answer: int
    truncated: bool = False
    warnings: Sequence[str] = ()


class SftEncoder(TextEncoder):
    # `asked` is the length of the prompt: the tokens before the last answer.
    dtypes: Mapping[str, str] = {"tokens": "<i4", "scored": "?", "asked": "<i4"}
    forms = (*EXAMPLE_HEADERS, ("input_ids",))

    def __init__(self, run: Run[SftSettings], tokenizer: Tokenizer | None) -> None:
        super().__init__(run, tokenizer)
        self.flags = run.settings.sft
        self.key += [VERSION, asdict(self.flags)]

    def encode(self, fields: Fields) -> Encoded | Dropped:
        tokens, answers, last_answer, truncated, warnings = self._turns(fields)
        loss_on = self.flags.loss_on
        scored = {"assistant": answers > 0, "last": answers == max(last_answer, 1), "all": answers != MASKED}[loss_on]
        scored[:1] = False  # Nothing comes before the first token to predict it.
        last_answer_is_cut = truncated and last_answer > answers.max(initial=0)
        is_cut = bool(scored[self.seq_length :].any() or last_answer_is_cut)
        if not scored[: self.seq_length].any():
            late = f"the answer starts after --seq-length {self.seq_length}"
            return Dropped(late if is_cut else "no token is scored", warnings)
        end = np.flatnonzero(scored[: self.seq_length])[-1] + 1  # What follows the last scored token changes no loss.
        column = self.flags.prompt_column
        asked = self._prompt_length(fields, column, tokens, truncated) if column else answers[:end].clip(0).argmax()
        return Encoded({"tokens": tokens[:end], "scored": scored[:end], "asked": np.array([asked])}, is_cut, warnings)

    def _prompt_length(self, fields: Fields, name: str, tokens: Any, truncated: bool) -> int:
        prompt = integers_of(fields, name)
        length = len(prompt[real_span(prompt, self.flags.pad_token_id, None)])
        if length >= len(tokens) and not truncated:
            raise MalformedRow(f"{name!r} has {length} tokens, and so is not the start of a row of {len(tokens)}")
        return length

    def _turns(self, fields: Fields) -> Turns:
        if self.flags.token_column or not is_missing(fields.get("input_ids")):
            self.refuse_bos_flag()
            return self._pretokenized(fields, self.flags.token_column or "input_ids")
        if self.flags.pad_token_id is not None:
            raise UserError("--pad-token-id is for rows of token ids. Name their column with --token-column.")
        parser = self.parser(fields)
        example = parser.example(needs_prompt=True)
        turns = self._text(example) if isinstance(example, TextPair) else self._chat(example)
        return turns._replace(warnings=[*parser.warnings(), *turns.warnings])

    def _text(self, pair: TextPair) -> Turns:
        text = self.text_format.encode_with_answer(pair, self.seq_length + 1)
        answers = (np.arange(len(text.tokens)) >= text.answer_start).astype(np.int64)
        return Turns(text.tokens, answers, 1, text.truncated, [MERGED] if text.merged else [])

    def _chat(self, chat: Chat) -> Turns:
        self.refuse_bos_flag()
        encoded = self.template.encode(chat.conversation, self.seq_length + 1)
        numbers = [0]  # The answer number for each of the template's turn numbers.
        for index, message in enumerate(chat.conversation.messages):
            if message.role == "assistant":
                numbers.append(MASKED if not message.trained else len(numbers) if index >= chat.context_length else 0)
        return Turns(encoded.tokens, np.array(numbers)[encoded.turns], max(numbers), encoded.truncated)

    def _pretokenized(self, fields: Fields, name: str) -> Turns:
        """A row of token ids, without its padding: where `attention_mask` is 0, or --pad-token-id at its ends."""
        tokens = integers_of(fields, name)
        names = ("attention_mask", "labels", "assistant_masks", "completion_mask")
        masks = {other: integers_of(fields, other) for other in names if not is_missing(fields.get(other))}
        for other, values in masks.items():
            if len(values) != len(tokens):
                raise MalformedRow(f"{other!r} has {len(values)} entries for the {len(tokens)} of {name!r}")
        real: Any = real_span(tokens, self.flags.pad_token_id, self.eod)
        real = masks.pop("attention_mask") != 0 if "attention_mask" in masks else real
        self.check_ids(tokens[real], name, ". If that is padding, give --pad-token-id")
        scored = np.ones(len(tokens), bool)
        if "labels" in masks:
            scored = (labels := masks.pop("labels")) != IGNORED
            if (labels != tokens)[real][scored[real]].any():
                raise MalformedRow(f"each of 'labels' must be {IGNORED} or the token of {name!r} in the same place")
        for mask in masks.values():
            scored &= mask != 0
        starts = np.diff(scored[real].astype(np.int64), prepend=0) > 0
        return Turns(tokens[real], np.cumsum(starts) * scored[real], int(starts.sum()), warnings=self.warnings_for_ids)


class SftRecipe(RowRecipe[SftSettings, Tokenizer | None]):
    task = "megalm.tasks.sft.task:SFT"
    has_prompts = True
    encoder = SftEncoder

    def scored_texts(self, arrays: Arrays) -> list[ScoredText]:
        return [ScoredText("", arrays["tokens"], arrays["scored"])]

    def resources(self, run: Run[SftSettings], start: Start, tokenizer: Tokenizer | None) -> Tokenizer | None:
        """The tokenizer, if the ranks need it to decode generated answers."""
        if not run.settings.sft.eval_new_tokens:
            return None
        if tokenizer is None:
            raise UserError("--eval-new-tokens compares texts, and so needs a tokenizer. Give --tokenizer-model.")
        return tokenizer


RECIPE = SftRecipe()
