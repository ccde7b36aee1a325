"""Validates `megalm score`'s flags, and splits each row into windows of tokens. Needs no torch."""

import hashlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from megalm.config.flags import build_settings, flag_values
from megalm.config.settings import Settings
from megalm.data.readers.inputs import Input
from megalm.data.readers.row import missing_keys
from megalm.data.rows.encode import Fields, MalformedRow
from megalm.data.rows.fields import is_missing, text_of
from megalm.data.rows.forms import ANSWER_COLUMNS, CHAT_COLUMNS, RowParser, TextPair
from megalm.data.rows.template import ChatTemplate
from megalm.data.rows.text import TextFormat
from megalm.data.select import checked_inputs
from megalm.errors import UserError
from megalm.models.config import ModelConfig
from megalm.tasks.finetune.config import template_arguments
from megalm.tasks.score.config import ScoreConfig
from megalm.tokenizer.load import Tokenizer
from megalm.tokenizer.resolve import Vocabulary, prompt_bos, resolve_tokenizer
from megalm.training.run import Run, resolve_inference_run
from megalm.training.start import find_start

RATER_WINDOW = 512


class Text(NamedTuple):
    pieces: list[str]  # Tokenized one by one.
    pair: TextPair | None  # None for a chat, whose template brings its own BOS and end tokens.
    windowed: bool  # A document is scored in several windows. A chat or answer gets one, truncated on the left.
    warnings: Sequence[str] = ()

    @property
    def characters(self) -> int:
        return sum(map(len, self.pieces))


class RowWindows(NamedTuple):
    windows: list[np.ndarray]
    weights: list[float]  # Each window's weight in the row's score: its share of the tokens.
    tokens: int
    truncated: bool


class WindowEncoder:
    def __init__(self, request: "Request", length: int) -> None:
        self.template = ChatTemplate(request.tokenizer, template_arguments(request.config.chat_template_kwargs))
        self.format = TextFormat(request.tokenizer, request.bos, request.end[0] if request.end else None)
        self.length = length
        self.prefix = [] if request.bos is None else [request.bos]
        self.end = list(request.end)
        self.field = request.config.text_field

    def text_of_row(self, fields: Fields) -> Text:
        parser = RowParser(fields, self.template)
        # A corpus may have any column beside its `text`, so only `messages` and `completion` outrank that.
        columns = ("messages", "completion") if parser.first("text") else (*CHAT_COLUMNS, *ANSWER_COLUMNS)
        if not self.field and (parser.first(*columns) or ("completion" in fields and "text" not in fields)):
            example = parser.example()
            if isinstance(example, TextPair):
                return Text(self.format.pieces(example), example, False, parser.warnings())
            return Text([self.template.render(example.conversation)], None, False, parser.warnings())
        name = self.field or "text"
        if name not in fields:
            raise MalformedRow(f"{missing_keys([name], fields)}. --text-field names the documents' column")
        value = fields[name].decode(errors="surrogateescape") if isinstance(fields[name], bytes) else fields[name]
        document = TextPair("", text_of("" if is_missing(value) else value, name))
        warnings = ["--chat-template-kwargs has no effect on documents. Drop it"] if self.template.arguments else []
        return Text(self.format.pieces(document), document, True, warnings)

    def encode(self, texts: Sequence[Text]) -> list[RowWindows]:
        encoded = iter(self.template.tokenizer.encode_batch([piece for text in texts for piece in text.pieces]))
        return [self._split(text, [token for _ in text.pieces for token in next(encoded)]) for text in texts]

    def _split(self, text: Text, tokens: list[int]) -> RowWindows:
        prefix, end = (self.prefix, self.end) if text.pair else ([], [])
        tokens = tokens[len(prefix) :] if tokens[:1] == prefix else tokens  # The text may start with BOS itself.
        if text.pair and end and not self.format.closing(text.pair, tokens):
            tokens = tokens[:-1]  # Every window gets the end token.
        room = max(1, self.length - len(prefix) - len(end))
        starts = range(0, len(tokens), room) if text.windowed or not tokens else [max(0, len(tokens) - room)]
        windows = [tokens[start : start + room] for start in starts]
        total = sum(map(len, windows))
        weights = [len(window) / total for window in windows]
        arrays = [np.array(prefix + window + end, np.int32) for window in windows]
        return RowWindows(arrays, weights, len(tokens), total < len(tokens))


@dataclass(frozen=True)
class Request:
    config: ScoreConfig
    inputs: list[Input]
    tokenizer: Tokenizer
    bos: int | None  # The BOS token that began plain texts when the reward model was trained.
    end: tuple[int, ...]  # The end token to append to each plain text, if any.
    columns: tuple[str, ...]
    recipe: dict[str, Any]  # Stored with unfinished output: a resumed run must have the same values.


def prepare(config: ScoreConfig, world: int | None) -> Run[Settings, Request]:
    layout = config.layout
    if layout.offload_optimizer or layout.zero_stage in (1, 2):
        raise UserError("scoring has no optimizer to offload or shard. Only --zero-stage 3 shards the weights.")
    if (layout.zero_group_size or layout.num_distributed_optimizer_instances) and not (
        layout.zero_stage == 3 or layout.offload_parameters or layout.deepspeed_config
    ):
        raise UserError("scoring has ZeRO groups only if it shards the weights. Add --zero-stage 3.")
    inputs = checked_inputs(config.input, config.read, Path(config.output).expanduser(), config.overwrite)
    settings = build_settings(Settings, flag_values(config))
    start = find_start(settings)
    source = start.source
    if source is None or not source.config.num_labels:
        raise UserError(f"{config.init_from} is a language model. `megalm reward` and `rater` train ones that score.")
    model = source.config
    tokenizer, _ = resolve_tokenizer(config.tokenizer, None, source, "inference")
    assert tokenizer
    limits = (model.attention_span, None if model.is_reward_model else RATER_WINDOW)
    window = config.seq_length or min(filter(None, limits))
    run = resolve_inference_run(settings, start, Vocabulary(tokenizer.vocab_size, tokenizer.eod), window, world)
    end, columns = _end_tokens(config, model, tokenizer), _columns(config, model)
    bos = prompt_bos(None, source, tokenizer) if model.is_reward_model else None
    recipe = {
        "model": [source.identity, asdict(model)],
        "tokenizer": hashlib.sha256(b"".join(tokenizer.files().values())).hexdigest(),
        "window": [window, bos, end],
        "choice of columns": [config.text_field, columns, config.tokens_field],
        "--chat-template-kwargs": template_arguments(config.chat_template_kwargs) or None,
    }
    return run.with_data(Request(config, inputs, tokenizer, bos, end, columns, recipe))


def _end_tokens(config: ScoreConfig, model: ModelConfig, tokenizer: Tokenizer) -> tuple[int, ...]:
    if not (model.is_reward_model if config.append_eod is None else config.append_eod):
        return ()
    ends = tuple(token for token in (tokenizer.eod, *model.eos_token_ids) if token is not None)
    if not ends:
        raise UserError(f"the tokenizer has no end token. {tokenizer.eod_advice()} Or give --no-append-eod.")
    return ends[:1]


def _columns(config: ScoreConfig, model: ModelConfig) -> tuple[str, ...]:
    count = model.num_labels
    numbered = ("score",) if count == 1 else tuple(f"score_{number}" for number in range(count))
    columns = config.score_field or model.label_names or numbered
    if len(columns) != count or len({*columns, config.tokens_field}) != count + 1:
        raise UserError(f"--score-field needs {count} different names, none of which is --tokens-field's.")
    return columns
