"""Reads the benchmarks before any rank starts, for `megalm eval` and for a training run. Needs no torch."""

import importlib.util
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from megalm.config.benchmarks import BenchmarkFlags
from megalm.config.data import ReadFlags
from megalm.config.flags import flag_name, flag_values, flags_of
from megalm.config.settings import ReportFlags, Settings
from megalm.data.readers.reader import SKIP_ADVICE
from megalm.data.rows.encode import find_inputs
from megalm.errors import UserError
from megalm.metrics.jsonl import entries_in
from megalm.metrics.reporter import check_outputs
from megalm.models.config import ModelConfig
from megalm.plugins.caller import metrics_file_for_caller
from megalm.tasks.evaluate.choices import ChoiceReader, Question
from megalm.tasks.evaluate.config import BATCH_SIZE, EvalSettings
from megalm.tasks.evaluate.prompts import Prompting
from megalm.tasks.finetune.config import template_arguments
from megalm.tasks.finetune.data import named_sets
from megalm.tasks.generate.data import checked_output, open_language_model
from megalm.tokenizer.load import tokenizer_from
from megalm.tokenizer.resolve import generation_stop_tokens, prompt_bos
from megalm.training.run import CallbackSpec, DataT, Run, SettingsT


@dataclass(frozen=True)
class Benchmarks:
    flags: BenchmarkFlags
    prompting: Prompting
    questions: Mapping[str, list[Question]]  # Those of --eval-choices, by their set's name.
    micro_batch_tokens: int
    batch_size: int = BATCH_SIZE


@dataclass(frozen=True)
class Request:
    benchmarks: Benchmarks
    output: Path | None
    metrics_file: Path | None
    step: int  # The step of the checkpoint, or 0 for a Hugging Face model.


def prepare(flags: EvalSettings, world: int | None) -> Run[Settings, Request]:
    scoring = flags.scoring
    _check_harness(flags.benchmarks)
    paths = [path for paths in named_sets(flags.benchmarks.eval_choices).values() for path in paths]
    inputs = [found.source for found in find_inputs(paths, flags.reading)]
    output = checked_output(scoring.output, scoring.overwrite, inputs)
    _check_metrics_file(scoring.metrics_file, output)
    run, source, tokenizer = open_language_model(
        flags, flags.tokenizer, scoring.chat_template, world, scoring.seq_length
    )
    stops = {*run.config.eos_token_ids, tokenizer.eod, *generation_stop_tokens(source)}
    prompting = Prompting(
        tokenizer,
        template_arguments(scoring.chat_template_kwargs),
        prompt_bos(scoring.prepend_bos, source, tokenizer),
        tuple(sorted(stop for stop in stops if stop is not None)),
        run.config.vocab_size,
        scoring.seq_length or _max_length(run.config),
    )
    reader = ChoiceReader(flags.benchmarks, flags.reading, prompting, scoring.columns)
    questions = reader.read()
    if (scoring.chat_template or scoring.chat_template_kwargs) and not (reader.has_chats or flags.benchmarks.eval_chat):
        raise UserError("--chat-template and its arguments are for chats, and the prompts are text. Add --eval-chat.")
    benchmarks = Benchmarks(flags.benchmarks, prompting, questions, scoring.micro_batch_tokens, scoring.batch_size)
    metrics_file = metrics_file_for_caller(scoring.metrics_file)
    request = Request(benchmarks, output, Path(metrics_file) if metrics_file else None, source.step)
    return run.with_notices(*reader.notices).with_data(request)


def with_benchmarks(run: Run[SettingsT, DataT]) -> Run[SettingsT, DataT]:
    """A training run that also scores its benchmarks, as `megalm eval` would score its checkpoints."""
    flags, config, vocabulary = run.settings.benchmarks, run.config, run.vocabulary
    if not flags.given:
        return run
    if config.num_labels:
        raise UserError("--eval-choices and --eval-tasks score a language model, and this one has a scalar head.")
    _check_harness(flags)
    tokenizer = tokenizer_from(vocabulary.files)
    if tokenizer is None:
        raise UserError("--eval-choices and --eval-tasks read text, and so need a tokenizer. Give --tokenizer-model.")
    arguments = template_arguments(flag_values(run.settings).get("chat_template_kwargs"))
    stops = {*config.eos_token_ids, tokenizer.eod, *vocabulary.stops}
    stop_tokens = tuple(sorted(stop for stop in stops if stop is not None))
    prompting = Prompting(tokenizer, arguments, vocabulary.bos, stop_tokens, config.vocab_size, _max_length(config))
    reader = ChoiceReader(flags, ReadFlags(), prompting)
    try:
        questions = reader.read()
    except UserError as error:  # A training command's flags for reading are for its training data.
        message = str(error).removesuffix(SKIP_ADVICE)
        if any(flag_name(flag.name) in message for flag in flags_of(ReadFlags)):
            message += " Only `megalm eval` applies that flag to benchmarks. To train, save the file as UTF-8 JSONL."
        raise UserError(message) from None
    benchmarks = Benchmarks(flags, prompting, questions, run.micro_batch_size * run.seq_length)
    callback = CallbackSpec("megalm.tasks.evaluate.scorer:ScoreBenchmarks", (benchmarks,))
    return replace(run, callbacks=(callback, *run.callbacks), notices=(*run.notices, *reader.notices))


def _max_length(config: ModelConfig) -> int:
    """Under LongRoPE, longer texts need the other factors, which --seq-length chooses for all texts."""
    return min(config.max_position_embeddings, config.short_factor_length or config.max_position_embeddings)


def _check_harness(flags: BenchmarkFlags) -> None:
    if flags.eval_tasks and importlib.util.find_spec("lm_eval") is None:
        raise UserError('--eval-tasks needs lm-evaluation-harness. Run `pip install ".[eval]"` in the checkout.')


def _check_metrics_file(name: str | None, output: Path | None) -> None:
    if name is None:
        return
    check_outputs(ReportFlags(metrics_file=name))
    if output and output.resolve() == Path(name).resolve():
        raise UserError("--output and --metrics-file are the same file. Give each its own.")
    if any(entry.kind == "train" for entry in entries_in(Path(name))):
        raise UserError(f"--metrics-file {name} belongs to a training run. Name another file.")
