"""What `megalm sft` makes of a row: its tokens, and which of them are scored. Needs no torch."""

from collections.abc import Mapping
from dataclasses import asdict
from itertools import groupby
from typing import Any

import numpy as np

from megalm.data.readers.row import missing_keys
from megalm.data.rows.dataset import Arrays
from megalm.data.rows.encode import Dropped, Encoded, Fields, MalformedRow
from megalm.data.rows.fields import integers_of, list_of, messages_of, real_span, shortened, text_of
from megalm.errors import UserError
from megalm.tasks.finetune.data import RowRecipe, TextEncoder
from megalm.tasks.sft.config import SftSettings
from megalm.tokenizer.load import Tokenizer
from megalm.tokenizer.resolve import with_bos
from megalm.training.run import Run
from megalm.training.start import Start

VERSION = 2
IGNORED = -100  # In a `labels` column.
SHOWN_SPANS = 8
Turns = tuple[Any, np.ndarray]  # Token ids, and the number of each token's answer: from 1, or 0 outside any answer.


class SftEncoder(TextEncoder):
    # `asked` is the length of the prompt: the tokens before the last answer.
    dtypes: Mapping[str, str] = {"tokens": "<i4", "scored": "?", "asked": "<i4"}
    forms = (("messages",), ("prompt", "completion"), ("input_ids",))

    def __init__(self, run: Run[SftSettings], tokenizer: Tokenizer | None) -> None:
        super().__init__(run, tokenizer)
        self.flags = run.settings.sft
        self.key += [VERSION, asdict(self.flags)]

    def encode(self, fields: Fields) -> Encoded | Dropped:
        tokens, turns = self._turns(fields)
        scored = {"assistant": turns > 0, "last": turns == turns.max(initial=1), "all": turns >= 0}[self.flags.loss_on]
        scored[:1] = False  # Nothing comes before the first token to predict it.
        if not scored.any():
            return Dropped("no token is scored")
        if not scored[: self.seq_length].any():
            return Dropped(f"the answer starts after --seq-length {self.seq_length}")
        end = np.flatnonzero(scored[: self.seq_length])[-1] + 1  # What follows the last scored token changes no loss.
        column = self.flags.prompt_column
        asked = self._prompt_length(fields, column, tokens) if column else turns[:end].argmax()
        arrays = {"tokens": tokens[:end], "scored": scored[:end], "asked": np.array([asked])}
        return Encoded(arrays, truncated=bool(scored[end:].any()))

    def show(self, arrays: Arrays) -> list[str]:
        spans = []
        for scored, places in groupby(range(len(arrays["tokens"])), arrays["scored"].item):
            text = shortened(self.decode(arrays["tokens"][list(places)].tolist()))
            spans.append(f"[[{text}]]" if scored else text)
        more = " ..." if len(spans) > SHOWN_SPANS else ""
        return [f"first example, with the scored part in [[ ]]: {''.join(spans[:SHOWN_SPANS])}{more}"]

    def _prompt_length(self, fields: Fields, name: str, tokens: Any) -> int:
        prompt = integers_of(fields, name)
        length = len(prompt[real_span(prompt, self.flags.pad_token_id, None)])
        if length >= len(tokens):
            raise MalformedRow(f"{name!r} has {length} tokens, and so is not the start of a row of {len(tokens)}")
        return length

    def _turns(self, fields: Fields) -> Turns:
        has = {name for name, value in fields.items() if value is not None}
        pretokenized = self.flags.token_column or "input_ids" in has
        if pretokenized or "messages" in has or isinstance(fields.get("prompt"), list):
            self.refuse_bos_flag()
        if pretokenized:
            return self._pretokenized(fields, self.flags.token_column or "input_ids")
        if self.flags.pad_token_id is not None:
            raise UserError("--pad-token-id is for rows of token ids. Name their column with --token-column.")
        if "messages" not in has and not fields.keys() >= {"prompt", "completion"}:
            raise MalformedRow(
                "a row needs 'messages', 'prompt' and 'completion', or 'input_ids', but has "
                f"{missing_keys(['messages', 'prompt', 'completion'], has)}. --columns OURS=THEIRS renames them"
            )
        chat = self.require_chat()
        tools = list_of(fields["tools"], "tools") if fields.get("tools") else None
        if "messages" in has:
            return chat.turns(messages_of(fields["messages"], "messages"), tools)
        prompt, completion = fields["prompt"], fields["completion"]
        if isinstance(prompt, list) or isinstance(completion, list):
            asked, answered = (
                messages_of([{"role": role, "content": value}] if isinstance(value, str) else value, name)
                for name, role, value in (("prompt", "user", prompt), ("completion", "assistant", completion))
            )
            tokens, turns = chat.turns(asked + answered, tools)
            return tokens, np.maximum(0, turns - sum(message["role"] == "assistant" for message in asked))
        if self.eod is None:
            raise UserError(f"the tokenizer has no end token for completions. {chat.tokenizer.eod_advice()}")
        first, second = chat.tokenizer.encode_batch([text_of(prompt, "prompt"), text_of(completion, "completion")])
        asking = with_bos(first, self.bos)
        return [*asking, *second, self.eod], np.repeat([0, 1], [len(asking), len(second) + 1])

    def _pretokenized(self, fields: Fields, name: str) -> Turns:
        """Padding is where `attention_mask` is 0, or else the runs of --pad-token-id at the row's two ends."""
        tokens = integers_of(fields, name)
        names = ("attention_mask", "labels", "assistant_masks", "completion_mask")
        masks = {other: integers_of(fields, other) for other in names if fields.get(other) is not None}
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
        return tokens[real], np.cumsum(starts) * scored[real]


class SftRecipe(RowRecipe[SftSettings, Tokenizer | None]):
    task = "megalm.tasks.sft.task:SFT"
    has_prompts = True
    encoder = SftEncoder

    def resources(self, run: Run[SftSettings], start: Start, tokenizer: Tokenizer | None) -> Tokenizer | None:
        """The ranks need the tokenizer only to decode generated answers."""
        if not run.settings.sft.eval_new_tokens:
            return None
        if tokenizer is None:
            raise UserError("--eval-new-tokens compares texts, and so needs a tokenizer. Give --tokenizer-model.")
        return tokenizer


RECIPE = SftRecipe()
