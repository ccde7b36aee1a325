"""From pretraining's flags to a job, before any rank starts. Needs no torch."""

from dataclasses import replace
from typing import Any

from megalm.config.data import check_data, split_shares
from megalm.config.flags import with_flags_set
from megalm.data.pretraining.corpus import Corpus
from megalm.data.pretraining.sources import open_sources
from megalm.errors import UserError
from megalm.tasks.pretrain.config import PretrainSettings
from megalm.tokenizer.resolve import Vocabulary, resolve_vocabulary
from megalm.training.run import Run, check_runnable, resolve_run
from megalm.training.start import Start, find_start

DEFAULT_SEQ_LENGTH = 1024


def outline(settings: PretrainSettings, start: Start, world: int | None) -> Run:
    """The job as far as it can be told without the data. A vocabulary that only a tokenizer could size has 1 token."""
    settings = _with_training_data(settings)
    check_data(settings.data, settings.masks)
    if start.architecture and start.architecture.num_labels:
        raise UserError("the starting point is a reward model or rater, with no LM head. Start from a language model.")
    if start.state and "examples" in start.state["data"] and not settings.run.skip_train:
        raise UserError("that checkpoint is of a fine-tuning run. Give it as --init-from, with a new --save folder.")
    stored = start.state["settings"].get("seq_length") if start.state else None
    usual = (
        min(start.architecture.max_position_embeddings, DEFAULT_SEQ_LENGTH)
        if start.architecture
        else DEFAULT_SEQ_LENGTH
    )
    seq_length = settings.data.seq_length or stored or settings.model.max_position_embeddings or usual
    return resolve_run(with_flags_set(settings, seq_length=seq_length), start, Vocabulary(size=1), seq_length, world)


def prepare(settings: PretrainSettings, world: int | None) -> Run:
    settings, start = _with_training_data(settings), find_start(settings)
    seq_length = outline(
        settings, start, world
    ).seq_length  # A layout that cannot work is refused before any data is opened.
    if not (settings.data.data_path or settings.data.train_data_path):
        raise UserError("there is no data. Give --data-path; `megalm preprocess` makes it from text.")
    vocabulary = resolve_vocabulary(settings.tokenizer, open_sources(settings.data).record, start.source)
    job = check_runnable(
        resolve_run(with_flags_set(settings, seq_length=seq_length), start, vocabulary, seq_length, world)
    )
    return replace(job, notices=(*job.notices, *_check_splits(job.settings, open_corpus(job, start.state))))


def _with_training_data(settings: PretrainSettings) -> PretrainSettings:
    """A corpus always has some. A run that only evaluates never reads it, so the evaluation data will do."""
    data = settings.data
    if settings.run.skip_train and not (data.data_path or data.train_data_path):
        return with_flags_set(settings, train_data_path=data.valid_data_path or data.test_data_path)
    return settings


def open_corpus(job: Run, state: dict[str, Any] | None) -> Corpus:
    settings = job.settings
    # Evaluating a checkpoint on other data continues nothing.
    resumed = (
        {"position": state["data"], "consumed": state["progress"]["samples"]}
        if state and not settings.run.skip_train
        else {}
    )
    return Corpus(
        open_sources(settings.data),
        settings.data,
        settings.masks,
        seq_length=job.seq_length,
        seed=settings.run.seed,
        vocab_size=job.config.vocab_size,
        eod=job.vocabulary.eod,
        **resumed,
    )


def _check_splits(settings: PretrainSettings, corpus: Corpus) -> list[str]:
    data, run = settings.data, settings.run
    valid, test = bool(corpus.evaluation("valid")), bool(corpus.evaluation("test"))
    _, valid_share, test_share = split_shares(data)
    cure = "Give it a larger share in --split" if data.data_path else "Give more in --valid-data-path"
    if not run.eval_iters:
        if settings.evaluation.loss_by_position:
            raise UserError(
                "--loss-by-position is part of evaluation, which --eval-iters 0 turns off. Drop one of them."
            )
        return []
    asked = data.valid_data_path or (data.split is not None and valid_share) or settings.evaluation.loss_by_position
    if not valid and (asked or (run.skip_train and not test)):
        raise UserError(
            f"the validation data has no whole sample of {data.seq_length} tokens. {cure}, or use --eval-iters 0."
        )
    notices = [] if valid else ["note: there is no validation sample, so there will be no validation loss."]
    if not test and (data.test_data_path or (data.split is not None and test_share)):
        notices.append("note: the test data has no whole sample, so there will be no test loss.")
    return notices
