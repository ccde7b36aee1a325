"""The flags of the commands that train on rows: SFT, reward models, raters and PPO."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from pathlib import Path
from typing import Any

from megalm.config.data import ReadFlags, weighted_paths
from megalm.config.flags import flag, flag_name, non_default, parse_number
from megalm.config.settings import RunFlags, Settings
from megalm.errors import UserError
from megalm.training.progress import batch_size, run_end

HELD_OUT = "validation"  # The name of the set that --eval-share makes.
TEMPLATE_KWARGS_HELP = 'variables for the chat template, as JSON, such as {"enable_thinking": false}'


@dataclass(frozen=True)
class FinetuneRunFlags(RunFlags):
    """Run."""

    train_iters: int | None = flag(None, "the run's length in steps", least=1, rivals=("train_samples", "epochs"))
    train_samples: int | None = flag(None, "the run's length in examples", least=1, rivals=("train_iters", "epochs"))
    eval_iters: int | None = flag(None, "global batches per evaluation; 0 for none (default: all examples)", least=0)
    epochs: float | None = flag(
        None, "the run's length in passes over the data (default: 1)", above=0, rivals=("train_iters", "train_samples")
    )
    keep_best: str | None = flag(None, "keep and export the evaluated step that is best in this metric, such as loss")


@dataclass(frozen=True)
class RowFlags:
    """Data."""

    train_data: tuple[str, ...] = flag(
        (),
        "[WEIGHT] PATH[@SPLIT] ...: the training rows, in files, folders, quoted globs or Hugging Face data sets; "
        "with weights, each path supplies its share of the examples",
    )
    eval_data: tuple[str, ...] = flag((), "[NAME=]PATH[@SPLIT] ...: evaluation sets, reported one by one and pooled")
    eval_share: float | None = flag(None, f"hold this share of --train-data out, as `{HELD_OUT}`", above=0, below=1)
    columns: tuple[str, ...] = flag((), "OURS=THEIRS ...: read the column THEIRS as OURS, such as prompt=question")
    seq_length: int | None = flag(None, "truncate texts to N tokens (default: the model's length, up to 2048)", least=1)
    data_cache_path: str | None = flag(None, "folder for the encoded rows (default: ~/.cache/megalm/data)")
    allow_data_change: bool = flag(False, "resume with other data, held-out share, seed or sequence length")
    preview: tuple[str, ...] = flag(
        (), "[SET:]N ...: print example N (from 1) of --train-data or of an evaluation set token by token, and exit"
    )

    def weighted_sources(self) -> list[tuple[Fraction | None, str]]:
        """The paths of --train-data with their weights, without those of weight 0. Without weights, all are None."""
        numbers = [word for word in self.train_data if parse_number(word, float) is not None]
        if all(map(os.path.exists, numbers)):  # Folders may be named like numbers, such as 2023 and 2024.
            return [(None, word) for word in self.train_data]
        return [(weight, path) for weight, path in weighted_paths(self.train_data, "--train-data") if weight != 0]

    def renamed_columns(self) -> dict[str, str]:
        return column_pairs("--columns", self.columns)


def column_pairs(name: str, words: Sequence[str]) -> dict[str, str]:
    """The words OURS=THEIRS of the flag called `name`."""
    pairs = [word.partition("=")[::2] for word in words]
    if not all(ours and theirs for ours, theirs in pairs):
        raise UserError(f"{name} takes pairs such as prompt=question, not {' '.join(words)!r}.")
    return dict(pairs)


@dataclass(frozen=True)
class ChatFlags:
    """Prompts and chats."""

    prepend_bos: bool | None = flag(None, "start each text prompt with BOS (default: as the model was trained)")
    chat_template: str | None = flag(None, "the chat template: a Jinja file, or chatml (default: the tokenizer's own)")
    chat_template_kwargs: str | None = flag(None, TEMPLATE_KWARGS_HELP)
    add_special_tokens: tuple[str, ...] = flag((), "tokens to add to the tokenizer; the embedding grows if it must")


@dataclass(frozen=True)
class FinetuneSettings(Settings):
    training: FinetuneRunFlags = field(default_factory=FinetuneRunFlags)
    data: RowFlags = field(default_factory=RowFlags)
    reading: ReadFlags = field(default_factory=ReadFlags)
    chat: ChatFlags = field(default_factory=ChatFlags)


@dataclass(frozen=True)
class SampleFlags:
    """Sampling in evaluations."""

    eval_temperature: float | None = flag(
        None, "the sampling temperature in evaluations (default: --temperature; greedy in SFT)", least=1e-6
    )
    samples_dir: str | None = flag(None, "a folder for each evaluation's completions, as a CSV table")

    def table_path(self, step: int) -> Path | None:
        return Path(self.samples_dir, f"step-{step:08d}.csv") if self.samples_dir else None


def template_arguments(text: str | None) -> dict[str, Any]:
    """Parses --chat-template-kwargs."""
    try:
        arguments = json.loads("{}" if text is None else text)
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        example = """'{"enable_thinking": false}'"""
        raise UserError(f"--chat-template-kwargs takes a JSON object, such as {example}, not {text!r:.200}.")
    return arguments


def check_evaluated(settings: FinetuneSettings, names: list[str]) -> None:
    """Refuses the flags in `names`, which need an evaluation, in a run that never evaluates."""
    if names and not ((settings.data.eval_data or settings.data.eval_share) and settings.training.eval_iters != 0):
        raise UserError(
            f"{flag_name(names[0])} needs an evaluation. Give --eval-data or --eval-share, and no --eval-iters 0."
        )


def check_finetune(settings: FinetuneSettings) -> None:
    """Refuses flags that cannot work or would have no effect. Reads nothing."""
    run = settings.training
    settings.data.renamed_columns()
    settings.data.weighted_sources()
    template_arguments(settings.chat.chat_template_kwargs)
    if run.epochs and (run.train_iters or run.train_samples):
        other = "--train-iters" if run.train_iters else "--train-samples"
        raise UserError(f"--epochs and {other} both set the run's length. Give one.")
    need_data = ["skip_train"] if settings.benchmarks.given else ["keep_best", "skip_train"]
    check_evaluated(settings, [name for name in need_data if name in non_default(run)])
    if run.keep_best and not settings.saving.save:
        raise UserError("--keep-best needs --save, the folder to keep it in.")


def last_step(run: FinetuneRunFlags, examples: int, step: int = 0, samples: int = 0, first: int = 0) -> int:
    """The step at which --epochs end, for a run at `step` and `samples` that began this data at sample `first`.

    Batches run on from one epoch into the next, so only the run's last one can be incomplete. It is left out.
    """
    wanted = int(round((run.epochs or 1) * examples, 6))
    last, _ = run_end(replace(run, train_iters=None, train_samples=first + wanted), step, samples)
    if wanted < batch_size(run, first):
        raise UserError(
            f"{examples:,} training examples for --epochs {run.epochs or 1:g} do not fill one batch of "
            f"{batch_size(run, first)}. Use --global-batch-size {max(1, wanted)} or less, or more epochs."
        )
    return last
