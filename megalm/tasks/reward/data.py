"""What `megalm reward` makes of a row: the chosen and the rejected text, or one reference answer. Needs no torch."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from megalm.data.rows.chat import Chat
from megalm.data.rows.dataset import Arrays, Subset
from megalm.data.rows.encode import Dropped, Encoded, Fields, MalformedRow
from megalm.data.rows.fields import field_of, integers_of, messages_of, real_span, shortened, text_of
from megalm.errors import UserError
from megalm.models.config import ModelConfig
from megalm.tasks.finetune.data import ExtraSets, RowRecipe, TextEncoder
from megalm.tasks.reward.config import RewardSettings
from megalm.tokenizer.load import Tokenizer
from megalm.tokenizer.resolve import with_bos
from megalm.training.run import Run

VERSION = 1
REFERENCES = "--reference-data"
MOST_GROUPS = 200
# The token columns of the TL;DR data: ranked pairs, pairs with a `choice` column, and reference answers.
RANKED, UNRANKED = ("query_chosen_token", "query_rejected_token"), ("query_response0_token", "query_response1_token")
REFERENCE_TOKENS = "query_reference_response_token"


def exchange(chat: Chat, fields: Fields, name: str) -> tuple[list[str], bool]:
    """The prompt and the answer in column `name`, as pieces to tokenize separately, and whether they are a chat."""
    prompt, answer = fields.get("prompt"), field_of(fields, name)
    if name != "messages" and not (isinstance(prompt, list) or isinstance(answer, list)):
        return [text_of("" if prompt is None else prompt, "prompt"), text_of(answer, name)], False
    plain = isinstance(answer, str) and name != "messages"
    messages = messages_of([{"role": "assistant", "content": answer}] if plain else answer, name)
    # Some data sets have the whole chat in each answer, and the prompt again beside them.
    if prompt and name != "messages" and messages[0]["role"] == "assistant":
        asked = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        messages = messages_of(asked, "prompt") + messages
    return [chat.render(messages)], True


class PairEncoder(TextEncoder):
    dtypes: Mapping[str, str] = {"tokens": "<i4", "lengths": "<i4", "groups": "u1"}

    def __init__(self, run: Run[RewardSettings], tokenizer: Tokenizer | None) -> None:
        super().__init__(run, tokenizer)
        self.pad = run.settings.reward.pad_token_id
        self.group_by = run.settings.reward.accuracy_by
        self.key += [VERSION, self.pad, self.group_by]

    def encode(self, fields: Fields) -> Encoded | Dropped:
        whole = [self._tokens(fields, name) for name in self._columns(fields)]
        # A truncated text keeps its last token, where the score is read.
        texts = [np.append(text[:-1][: self.seq_length - 1], text[-1]) for text in whole]
        if len(texts) == 2 and np.array_equal(texts[0], texts[1]):
            cut = f"the answers differ only after --seq-length {self.seq_length}"
            return Dropped("the answers are the same" if np.array_equal(whole[0], whole[1]) else cut)
        values = {column: _nested_field(fields, column) for column in self.group_by}
        groups = [f"{column}={value}" for column, value in values.items() if value is not None]
        arrays = {"tokens": np.concatenate(texts), "lengths": np.array([len(text) for text in texts])}
        arrays["groups"] = np.frombuffer(json.dumps(groups).encode(), np.uint8)
        return Encoded(arrays, truncated=max(map(len, whole)) > self.seq_length)

    def show(self, arrays: Arrays) -> list[str]:
        texts = zip(("chosen", "rejected"), texts_of(arrays), strict=False)
        return [f"first example, {name}, scored at [[ ]]: {marked_at_end(self.decode, ids)}" for name, ids in texts]

    def _columns(self, fields: Fields) -> Sequence[str]:
        if fields.get(RANKED[0]) is not None:
            return RANKED
        if fields.get(UNRANKED[0]) is None:
            return "chosen", "rejected"
        choice = str(field_of(fields, "choice")).strip()
        if choice not in ("0", "1"):
            raise MalformedRow(f"'choice' must be 0 or 1, the number of the better answer, not {choice[:40]!r}")
        return UNRANKED if choice == "0" else UNRANKED[::-1]

    def _tokens(self, fields: Fields, name: str) -> np.ndarray:
        tokens = self._pretokenized(fields, name) if name.endswith("_token") else self._tokenized(fields, name)
        if not len(tokens):
            raise MalformedRow(f"{name!r} has no tokens")
        return self.check_ids(tokens, name)

    def _pretokenized(self, fields: Fields, name: str) -> np.ndarray:
        self.refuse_bos_flag()
        if self.pad is None:  # TL;DR's padding is within the model's vocabulary, so nothing else would notice.
            raise UserError(f"the column {name!r} is padded. Give --pad-token-id, which is 50277 in the TL;DR data.")
        tokens = integers_of(fields, name)
        return tokens[real_span(tokens, self.pad, self.eod)]

    def _tokenized(self, fields: Fields, name: str) -> np.ndarray:
        field_of(fields, name)
        if self.pad is not None and not isinstance(self, ReferenceEncoder):
            raise UserError(f"--pad-token-id is for rows of token ids, such as {RANKED[0]!r}. Drop it.")
        chat = self.require_chat()
        pieces, is_chat = exchange(chat, fields, name)
        if is_chat:
            self.refuse_bos_flag()
        if self.eod is None and not is_chat:
            raise UserError(f"the tokenizer has no end token for answers. {chat.tokenizer.eod_advice()}")
        tokens = [token for piece in chat.tokenizer.encode_batch(pieces) for token in piece]
        return np.array(tokens if is_chat else [*with_bos(tokens, self.bos), self.eod], np.int64)


class ReferenceEncoder(PairEncoder):
    def _columns(self, fields: Fields) -> Sequence[str]:
        names = (REFERENCE_TOKENS, "messages", "completion", RANKED[0], "chosen")
        return [next((name for name in names if fields.get(name) is not None), "completion")]


def texts_of(arrays: Arrays) -> list[np.ndarray]:
    return np.split(arrays["tokens"], np.cumsum(arrays["lengths"])[:-1])


def marked_at_end(decode: Callable[[list[int]], str], ids: np.ndarray) -> str:
    """For the log: the text, with the token at which it is scored in [[ ]]."""
    return shortened(f"{decode(ids[:-1].tolist())}[[{decode(ids[-1:].tolist())}]]")


def groups_of(arrays: Arrays) -> list[str]:
    return list(json.loads(arrays["groups"].tobytes()))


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
        """A bias would cancel in every pair, so the head has none: `score_offset` takes its place."""
        std = (config.hidden_size + 1) ** -0.5
        return replace(config, num_labels=1, label_names=(), score_bias=False, score_std=std)

    def extra_sets(self, run: Run[RewardSettings], tokenizer: Tokenizer | None) -> ExtraSets:
        paths = run.settings.reward.reference_data
        return {REFERENCES: (paths, ReferenceEncoder(run, tokenizer))} if paths else {}


RECIPE = RewardRecipe()
