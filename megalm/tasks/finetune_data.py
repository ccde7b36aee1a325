"""The training and evaluation sets of a run on rows, and where a resumed run goes on in them. Needs no torch."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from megalm.config.finetune import HELD_OUT, FinetuneSettings
from megalm.data.rows import Encoder, Reading, counts_of, encode_rows, find_inputs, split_of
from megalm.data.rows_cache import Rows
from megalm.data.rows_order import Subset, hold_out
from megalm.errors import UserError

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
