"""From the flags of a command that trains on rows to its encoded data, before any rank starts. Needs no torch."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from megalm.checkpoint.load import open_model
from megalm.config.flags import with_flags_set
from megalm.config.validation import resolve_settings
from megalm.data.cache import open_cache
from megalm.data.rows.chat import CHATML, CHATML_TOKENS, Chat, read_template
from megalm.data.rows.dataset import Rows, Subset, hold_out
from megalm.data.rows.encode import Encoder, Reading, counts_of, encode_rows, find_inputs, split_of
from megalm.errors import UserError
from megalm.models.config import ModelConfig
from megalm.tasks.finetune.config import HELD_OUT, FinetuneSettings, check_finetune, last_step, renamed_columns
from megalm.tokenizer.load import Tokenizer, load_tokenizer, tokenizer_in
from megalm.tokenizer.resolve import Vocabulary, generation_stop_tokens, prompt_bos, resolve_vocabulary
from megalm.training.run import Run, check_runnable, resolve_run
from megalm.training.start import Start, find_start

NAMED = re.compile(r"([\w.+-]+)=(.+)", re.DOTALL)
CHANGES = {"examples": "the examples (rows, columns, tokenizer or length)", "share": "--eval-share", "seed": "--seed"}


@dataclass(frozen=True)
class Splits:
    train: Subset | None  # None only with --skip-train.
    evaluation: dict[str, Subset]
    extra: dict[str, Subset]
    lines: list[str]  # For the log.


def open_splits(
    settings: FinetuneSettings, reading: Reading, encoder: Encoder, extra: Mapping[str, tuple[Sequence[str], Encoder]]
) -> Splits:
    data, lines = settings.data, []
    others = replace(reading.flags, dataset_split=None)  # --dataset-split is the training data's.
    training = find_inputs(data.train_data, reading.flags)
    sets = {name: find_inputs(paths, others) for name, paths in named_sets(data.eval_data).items()}
    more = {name: find_inputs(paths, others) for name, (paths, _) in extra.items()}
    everything = [named for inputs in (training, *sets.values(), *more.values()) for named in inputs]
    if others.dataset_config and not any(named.source.on_hub for named in everything):
        raise UserError("--dataset-config is for a data set on the hub, and no input is one.")
    if data.eval_share and HELD_OUT in sets:
        raise UserError(f"--eval-share makes the set {HELD_OUT!r}. Give the one in --eval-data another NAME=.")

    def counted(title: str, rows: Rows) -> Rows:
        if not rows:
            raise UserError(f"there is nothing to learn or measure in {title} ({counts_of(rows)}).")
        lines.append(f"data: {title}: {counts_of(rows)}")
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
    parts = {name: Subset(counted(name, encode_rows(more[name], extra[name][1], reading))) for name in extra}
    first = (train or next(iter(evaluation.values()))).rows[0]
    return Splits(train, evaluation, parts, [*lines, *encoder.show(first)])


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


def position_of(splits: Splits, settings: FinetuneSettings, first: int) -> dict[str, Any]:
    assert splits.train
    rows = splits.train.rows
    known = {"source": rows.notes["source"] or rows.digest, "examples": rows.digest}
    return known | {"share": settings.data.eval_share, "seed": settings.run.seed, "first": first}


def place_in(splits: Splits, settings: FinetuneSettings, state: dict[str, Any] | None) -> tuple[int, list[str]]:
    """The sample at which the run began this data, and what has changed since its checkpoint."""
    if state is None or settings.run.skip_train:  # Evaluating a checkpoint on other data continues nothing.
        return 0, []
    was, now = state["data"], position_of(splits, settings, 0)
    if "examples" not in was:
        raise UserError("that checkpoint is of a pretraining run. Give it as --init-from, with a new --save folder.")
    changes = [words for name, words in CHANGES.items() if was[name] != now[name]]
    if changes and not settings.data.allow_data_change:
        raise UserError(
            f"the data is not what the checkpoint was trained on. Changed: {', '.join(changes)}. Go back to its "
            "settings, or add --allow-data-change."
        )
    if was["source"] != now["source"] and was["examples"] != now["examples"]:
        return state["progress"]["samples"], ["the rows, whose first epoch starts here", *changes[1:]]
    return was["first"], changes


GENERATION = "generation_config.json"


def open_tokenizer(settings: FinetuneSettings, start: Start, prompted: bool) -> tuple[Tokenizer | None, Vocabulary]:
    """Rows of ready token ids need no tokenizer."""
    flags, chat, source = settings.tokenizer, settings.chat, start.source
    if chat.prepend_bos is not None and not prompted:
        raise UserError("these rows have no prompts, so --prepend-bos has no effect. Drop it.")
    if source is None and settings.start.model_config:
        source = open_model(settings.start.model_config, weights=False)
    tokenizer = load_tokenizer(flags) or (tokenizer_in(source.folder) if source else None)
    if tokenizer is None:
        if chat.chat_template or chat.add_special_tokens or chat.prepend_bos is not None:
            raise UserError(
                "--chat-template, --add-special-tokens and --prepend-bos need a tokenizer. Give --tokenizer-model."
            )
        return None, resolve_vocabulary(flags, None, source)
    if flags.eod_token is not None:
        tokenizer.end_documents_with(flags.eod_token)

    wanted, size = chat.add_special_tokens, tokenizer.vocab_size
    if chat.chat_template:
        tokenizer.config["chat_template"] = template = read_template(chat.chat_template)
        wanted += CHATML_TOKENS * (template == CHATML)
    tokenizer = tokenizer.with_special_tokens(wanted) if wanted else tokenizer
    template_stop = Chat(tokenizer).stop_token() if tokenizer.config.get("chat_template") else None
    ends = (template_stop, tokenizer.eod, *generation_stop_tokens(source))
    stops = tuple(dict.fromkeys(token for token in ends if token is not None))

    files = tokenizer.files()
    if source and GENERATION in (inherited := source.files()):
        files[GENERATION] = _with_stops(inherited[GENERATION], stops)
    added = tuple(range(size, tokenizer.vocab_size))
    bos = prompt_bos(chat.prepend_bos, source, tokenizer) if prompted else None
    return tokenizer, Vocabulary(tokenizer.vocab_size, tokenizer.eod, tokenizer.fingerprint, bos, files, added, stops)


def with_tokens(config: ModelConfig, vocabulary: Vocabulary) -> ModelConfig:
    """The model, with a row for each added token and with the tokens at which it stops."""
    # A tokenizer that was too large before any token was added is still refused.
    fits = vocabulary.added and vocabulary.added[0] <= config.vocab_size
    return replace(
        config,
        vocab_size=max(config.vocab_size, vocabulary.added[-1] + 1) if fits else config.vocab_size,
        eos_token_ids=tuple(dict.fromkeys((*vocabulary.stops, *config.eos_token_ids))),
    )


def _with_stops(content: bytes, stops: tuple[int, ...]) -> bytes:
    """transformers takes the stop tokens from this file, when there is one, and not from config.json."""
    try:
        entries = dict(json.loads(content))
    except (ValueError, TypeError):
        entries = {}
    own = entries.get("eos_token_id")
    own = own if isinstance(own, list) else [] if own is None else [own]
    entries.pop("_from_model_config", None)
    return json.dumps(entries | {"eos_token_id": list(dict.fromkeys((*stops, *own))) or None}, indent=2).encode()


LONGEST_DEFAULT = 2048
Extra = Mapping[str, tuple[Sequence[str], Encoder]]


def language_model(settings: Any, config: ModelConfig) -> ModelConfig:
    return replace(config, num_labels=0, score_bias=False, score_offset=0.0)


@dataclass(frozen=True)
class Recipe:
    """What a command that trains on rows supplies. The functions run before the ranks start, so import no torch."""

    task: str  # `module:Class`, a subclass of Finetune.
    encoder: Callable[[Run, Tokenizer | None], Encoder]
    configure: Callable[[Any, ModelConfig], ModelConfig] = language_model  # The model to train, from the one found.
    # More rows, by a name for the log: their paths and their encoder. They arrive as `job.data.extra`.
    extra: Callable[[Run, Tokenizer | None], Extra] = lambda job, tokenizer: {}
    prompted: bool = False  # Whether its rows have prompts, which may start with BOS.
    # Whatever else the ranks need, settled before any row is read. It arrives as `job.ready`.
    ready: Callable[[Run, Start, Tokenizer | None], Any] = lambda job, start, tokenizer: None
    written: Callable[[Any], int] = lambda settings: 0  # The most tokens that training adds to an example.


def outline(
    recipe: Recipe, settings: FinetuneSettings, start: Start, world: int | None, vocabulary: Vocabulary | None = None
) -> Run:
    """The job as far as it can be told without the data."""
    check_finetune(settings)
    known = vocabulary or Vocabulary(size=1)
    stored = start.state["settings"].get("seq_length") if start.state else None
    base = start.architecture
    limits = (base.max_position_embeddings, base.sliding_window) if base else ()
    usual = min([LONGEST_DEFAULT, *filter(None, limits)])
    seq_length = settings.data.seq_length or stored or settings.model.max_position_embeddings or usual
    eval_iters = settings.run.eval_iters
    job = resolve_run(
        with_flags_set(settings, seq_length=seq_length, eval_iters=1 if eval_iters is None else eval_iters),
        start,
        known,
        seq_length,
        world,
        lambda config: recipe.configure(settings, with_tokens(config, known)),
    )
    # The default micro-batch waits for the examples' real lengths.
    unset = {"eval_iters": eval_iters, "micro_batch_size": settings.run.micro_batch_size}
    return replace(job, settings=with_flags_set(job.settings, **unset))


def prepare(recipe: Recipe, settings: FinetuneSettings, world: int | None) -> Run:
    """Encodes the rows. Each of a launcher's ranks calls this before they meet, so no time-out is running."""
    start = find_start(settings)
    outline(recipe, settings, start, world)  # A layout that cannot work is refused before anything else is opened.
    if not (settings.data.train_data or (settings.run.skip_train and not settings.data.eval_share)):
        raise UserError("there is no data. Give --train-data.")
    tokenizer, vocabulary = open_tokenizer(settings, start, recipe.prompted)
    job = outline(recipe, settings, start, world, vocabulary)
    _check_samples(check_runnable(replace(job, settings=with_flags_set(job.settings, train_iters=1))))
    job = replace(job, ready=recipe.ready(job, start, tokenizer))

    files = hashlib.sha256(b"".join(tokenizer.files().values()) if tokenizer else b"").hexdigest()
    cache = open_cache(settings.data.data_cache_path)
    reading = Reading(settings.reading, renamed_columns(settings.data.columns), cache, files)
    splits = open_splits(settings, reading, recipe.encoder(job, tokenizer), recipe.extra(job, tokenizer))
    job = replace(job, data=splits, settings=_sized(job, splits, start.state, recipe.written(settings)))
    job.course(*_progress(start.state))
    return check_runnable(job)


def _check_samples(job: Run) -> None:
    folder = job.settings.samples.samples_dir if hasattr(job.settings, "samples") else None
    if folder is None:
        return
    nearest = next(place for place in (Path(folder), *Path(folder).absolute().parents) if place.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise UserError(f"cannot write --samples-dir {folder}: {nearest} is no folder that can be changed.")
    if any(Path(folder).glob("step-*.csv")) and not (job.resume or job.settings.run.overwrite):
        raise UserError(f"--samples-dir {folder} holds an earlier run. Name another folder, or add --overwrite.")


def _progress(state: dict[str, Any] | None) -> tuple[int, int]:
    return (state["progress"]["step"], state["progress"]["samples"]) if state else (0, 0)


def _sized(job: Run, splits: Splits, state: dict[str, Any] | None, written: int) -> FinetuneSettings:
    """The settings, with the run's length and the micro-batch that follow from the examples."""
    settings, run = job.settings, job.settings.run
    first, _ = place_in(splits, settings, state)
    if splits.train and not (run.train_iters or run.train_samples or run.skip_train):
        settings = with_flags_set(settings, train_iters=last_step(run, len(splits.train), *_progress(state), first))
    parts = [splits.train] if splits.train else list(splits.evaluation.values())
    longest = written + max(int(np.diff(part.rows.columns["tokens"][1]).max()) for part in parts)
    micro = resolve_settings(
        with_flags_set(settings, eval_iters=1), job.config, longest, job.layout.world
    ).run.micro_batch_size
    return with_flags_set(settings, micro_batch_size=micro)
