"""From pretraining's flags to a run, before any rank starts. Needs no torch."""

from collections.abc import Iterator
from dataclasses import replace

from megalm.config.data import check_data, split_shares
from megalm.config.flags import non_default, with_flags_set
from megalm.config.validation import check_backend
from megalm.data.pretraining.corpus import Corpus
from megalm.data.pretraining.sources import Fingerprints, open_sources
from megalm.errors import UserError
from megalm.tasks.finetune.preview import Decoder
from megalm.tasks.pretrain.config import PretrainSettings
from megalm.tokenizer.resolve import Vocabulary, resolve_tokenizer
from megalm.training.ownership import claim_outputs
from megalm.training.progress import batch_size
from megalm.training.run import Recipe, Run, ShownExcerpt, resolve_run
from megalm.training.start import Start, State, find_start

DEFAULT_SEQ_LENGTH = 1024
MANY_EPOCHS = 4


def outline(
    settings: PretrainSettings, start: Start, world: int | None, vocabulary: Vocabulary | None = None
) -> Run[PretrainSettings, None]:
    """The run as far as it can be resolved without the data."""
    settings = _with_training_data(settings)
    check_data(settings.data, settings.masks)
    base = start.architecture
    if base and base.num_labels:
        raise UserError("the starting point is a reward model or rater, with no LM head. Start from a language model.")
    if start.state and "examples" in start.state["data"] and not settings.training.skip_train:
        raise UserError("that checkpoint is of a fine-tuning run. Give it as --init-from, with a new --save folder.")
    default = min(base.max_position_embeddings, DEFAULT_SEQ_LENGTH) if base else DEFAULT_SEQ_LENGTH
    seq_length = settings.data.seq_length or start.seq_length or settings.model.max_position_embeddings or default
    sized = with_token_budget(with_flags_set(settings, seq_length=seq_length), start.state)
    run = resolve_run(sized, start, vocabulary, seq_length, world)
    run.schedule(start.step, start.samples)
    return run


def with_token_budget(settings: PretrainSettings, state: State | None) -> PretrainSettings:
    """Turns --train-tokens into --train-samples. A run that changes --seq-length divides only the tokens left."""
    tokens, flags, length = settings.budget.train_tokens, settings.training, settings.data.seq_length
    if not (tokens and length):
        return settings
    if flags.train_iters or flags.train_samples:
        other = "--train-iters" if flags.train_iters else "--train-samples"
        raise UserError(f"--train-tokens and {other} both set the run's length. Give one.")
    if tokens < (batch := batch_size(flags, 0) * length):
        raise UserError(f"--train-tokens {tokens} is less than one batch. Use {batch} or more.")
    if state is None:
        return with_flags_set(settings, train_samples=tokens // length)
    stored, progress = state["settings"], state["progress"]
    if (stored.get("train_tokens"), stored["seq_length"]) == (tokens, length):
        return with_flags_set(settings, train_samples=stored["train_samples"])
    return with_flags_set(settings, train_samples=progress["samples"] + max(0, tokens - progress["tokens"]) // length)


def prepare(settings: PretrainSettings, world: int | None) -> Run[PretrainSettings, Fingerprints]:
    settings = _with_training_data(settings)
    start = find_start(settings)
    check_backend(outline(settings, start, world).settings)  # Bad flags are refused before any data is opened.
    if not (settings.data.data_path or settings.data.train_data_path):
        raise UserError("there is no data. Give --data-path; `megalm preprocess` makes it from text.")
    sources = open_sources(settings.data)
    _, vocabulary = resolve_tokenizer(settings.tokenizer, sources.record, start.source, "ids")
    run = outline(settings, start, world, vocabulary)
    flags = run.settings.training
    if not (flags.train_iters or flags.train_samples or flags.skip_train):
        raise UserError("the run has no length. Give --train-iters, such as 1000, --train-samples or --train-tokens.")
    checked = claim_outputs(run, start, RECIPE.name).with_data(sources.fingerprints)
    notices = _check_splits(checked.settings, open_corpus(checked, start.state))
    return replace(checked, notices=(*checked.notices, *notices))


class PretrainRecipe(Recipe[PretrainSettings, Fingerprints]):
    task = "megalm.tasks.pretrain.task:Pretrain"
    outline = staticmethod(outline)
    prepare = staticmethod(prepare)

    def check_data(self, settings: PretrainSettings, world: int) -> list[str]:
        data = settings.data
        if not (data.data_path or data.train_data_path or non_default(settings.model) or non_default(settings.start)):
            return []
        run, start = prepare(settings, world), find_start(settings)
        if settings.training.skip_train:
            return []
        epochs = open_corpus(run, start.state).epochs(run.schedule(start.step, start.samples).last_sample)
        return [
            f"warning: the run reads {name} {count:.3g} times. Repeats beyond {MANY_EPOCHS} teach a model little."
            for name, count in epochs
            if count > MANY_EPOCHS
        ]

    def excerpts(self, settings: PretrainSettings, start: Start, samples: range) -> Iterator[list[ShownExcerpt]]:
        sources = open_sources(settings.data)
        tokenizer, vocabulary = resolve_tokenizer(settings.tokenizer, sources.record, start.source, "text")
        corpus = open_corpus(outline(settings, start, None, vocabulary), start.state)
        decode = Decoder(tokenizer).text
        for sample in samples:
            source, excerpts = corpus.excerpts(sample)
            yield [ShownExcerpt(source, place, ids.tolist(), decode(ids.tolist())) for place, ids in excerpts]


RECIPE = PretrainRecipe()


def _with_training_data(settings: PretrainSettings) -> PretrainSettings:
    """A Corpus needs training data. Under --skip-train that is never read, so the evaluation data stands in for it."""
    data = settings.data
    if settings.training.skip_train and not (data.data_path or data.train_data_path):
        return with_flags_set(settings, train_data_path=data.valid_data_path or data.test_data_path)
    return settings


def open_corpus(run: Run[PretrainSettings], state: State | None) -> Corpus:
    settings = run.settings
    # --skip-train may evaluate a checkpoint on any data, so it ignores the checkpoint's position.
    resumed = {}
    if state and not settings.training.skip_train:
        resumed = {"position": state["data"], "consumed": state["progress"]["samples"]}
    sources = open_sources(settings.data)
    if isinstance(run.data, dict):  # The fingerprints that `prepare` saw. An outline has none.
        sources.check_unchanged(run.data)
    return Corpus(
        sources,
        settings.data,
        settings.masks,
        seq_length=run.seq_length,
        seed=settings.training.seed,
        vocab_size=run.config.vocab_size,
        eod=run.vocabulary.eod,
        **resumed,
    )


def _check_splits(settings: PretrainSettings, corpus: Corpus) -> list[str]:
    """Refuses an evaluation that was asked for and has no sample. Returns notices about other empty splits."""
    data = settings.data
    valid, test = bool(corpus.evaluation("valid")), bool(corpus.evaluation("test"))
    _, valid_share, test_share = split_shares(data)
    cure = "Give it a larger share in --split" if data.data_path else "Give more in --valid-data-path"
    if not settings.training.eval_iters:
        if settings.evaluation.loss_by_position or data.eval_iters_per_source:
            name = "--eval-iters-per-source" if data.eval_iters_per_source else "--loss-by-position"
            raise UserError(f"{name} is part of evaluation, which --eval-iters 0 turns off. Drop one.")
        return []
    asked = data.valid_data_path or (data.split is not None and valid_share) or settings.evaluation.loss_by_position
    if not valid and (asked or (settings.training.skip_train and not test)):
        raise UserError(
            f"the validation data has no whole sample of {data.seq_length} tokens. {cure}, or use --eval-iters 0."
        )
    notices = [] if valid else ["note: there is no validation sample, so there will be no validation loss."]
    if not test and (data.test_data_path or (data.split is not None and test_share)):
        notices.append("note: the test data has no whole sample, so there will be no test loss.")
    return notices
