"""From the flags of a command that trains on rows to a job, before any rank starts. Needs no torch."""

import hashlib
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from megalm.config.finetune import FinetuneSettings, check_finetune, last_step, renamed_columns
from megalm.config.flags import with_flags_set
from megalm.config.model import ModelConfig
from megalm.config.validation import resolve_settings
from megalm.data.cache import open_cache
from megalm.data.rows import Encoder, Reading
from megalm.data.tokenizer import Tokenizer
from megalm.engine.job import Run, check_runnable, resolve_run
from megalm.engine.origin import Start, find_start
from megalm.engine.vocabulary import Vocabulary
from megalm.errors import UserError
from megalm.tasks.finetune_data import Splits, open_splits, place_in
from megalm.tasks.finetune_vocabulary import open_tokenizer, with_tokens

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
