"""The trial of a task that trains on rows: the rows of --train-data, or random ones in their format. Needs no torch."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from megalm.config.flags import flag_name, flags_of, non_default
from megalm.config.frozen import frozen_settings
from megalm.config.settings import ExportFlags, OptimizerFlags, SavingFlags
from megalm.config.validation import check_backend
from megalm.data.rows.dataset import Arrays
from megalm.errors import UserError
from megalm.tasks.finetune.config import FinetuneSettings
from megalm.tasks.finetune.data import RowRecipe, open_tokenizer
from megalm.tasks.finetune.position import row_order
from megalm.training.reference import Reference
from megalm.training.run import Run
from megalm.training.start import find_start
from megalm.verify.trial import Trial, VerifyFlags, small_trial, stand_in_vocabulary


class RowFormat(NamedTuple):
    random: Callable[[np.random.Generator, int, int], Arrays]  # From a vocabulary's size and --seq-length.
    cut: Callable[[Arrays, int], Arrays]  # Fits a row to a shrunk --seq-length.


def _random_text(generator: np.random.Generator, vocabulary: int, length: int) -> Arrays:
    """A text of any length, whose tokens are scored in stretches, as a chat's answers are."""
    tokens = generator.integers(0, vocabulary, generator.integers(2, max(length, 2) + 1))
    scored = np.cumsum(generator.random(len(tokens)) < 0.2) % 2 == 1
    scored[-1] = True
    return {"tokens": tokens, "scored": scored}


def _cut_text(row: Arrays, length: int) -> Arrays:
    """Keeps the end, where the last token is always scored."""
    return {name: row[name][-length:] for name in ("tokens", "scored")}


def _random_pair(generator: np.random.Generator, vocabulary: int, length: int) -> Arrays:
    prompt = int(generator.integers(1, max(length, 2)))
    lengths = np.array([prompt, *generator.integers(1, max(length - prompt, 1) + 1, 2)])
    return {"tokens": generator.integers(0, vocabulary, lengths.sum()), "lengths": lengths}


def _cut_pair(row: Arrays, length: int) -> Arrays:
    prompt, chosen, rejected = np.split(row["tokens"], np.cumsum(row["lengths"])[:2])
    prompt = prompt[-max(length // 2, length - max(len(chosen), len(rejected))) :]
    parts = [prompt, chosen[: length - len(prompt)], rejected[: length - len(prompt)]]
    return {"tokens": np.concatenate(parts), "lengths": np.array([len(part) for part in parts])}


ROW_FORMATS = {"sft": RowFormat(_random_text, _cut_text), "dpo": RowFormat(_random_pair, _cut_pair)}


def prepare_row_trial(
    recipe: RowRecipe, settings: FinetuneSettings, flags: VerifyFlags, world: int | None
) -> Run[FinetuneSettings, Trial]:
    """Refuses what the task's command would, except that it needs neither data nor --init-from."""
    if settings.data.preview or settings.training.skip_train:
        unused = "preview" if settings.data.preview else "skip_train"
        raise UserError(f"verify checks training steps, and {flag_name(unused)} takes none. Drop it.")
    start = find_start(settings)
    recipe.outline(settings, start, world)
    tokenizer, vocabulary = open_tokenizer(settings, start, recipe.has_prompts)
    vocabulary, notices = stand_in_vocabulary(settings, start, vocabulary)
    real = recipe.outline(settings, start, world, vocabulary)
    if recipe.needs_reference(settings):
        check_backend(frozen_settings(real.settings))
    data = recipe.encode(settings, real, tokenizer, None) if settings.data.train_data else None
    if data is None:
        notices.append("note: there is no --train-data, so the rows are random tokens, of uneven lengths.")
    if unused_data := [name for name in non_default(settings.data) if name.startswith("eval_")]:
        notices.append(f"note: verify evaluates nothing, in spite of {flag_name(unused_data[0])}.")
    run = small_trial(real.with_micro_batch_for(real.seq_length, real.settings), start, flags, notices)

    count, size = flags.verify_steps * run.settings.training.global_batch_size, run.config.vocab_size
    row_format = ROW_FORMATS[recipe.name]
    if data and data.train:
        found = row_order(data.train, settings, None).locate(range(count))
        rows = [row_format.cut(row.read(), run.seq_length) for row in found]
        rows = [{**row, "tokens": row["tokens"] % size} for row in rows]  # A shrunk model has a smaller vocabulary.
    else:
        generator = np.random.default_rng(settings.training.seed)
        rows = [row_format.random(generator, size, run.seq_length) for _ in range(count)]
    has_adapters = bool(start.source and start.source.config.lora)
    trial = replace(run.data, rows=rows, starts_with_adapters=has_adapters)
    # The ranks fill the reference model as they fill the policy, and open no folder for it.
    return replace(_as_short_run(run, flags), task=recipe.name, reference=Reference("", "")).with_data(trial)


def _as_short_run(run: Run[FinetuneSettings, Trial], flags: VerifyFlags) -> Run[FinetuneSettings, Trial]:
    """The run as its task must see it: --verify-steps whole batches, with no schedule and no folder to write to."""
    values = {flag.name: flag.default for flag in flags_of(OptimizerFlags) if flag.name.startswith("lr_")}
    values |= {flag.name: flag.default for group in (SavingFlags, ExportFlags) for flag in flags_of(group)}
    lengths = dict(train_iters=flags.verify_steps, train_samples=None, epochs=None, rampup_batch_size=())
    return run.with_flags(**values, **lengths, iterations_to_skip=())
