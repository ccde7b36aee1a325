"""From the flags of a command that trains on rows to its encoded data, before any rank starts. Needs no torch."""

import hashlib
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import accumulate
from pathlib import Path
from typing import Generic, cast

import numpy as np
from typing_extensions import TypeVar

from megalm.checkpoint.load import open_model
from megalm.config.flags import flag_name, non_default, with_flags_set
from megalm.config.frozen import frozen_settings
from megalm.config.settings import OptimizerFlags
from megalm.config.validation import check_backend
from megalm.data.cache import open_cache
from megalm.data.readers.inputs import check_dataset_flags, notes_of, split_of
from megalm.data.rows.dataset import Arrays, Rows, Subset, hold_out
from megalm.data.rows.encode import Encoder, Reading, counts_of, encode_rows, find_inputs, warning_lines
from megalm.data.rows.mixture import Mixture, Source
from megalm.data.rows.template import ChatTemplate, special_tokens_of
from megalm.errors import UserError
from megalm.models.config import ModelConfig
from megalm.tasks.finetune.config import HELD_OUT, FinetuneSettings, check_finetune, last_step
from megalm.tasks.finetune.position import row_order
from megalm.tasks.finetune.preview import Decoder, ScoredText, preview_lines, scored_at_end
from megalm.tokenizer.load import Tokenizer
from megalm.tokenizer.resolve import Vocabulary, checkpoint_files, generation_stop_tokens, prompt_bos, resolve_tokenizer
from megalm.training.ownership import claim_outputs
from megalm.training.reference import locate_reference, required
from megalm.training.run import Recipe, Run, ShownExcerpt, resolve_run
from megalm.training.start import Start, find_start

NAMED = re.compile(r"([\w.+-]+)=(.+)", re.DOTALL)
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
    train: Subset | Mixture | None  # A mixture if --train-data has weights. None only with --skip-train.
    evaluation: dict[str, Subset]
    extra: dict[str, Subset]
    lines: list[str]  # The lines that describe the data in the log.
    resources: R

    @property
    def train_parts(self) -> list[Subset]:
        if isinstance(self.train, Mixture):
            return [source.part for source in self.train.sources]
        return [self.train] if self.train else []


def encode_data(
    settings: FinetuneSettings, reading: Reading, encoder: Encoder, extra: ExtraSets, resources: T
) -> RowData[T]:
    data = settings.data
    others = replace(reading.flags, dataset_split=None)  # --dataset-split applies only to the training data.
    weighted = [(weight, path) for weight, path in data.weighted_sources() if weight]
    groups = [[path] for _, path in weighted] or [list(data.train_data)]  # Paths without weights are one source.
    sources = [find_inputs(paths, reading.flags) for paths in groups]
    training = [named for inputs in sources for named in inputs]
    sets = {name: find_inputs(paths, others, evaluating=True) for name, paths in named_sets(data.eval_data).items()}
    more = {name: find_inputs(paths, others) for name, (paths, _) in extra.items()}
    everything = [named.source for inputs in (training, *sets.values(), *more.values()) for named in inputs]
    check_dataset_flags(everything, others)
    if training:
        check_dataset_flags([named.source for named in training], replace(reading.flags, dataset_config=None))
    lines = [note if note.startswith("warning") else f"data: {note}" for note in notes_of(everything)]

    def counted(title: str, rows: Rows) -> Rows:
        warnings = warning_lines(rows.notes["warnings"], title)
        if not rows:
            problem = f"there is nothing to learn or measure in {title} ({counts_of(rows)})."
            raise UserError("\n".join([problem, *warnings]))
        lines.extend([f"data: {title}: {counts_of(rows)}", *warnings])
        return rows

    train_parts, evaluation = [], {}
    for number, inputs in enumerate(filter(None, sources)):
        title = f"--train-data {weighted[number][1]}" if weighted else "--train-data"
        part = Subset(counted(title, encode_rows(inputs, encoder, reading)))
        if data.eval_share:
            name = f"{HELD_OUT}-{number + 1}" if weighted else HELD_OUT
            if name in sets:
                raise UserError(f"--eval-share makes the set {name!r}. Give the one in --eval-data another NAME=.")
            part, evaluation[name] = hold_out(part.rows, data.eval_share)
            if not part:
                raise UserError(f"--eval-share {data.eval_share} leaves no example to train on. Use a smaller share.")
            lines.append(f"data: {len(evaluation[name]):,} of them are held out as {name}")
        train_parts.append(part)
    for name, inputs in sets.items():
        evaluation[name] = Subset(counted(f"--eval-data {name}", encode_rows(inputs, encoder, reading)))
        if evaluation[name].rows.digest in [part.rows.digest for part in train_parts]:
            lines.append(f"warning: --eval-data {name} is the training data. PATH@SPLIT names another split.")
        elif {named.source.key for named in inputs} & {named.source.key for named in training}:
            lines.append(f"warning: --eval-data {name} includes training data. PATH@SPLIT names another split.")
    parts = {name: Subset(counted(name, encode_rows(more[name], extra[name][1], reading))) for name in extra}
    train = _mixture(weighted, train_parts) if weighted else next(iter(train_parts), None)
    return RowData(train, evaluation, parts, lines, resources)


def _mixture(weighted: Sequence[tuple[Fraction, str]], parts: Sequence[Subset]) -> Mixture:
    total = sum(weight for weight, _ in weighted)
    sources: dict[str, Source] = {}
    for (weight, path), part in zip(weighted, parts, strict=True):
        source = Source(path, weight / total, part)
        if (other := sources.setdefault(source.identity, source)) is not source:
            raise UserError(f"--train-data has the same rows in {other.name} and {path}. Give one, with both weights.")
    return Mixture(list(sources.values()))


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
    requested = tuple(tokenizer.vocabulary[token] for token in wanted if token in tokenizer.vocabulary)
    return tokenizer, Vocabulary(
        tokenizer.vocab_size, tokenizer.eod, tokenizer.fingerprint, bos, files, added, stops, requested
    )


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
        data = self.encode(settings, outline, tokenizer, self.resources(outline, start, tokenizer))
        parts = data.train_parts or list(data.evaluation.values())
        data.lines.extend(Decoder(tokenizer).first_example(self.scored_texts(parts[0].rows[0])))
        run = outline.with_data(data)

        flags = run.settings.training
        if data.train and not flags.skip_train:
            first = row_order(data.train, run.settings, start.state).first
            if not (flags.train_iters or flags.train_samples):
                run = run.with_flags(train_iters=last_step(flags, len(data.train), start.step, start.samples, first))
        longest = max(int(np.diff(part.rows.columns["tokens"][1]).max()) for part in parts)
        run = run.with_micro_batch_for(longest + self.generated_tokens(settings), run.settings)
        run.schedule(start.step, start.samples)
        return run

    def default_lr_warnings(self, run: Run[FlagsT]) -> list[str]:
        """For a run with no --lr. Some tasks keep pretraining's default, too high for pretrained weights."""
        lr = run.settings.optimizer.lr
        if lr != OptimizerFlags.lr or run.origin is None or run.config.lora or run.settings.training.skip_train:
            return []
        return [
            f"warning: the default --lr {lr:g} is meant for pretraining, and can erase what a pretrained model has "
            f"learnt. Give --lr 2e-5, say, or --lr {lr:g} to keep it without this warning."
        ]

    def preview(self, settings: FlagsT, world: int | None) -> list[str]:
        """What --preview prints. It writes only the cache, so it may be given with the flags of a live run."""
        start = find_start(settings)
        tokenizer, vocabulary = open_tokenizer(settings, start, self.has_prompts)
        data = self.encode(settings, self.outline(settings, start, world, vocabulary), tokenizer, None)
        sets = {name: [part.rows] for name, part in data.evaluation.items() if part.span is None}
        sets |= {"": [part.rows for part in data.train_parts]} if data.train else {}
        return data.lines + preview_lines(settings.data.preview, sets, self.scored_texts, Decoder(tokenizer))

    def excerpts(self, settings: FlagsT, start: Start, samples: range) -> Iterator[list[ShownExcerpt]]:
        tokenizer, vocabulary = open_tokenizer(settings, start, self.has_prompts)
        data = self.encode(settings, self.outline(settings, start, None, vocabulary), tokenizer, None)
        assert data.train
        names = [path for weight, path in settings.data.weighted_sources() if weight]
        names = names or [" ".join(settings.data.train_data)]
        files = [part.rows.path for part in data.train_parts]
        firsts = list(accumulate((len(part.rows) for part in data.train_parts), initial=1))
        decoder = Decoder(tokenizer)
        for row in row_order(data.train, settings, start.state).locate(samples):
            source = files.index(row.rows.path)
            place = f"example {firsts[source] + row.number}"  # Its number for --preview.
            texts = {f"{place}, {title}".rstrip(", "): ids.tolist() for title, ids, _ in self.scored_texts(row.read())}
            yield [ShownExcerpt(names[source], title, ids, decoder.text(ids)) for title, ids in texts.items()]

    def encode(self, settings: FlagsT, run: Run[FlagsT], tokenizer: Tokenizer | None, resources: T) -> RowData[T]:
        files = hashlib.sha256(b"".join(tokenizer.files().values()) if tokenizer else b"").hexdigest()
        cache = open_cache(settings.data.data_cache_path)
        limit = run.config.vocab_size if tokenizer and tokenizer.vocab_size > run.config.vocab_size else None
        reading = Reading(settings.reading, settings.data.renamed_columns(), cache, files, limit)
        return encode_data(settings, reading, self.encoder(run, tokenizer), self.extra_sets(run, tokenizer), resources)
