"""What `megalm dpo` makes of a row: a prompt, and the chosen and the rejected answer to it. Needs no torch."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np

from megalm.data.rows.conversation import Conversation
from megalm.data.rows.dataset import Arrays
from megalm.data.rows.encode import Dropped, Encoded, Fields
from megalm.data.rows.forms import PAIR_COLUMNS, Chat, TextPair
from megalm.data.rows.template import encode_prefix
from megalm.data.rows.text import MERGED
from megalm.errors import UserError
from megalm.models.config import ModelConfig
from megalm.tasks.dpo.config import DpoSettings
from megalm.tasks.finetune.data import RowRecipe
from megalm.tasks.finetune.preview import ScoredText
from megalm.tasks.reward.data import PairReader, texts_of
from megalm.tokenizer.load import Tokenizer
from megalm.training.reference import required
from megalm.training.run import Run, without_dropout
from megalm.training.start import Start

VERSION = 1
OTHER_TURNS = (
    "an answer has a turn of weight 0, or one that is not the assistant's, and DPO scores every token after the "
    "prompt. End each answer with the first turn in which the two differ"
)


class Pair(NamedTuple):
    texts: Sequence[Any]  # The chosen and the rejected tokens, each with the prompt, and at most --seq-length.
    prompt_length: int | None  # None if the row does not say. The prompt is then all that the texts start with alike.
    truncated: bool
    differ: bool  # Whether the answers differed before truncation.
    warnings: Sequence[str] = ()


class DpoEncoder(PairReader):
    # `tokens` are the prompt, the chosen answer and the rejected answer, and `lengths` are theirs.
    dtypes: Mapping[str, str] = {"tokens": "<i4", "lengths": "<i4"}

    def __init__(self, run: Run[DpoSettings], tokenizer: Tokenizer | None) -> None:
        super().__init__(run, tokenizer, run.settings.dpo.pad_token_id)
        self.key += [VERSION, self.pad]

    def encode(self, fields: Fields) -> Encoded | Dropped:
        pair = self._pair(fields)
        chosen, rejected = pair.texts
        if np.array_equal(chosen, rejected):
            return self.dropped_as_equal(pair.differ and pair.truncated, pair.warnings)
        length = min(common_length(chosen, rejected), len(chosen) - 1, len(rejected) - 1)
        if pair.prompt_length is not None:
            length = min(length, pair.prompt_length)
        if length <= 0:
            return Dropped("the answers share no prompt", pair.warnings)
        parts = [chosen[:length], chosen[length:], rejected[length:]]
        arrays = {"tokens": np.concatenate(parts), "lengths": np.array([len(part) for part in parts])}
        return Encoded(arrays, pair.truncated, pair.warnings)

    def _pair(self, fields: Fields) -> Pair:
        if columns := self.token_columns(fields):
            texts = [self.token_ids(fields, name) for name in columns]
            truncated = max(map(len, texts)) > self.seq_length
            kept = [text[: self.seq_length] for text in texts]
            return Pair(kept, None, truncated, not np.array_equal(texts[0], texts[1]), self.warnings_for_ids)
        parser = self.parser(fields)
        answers = self.answers(parser)
        if isinstance(answers[0], TextPair):
            pair = self._texts(cast(list[TextPair], answers))
        else:
            pair = self._chats([chat.conversation for chat in cast(list[Chat], answers)])
        return pair._replace(warnings=[*parser.warnings(), *pair.warnings])

    def _texts(self, answers: list[TextPair]) -> Pair:
        texts = [self.text_format.encode_with_answer(answer, self.seq_length) for answer in answers]
        return Pair(
            [text.tokens for text in texts],
            min(text.answer_start for text in texts) if answers[0].prompt else None,
            any(text.truncated for text in texts),
            answers[0] != answers[1],
            [MERGED] if any(text.merged for text in texts) else [],
        )

    def _chats(self, chats: list[Conversation]) -> Pair:
        """The prompt ends before the last assistant turn that both chats reach by the same messages."""
        self.refuse_bos_flag()
        rendered = [self.template.render(chat) for chat in chats]
        encoded = [encode_prefix(self.template.tokenizer, text, self.seq_length) for text in rendered]
        texts, cut = zip(*encoded, strict=True)
        chosen, rejected = (chat.messages for chat in chats)
        turns = list(zip(chosen, rejected, strict=False))[: common_length(chosen, rejected) + 1]
        asked = max((n for n, (one, other) in enumerate(turns) if one.role == other.role == "assistant"), default=0)
        question = replace(chats[0], messages=chosen[:asked])
        prompt = self.template.prompt_tokens(question, self.seq_length) if asked else []
        is_plain = all(message.role == "assistant" and message.trained for message in chosen[asked:] + rejected[asked:])
        warnings = [OTHER_TURNS] if asked and not is_plain else []
        return Pair(texts, common_length(prompt, texts[0]), any(cut), rendered[0] != rendered[1], warnings)


def common_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """How many items the two sequences start with alike."""
    differing = (index for index, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differing, min(len(first), len(second)))


class DpoRecipe(RowRecipe[DpoSettings]):
    task = "megalm.tasks.dpo.task:DPO"
    has_prompts = True
    encoder = DpoEncoder

    def configure(self, settings: DpoSettings, config: ModelConfig) -> ModelConfig:
        return without_dropout(super().configure(settings, config))

    def needs_reference(self, settings: DpoSettings) -> bool:
        return not settings.dpo.precompute_ref_log_probs

    def resources(self, run: Run[DpoSettings], start: Start, tokenizer: Tokenizer | None) -> None:
        if start.state and start.state.get("task") != self.name:
            raise UserError("that checkpoint is not of a DPO run. Give it as --init-from, with a new --save folder.")
        required(run.reference)

    def scored_texts(self, arrays: Arrays) -> list[ScoredText]:
        prompt, *answers = texts_of(arrays)
        return [
            ScoredText(title, np.concatenate([prompt, answer]), np.arange(len(prompt) + len(answer)) >= len(prompt))
            for title, answer in zip(PAIR_COLUMNS, answers, strict=True)
        ]


RECIPE = DpoRecipe()
