"""From the flags of a command that trains on rows to its encoded data, before any rank starts. Needs no torch."""

import hashlib
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Generic, cast

import numpy as np
from typing_extensions import TypeVar

from megalm.checkpoint.load import open_model
from megalm.config.flags import flag_name, non_default, with_flags_set
from megalm.config.frozen import frozen_settings
from megalm.config.validation import check_backend
from megalm.data.cache import open_cache
from megalm.data.readers.inputs import check_dataset_flags, notes_of, split_of
from megalm.data.rows.dataset import Arrays, Rows, Subset, hold_out
from megalm.data.rows.encode import Encoder, Reading, counts_of, encode_rows, find_inputs, warning_lines
from megalm.data.rows.template import ChatTemplate, special_tokens_of
from megalm.errors import UserError
from megalm.models.config import ModelConfig
from megalm.tasks.finetune.config import HELD_OUT, FinetuneSettings, check_finetune, last_step
from megalm.tasks.finetune.preview import Decoder, ScoredText, preview_lines, scored_at_end
from megalm.tokenizer.load import Tokenizer
from megalm.tokenizer.resolve import Vocabulary, checkpoint_files, generation_stop_tokens, prompt_bos, resolve_tokenizer
from megalm.training.ownership import claim_outputs
from megalm.training.reference import locate_reference, required
from megalm.training.run import Recipe, Run, resolve_run
from megalm.training.start import Start, State, find_start

NAMED = re.compile(r"([\w.+-]+)=(.+)", re.DOTALL)
CHANGES = {"examples": "the examples (rows, columns, tokenizer or length)", "share": "--eval-share", "seed": "--seed"}
LONGEST_DEFAULT = 2048

F = TypeVar("F", bound=FinetuneSettings, default=FinetuneSettings, covariant=True)
R = TypeVar("R", default=object, covariant=True)
FlagsT = TypeVar("FlagsT", bound=FinetuneSettings, default=FinetuneSettings)
ResourcesT = TypeVar("ResourcesT", default=None)
T = TypeVar("T")
# Further data sets, by their names in the log: each one's paths and encoder.
ExtraSets = Mapping[str, tuple[Sequence[str], Encoder]]


@dataclass(frozen=True)
class RowData(Generic[R]):
    train: Subset | None  # None only with --skip-train.
    evaluation: dict[str, Subset]
    extra: dict[str, Subset]
    lines: list[str]  # The lines that describe the data in the log.
    resources: R


def encode_data(
    settings: FinetuneSettings, reading: Reading, encoder: Encoder, extra: ExtraSets, resources: T
) -> RowData[T]:
    data = settings.data
    others = replace(reading.flags, dataset_split=None)  # --dataset-split applies only to the training data.
    training = find_inputs(data.train_data, reading.flags)
    sets = {name: find_inputs(paths, others, evaluating=True) for name, paths in named_sets(data.eval_data).items()}
    more = {name: find_inputs(paths, others) for name, (paths, _) in extra.items()}
    everything = [named.source for inputs in (training, *sets.values(), *more.values()) for named in inputs]
    check_dataset_flags(everything, others)
    if training:
        check_dataset_flags([named.source for named in training], replace(reading.flags, dataset_config=None))
    lines = [note if note.startswith("warning") else f"data: {note}" for note in notes_of(everything)]
    if data.eval_share and HELD_OUT in sets:
        raise UserError(f"--eval-share makes the set {HELD_OUT!r}. Give the one in --eval-data another NAME=.")

    def counted(title: str, rows: Rows) -> Rows:
        warnings = warning_lines(rows.notes["warnings"], title)
        if not rows:
            problem = f"there is nothing to learn or measure in {title} ({counts_of(rows)})."
            raise UserError("\n".join([problem, *warnings]))
        lines.extend([f"data: {title}: {counts_of(rows)}", *warnings])
        return rows

    train, evaluation = None, {}
    if training:
        train = Subset(counted("--train-data", encode_rows(training, encoder, reading)))
    if train and data.eval_share:
        train, evaluation[HELD_OUT] = hold_out(train.rows, data.eval_share)
        if not train:
            raise UserError(f"--eval-share {data.eval_share} leaves no example to train on. Use a smaller share.")
        lines.append(f"data: {len(evaluation[HELD_OUT]):,} of them are held out as {HELD_OUT}")
    for name, inputs in sets.items():
        evaluation[name] = Subset(counted(f"--eval-data {name}", encode_rows(inputs, encoder, reading)))
        if train and evaluation[name].rows.digest == train.rows.digest:
            lines.append(f"warning: --eval-data {name} is the training data. PATH@SPLIT names another split.")
        elif {named.source.key for named in inputs} & {named.source.key for named in training}:
            lines.append(f"warning: --eval-data {name} includes training data. PATH@SPLIT names another split.")
    parts = {name: Subset(counted(name, encode_rows(more[name], extra[name][1], reading))) for name in extra}
    return RowData(train, evaluation, parts, lines, resources)


def named_sets(words: Sequence[str]) -> dict[str, list[str]]:
    """Paths with the same NAME= make one set. A path without one is named after its split or its file."""
    sets: dict[str, list[str]] = {}
    for word in words:
        if (match := NAMED.fullmatch(word)) and not os.path.exists(word):
            sets.setdefault(match[1], []).append(match[2])
        else:
            path, split = split_of(word)
            name = split or Path(path).name.partition(".")[0]
            sets.setdefault(word if name in sets or not name else name, []).append(word)
    return sets


def data_position(data: RowData, settings: FinetuneSettings, first_sample: int) -> State:
    """What a checkpoint stores to recognise the data. The epochs are counted from `first_sample`."""
    assert data.train
    rows = data.train.rows
    digests = {"source": rows.notes["source"] or rows.digest, "examples": rows.digest}
    return digests | {"share": settings.data.eval_share, "seed": settings.training.seed, "first": first_sample}


def resume_point(data: RowData, settings: FinetuneSettings, state: State | None) -> tuple[int, list[str]]:
    """The sample at which the run began this data, and what has changed in the data since the checkpoint."""
    if state is None or settings.training.skip_train:  # --skip-train may evaluate a checkpoint on any data.
        return 0, []
    stored, current = state["data"], data_position(data, settings, 0)
    if "examples" not in stored:
        raise UserError("that checkpoint is of a pretraining run. Give it as --init-from, with a new --save folder.")
    changes = [words for name, words in CHANGES.items() if stored[name] != current[name]]
    if changes and not settings.data.allow_data_change:
        raise UserError(
            f"the data is not what the checkpoint was trained on. Changed: {', '.join(changes)}. Go back to its "
            "settings, or add --allow-data-change."
        )
    if stored["source"] != current["source"] and stored["examples"] != current["examples"]:
        return state["progress"]["samples"], ["the rows, whose first epoch starts here", *changes[1:]]
    return stored["first"], changes


def open_tokenizer(settings: FinetuneSettings, start: Start, has_prompts: bool) -> tuple[Tokenizer | None, Vocabulary]:
    """The tokenizer with the chat flags applied. Pre-tokenized rows need none."""
    chat = settings.chat
    source = start.source
    if chat.prepend_bos is not None and not has_prompts:
        raise UserError("these rows have no prompts, so --prepend-bos has no effect. Drop it.")
    if source is None and settings.start.model_config:
        source = open_model(settings.start.model_config, weights=False)
    tokenizer, vocabulary = resolve_tokenizer(settings.tokenizer, None, source, "text", chat.chat_template)
    if tokenizer is None:
        if given := non_default(chat):
            raise UserError(f"{flag_name(given[0])} needs a tokenizer. Give --tokenizer-model.")
        return None, vocabulary

    size = tokenizer.vocab_size
    wanted = chat.add_special_tokens
    if chat.chat_template:
        wanted += special_tokens_of(tokenizer.config["chat_template"])
    tokenizer = tokenizer.with_special_tokens(wanted) if wanted else tokenizer
    ends = (ChatTemplate(tokenizer).stop_token(), tokenizer.eod, *generation_stop_tokens(source))
    stops = tuple(dict.fromkeys(token for token in ends if token is not None))

    files = checkpoint_files(tokenizer, source, stops)
    added = (*vocabulary.added, *range(size, tokenizer.vocab_size))
    bos = prompt_bos(chat.prepend_bos, source, tokenizer) if has_prompts else None
    return tokenizer, Vocabulary(tokenizer.vocab_size, tokenizer.eod, tokenizer.fingerprint, bos, files, added, stops)


def with_stop_tokens(config: ModelConfig, vocabulary: Vocabulary) -> ModelConfig:
    return replace(config, eos_token_ids=tuple(dict.fromkeys((*vocabulary.stops, *config.eos_token_ids))))


class RowRecipe(Recipe[FlagsT, RowData[ResourcesT]]):
    """The recipe of a command that trains on rows. A subclass sets `task`, which is a Finetune, and `encoder`."""

    encoder: Callable[[Run[FlagsT], Tokenizer | None], Encoder]
    has_prompts = False  # Whether its rows have prompts, which may start with BOS.

    def configure(self, settings: FlagsT, config: ModelConfig) -> ModelConfig:
        """The model to train, from the starting point's. By default it has an LM head."""
        return replace(config, num_labels=0, score_bias=False, score_offset=0.0)

    def extra_sets(self, run: Run[FlagsT], tokenizer: Tokenizer | None) -> ExtraSets:
        """More rows to encode, for `run.data.extra`."""
        return {}

    def needs_reference(self, settings: FlagsT) -> bool:
        """Whether the task calls `reference_model`. That model is then located before any row is read."""
        return False

    def resources(self, run: Run[FlagsT], start: Start, tokenizer: Tokenizer | None) -> ResourcesT:
        """Whatever else the ranks need, for `run.data.resources`. It is resolved before any row is read."""
        return cast(ResourcesT, None)

    def scored_texts(self, arrays: Arrays) -> list[ScoredText]:
        """An example's texts, for the log and for --preview. By default it has one, which a scalar head reads."""
        return [scored_at_end("", arrays["tokens"])]

    def generated_tokens(self, settings: FlagsT) -> int:
        """The most tokens that training appends to a row."""
        return 0

    def outline(
        self, settings: FlagsT, start: Start, world: int | None, vocabulary: Vocabulary | None = None
    ) -> Run[FlagsT, None]:
        """The run without its data. The default micro-batch size and the length of --epochs are still None."""
        check_finetune(settings)
        base = start.architecture
        default = min(LONGEST_DEFAULT, base.attention_span) if base else LONGEST_DEFAULT
        seq_length = settings.data.seq_length or start.seq_length or settings.model.max_position_embeddings or default

        def configure(config: ModelConfig) -> ModelConfig:
            return self.configure(settings, with_stop_tokens(config, vocabulary) if vocabulary else config)

        sized = with_flags_set(settings, seq_length=seq_length)
        run = resolve_run(sized, start, vocabulary, seq_length, world, configure)
        if run.settings.training.train_iters or run.settings.training.train_samples:
            run.schedule(start.step, start.samples)
        return run.with_flags(micro_batch_size=settings.training.micro_batch_size)

    def prepare(self, settings: FlagsT, world: int | None) -> Run[FlagsT, RowData[ResourcesT]]:
        """Encodes the rows. A launcher's ranks each call this before their rendezvous, so no time-out is running."""
        start = find_start(settings)
        check_backend(self.outline(settings, start, world).settings)  # Bad flags are refused before any data is opened.
        if not (settings.data.train_data or (settings.training.skip_train and not settings.data.eval_share)):
            raise UserError("there is no data. Give --train-data.")
        tokenizer, vocabulary = open_tokenizer(settings, start, self.has_prompts)
        outline = claim_outputs(self.outline(settings, start, world, vocabulary), start, self.name)
        if self.needs_reference(settings):
            check_backend(frozen_settings(outline.settings))
            outline = replace(outline, reference=locate_reference(required(outline.reference), settings))
        data = self._encode(settings, outline, tokenizer, self.resources(outline, start, tokenizer))
        first = (data.train or next(iter(data.evaluation.values()))).rows[0]
        data.lines.extend(Decoder(tokenizer).first_example(self.scored_texts(first)))
        run = outline.with_data(data)

        flags = run.settings.training
        first_sample, _ = resume_point(data, run.settings, start.state)
        if data.train and not (flags.train_iters or flags.train_samples or flags.skip_train):
            run = run.with_flags(train_iters=last_step(flags, len(data.train), start.step, start.samples, first_sample))
        parts = [data.train] if data.train else list(data.evaluation.values())
        longest = max(int(np.diff(part.rows.columns["tokens"][1]).max()) for part in parts)
        run = run.with_micro_batch_for(longest + self.generated_tokens(settings), run.settings)
        run.schedule(start.step, start.samples)
        return run

    def preview(self, settings: FlagsT, world: int | None) -> list[str]:
        """What --preview prints. It writes only the cache, so it may be given with the flags of a live run."""
        start = find_start(settings)
        tokenizer, vocabulary = open_tokenizer(settings, start, self.has_prompts)
        data = self._encode(settings, self.outline(settings, start, world, vocabulary), tokenizer, None)
        sets = {name: part.rows for name, part in data.evaluation.items() if part.span is None}
        sets |= {"": data.train.rows} if data.train else {}
        return data.lines + preview_lines(settings.data.preview, sets, self.scored_texts, Decoder(tokenizer))

    def _encode(self, settings: FlagsT, run: Run[FlagsT], tokenizer: Tokenizer | None, resources: T) -> RowData[T]:
        files = hashlib.sha256(b"".join(tokenizer.files().values()) if tokenizer else b"").hexdigest()
        cache = open_cache(settings.data.data_cache_path)
        limit = run.config.vocab_size if tokenizer and tokenizer.vocab_size > run.config.vocab_size else None
        reading = Reading(settings.reading, settings.data.renamed_columns(), cache, files, limit)
        return encode_data(settings, reading, self.encoder(run, tokenizer), self.extra_sets(run, tokenizer), resources)
