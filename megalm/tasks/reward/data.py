"""What `megalm reward` makes of a row: the chosen and the rejected text, or one reference answer. Needs no torch."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from megalm.data.rows.dataset import Arrays, Subset
from megalm.data.rows.encode import Dropped, Encoded, Fields, MalformedRow
from megalm.data.rows.fields import field_of, integers_of, is_missing, real_span
from megalm.data.rows.forms import CHAT_COLUMNS, EXAMPLE_HEADERS, PAIR_COLUMNS, PAIR_HEADERS, Chat, RowParser, TextPair
from megalm.data.rows.template import encode_prefix
from megalm.errors import UserError
from megalm.metrics.samples import printable
from megalm.models.config import ModelConfig
from megalm.tasks.finetune.config import FinetuneSettings
from megalm.tasks.finetune.data import ExtraSets, RowRecipe
from megalm.tasks.finetune.encoder import TextEncoder
from megalm.tasks.finetune.preview import ScoredText, scored_at_end
from megalm.tasks.reward.config import RewardSettings
from megalm.tokenizer.load import Tokenizer
from megalm.training.run import Run

VERSION = 2
REFERENCES = "--reference-data"
MOST_GROUPS = 200
TAIL_CHARACTERS = 4096  # The end of a truncated chat that is tokenized, to find its last token.
# The token columns of the TL;DR data: ranked pairs, pairs with a `choice` column, and reference answers.
RANKED, UNRANKED = ("query_chosen_token", "query_rejected_token"), ("query_response0_token", "query_response1_token")
REFERENCE_TOKENS = "query_reference_response_token"


class Text(NamedTuple):
    tokens: np.ndarray  # At most --seq-length. A truncated text keeps its last token, where the score is read.
    truncated: bool
    whole: Any  # The text or the ids before truncation, to tell whether two answers differ at all.


class PairReader(TextEncoder):
    """What the encoders of `reward` and `dpo` share: finding a row's two answers. `pad` is --pad-token-id."""

    forms: Sequence[Sequence[str]] = (*PAIR_HEADERS, RANKED, UNRANKED)

    def __init__(self, run: Run[FinetuneSettings], tokenizer: Tokenizer | None, pad: int | None) -> None:
        super().__init__(run, tokenizer)
        self.pad = pad

    def token_columns(self, fields: Fields) -> Sequence[str]:
        """The columns of the chosen and the rejected token ids, or none if the row is text."""
        if not is_missing(fields.get(RANKED[0])):
            return RANKED
        if is_missing(fields.get(UNRANKED[0])):
            return ()
        choice = str(field_of(fields, "choice")).strip()
        if choice not in ("0", "1"):
            raise MalformedRow(f"'choice' must be 0 or 1, the number of the better answer, not {choice[:40]!r}")
        return UNRANKED if choice == "0" else UNRANKED[::-1]

    def answers(self, parser: RowParser) -> list[Chat | TextPair]:
        answers = parser.pair()
        if self.pad is not None:
            raise UserError(f"--pad-token-id is for rows of token ids, such as {RANKED[0]!r}. Drop it.")
        return answers

    def token_ids(self, fields: Fields, name: str) -> np.ndarray:
        self.refuse_bos_flag()
        if self.pad is None:  # TL;DR's padding is within the model's vocabulary, so nothing else would notice.
            raise UserError(f"the column {name!r} is padded. Give --pad-token-id, which is 50277 in the TL;DR data.")
        tokens = integers_of(fields, name)
        tokens = self.check_ids(tokens[real_span(tokens, self.pad, self.eod)], name)
        if not len(tokens):
            raise MalformedRow(f"{name!r} has no tokens")
        return tokens

    def dropped_as_equal(self, is_cut: bool, warnings: Sequence[str]) -> Dropped:
        cut = f"the answers differ only after --seq-length {self.seq_length}"
        return Dropped(cut if is_cut else "the answers are the same", warnings)


class PairEncoder(PairReader):
    dtypes: Mapping[str, str] = {"tokens": "<i4", "lengths": "<i4", "groups": "u1"}

    def __init__(self, run: Run[RewardSettings], tokenizer: Tokenizer | None) -> None:
        super().__init__(run, tokenizer, run.settings.reward.pad_token_id)
        self.group_by = run.settings.reward.accuracy_by
        self.key += [VERSION, self.pad, self.group_by]

    def encode(self, fields: Fields) -> Encoded | Dropped:
        if columns := self.token_columns(fields):
            texts = [self._pretokenized(fields, name) for name in columns]
            warnings = self.warnings_for_ids
        else:
            parser = self.parser(fields)
            texts = [self._tokenized(answer) for answer in self.answers(parser)]
            warnings = parser.warnings()
        if len(texts) == 2 and np.array_equal(texts[0].tokens, texts[1].tokens):
            is_cut = texts[0].whole != texts[1].whole and any(text.truncated for text in texts)
            return self.dropped_as_equal(is_cut, warnings)
        values = {column: _nested_field(fields, column) for column in self.group_by}
        groups = [f"{column}={value}" for column, value in values.items() if value is not None]
        tokens = [text.tokens for text in texts]
        arrays = {"tokens": np.concatenate(tokens), "lengths": np.array(list(map(len, tokens)))}
        arrays["groups"] = np.frombuffer(json.dumps(groups).encode(), np.uint8)
        return Encoded(arrays, any(text.truncated for text in texts), warnings)

    def _pretokenized(self, fields: Fields, name: str) -> Text:
        tokens = self.token_ids(fields, name)
        kept = np.append(tokens[:-1][: self.seq_length - 1], tokens[-1])
        return Text(kept, len(kept) < len(tokens), tokens.tobytes())

    def _tokenized(self, answer: Chat | TextPair) -> Text:
        if isinstance(answer, TextPair):
            tokens, truncated = self.text_format.encode(answer, self.seq_length)
            return Text(np.array([*tokens[:-1], self.eod]), truncated, answer)
        self.refuse_bos_flag()
        tokenizer, text = self.template.tokenizer, self.template.render(answer.conversation)
        tokens, truncated = encode_prefix(tokenizer, text, self.seq_length)
        if not tokens:
            raise MalformedRow("the chat template gives no text for the chat")
        last = tokenizer.encode_batch([text[-TAIL_CHARACTERS:]])[0][-1:] if truncated else []
        return Text(np.array([*tokens[: len(tokens) - len(last)], *last]), truncated, text)


class ReferenceEncoder(PairEncoder):
    forms = (*EXAMPLE_HEADERS, ("chosen",), (REFERENCE_TOKENS,), RANKED[:1])

    def token_columns(self, fields: Fields) -> Sequence[str]:
        names = (REFERENCE_TOKENS, *CHAT_COLUMNS, "completion", RANKED[0])
        first = next((name for name in names if not is_missing(fields.get(name))), None)
        return [first] if first in (REFERENCE_TOKENS, RANKED[0]) else []

    def answers(self, parser: RowParser) -> list[Chat | TextPair]:
        if parser.first("chosen") and not parser.first("messages", "completion"):
            return (parser.pair() if parser.first("rejected") else parser.answers(["chosen"]))[:1]
        return [parser.example()]


def texts_of(arrays: Arrays) -> list[np.ndarray]:
    return np.split(arrays["tokens"], np.cumsum(arrays["lengths"])[:-1])


def groups_of(arrays: Arrays) -> list[str]:
    """The example's COLUMN=VALUE groups. They name metrics, so whatever would break a log line is escaped."""
    escapes = {ord(character): ascii(character)[1:-1] for character in "\t\n\u2028\u2029"}
    return [printable(name).translate(escapes) for name in json.loads(arrays["groups"].tobytes())]


def groups_in(parts: Iterable[Subset], columns: Sequence[str]) -> list[str]:
    """Each COLUMN=VALUE of --accuracy-by that some example has."""
    rows = (part.read([index])[0] for part in parts if columns for index in range(len(part)))
    groups = sorted({name for arrays in rows for name in groups_of(arrays)})
    for column in columns:
        count = sum(name.startswith(f"{column}=") for name in groups)
        if not 0 < count <= MOST_GROUPS:
            found = f"--accuracy-by {column} has {count:,} values in the evaluation's rows"
            raise UserError(f"{found}. Name a column with 1 to {MOST_GROUPS}.")
    return groups


def _nested_field(fields: Any, column: str) -> Any:
    if not isinstance(fields, Mapping):
        return None
    outer, dot, inner = column.partition(".")
    return fields.get(column) if column in fields or not dot else _nested_field(fields.get(outer), inner)


class RewardRecipe(RowRecipe[RewardSettings]):
    task = "megalm.tasks.reward.task:Reward"
    has_prompts = True
    encoder = PairEncoder

    def configure(self, settings: RewardSettings, config: ModelConfig) -> ModelConfig:
        """Gives the model a head with one output and no bias, which would cancel in every pair."""
        std = (config.hidden_size + 1) ** -0.5
        return replace(config, num_labels=1, label_names=(), score_bias=False, score_std=std)

    def scored_texts(self, arrays: Arrays) -> list[ScoredText]:
        return list(map(scored_at_end, PAIR_COLUMNS, texts_of(arrays)))

    def extra_sets(self, run: Run[RewardSettings], tokenizer: Tokenizer | None) -> ExtraSets:
        paths = run.settings.reward.reference_data
        return {REFERENCES: (paths, ReferenceEncoder(run, tokenizer))} if paths else {}


RECIPE = RewardRecipe()
