"""Validates `megalm generate`'s flags and tokenizes its prompts, before any rank starts. Needs no torch."""

import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from megalm.checkpoint.source import ModelSource
from megalm.config.flags import build_settings, flag_values
from megalm.config.settings import Settings, TokenizerFlags
from megalm.data.readers.inputs import Input, list_inputs
from megalm.data.readers.reader import Reader
from megalm.data.readers.row import BadRow, Row
from megalm.data.readers.streams import is_unicode
from megalm.data.rows.encode import Fields, MalformedRow, RowInput, count_warnings, read_rows, warning_lines
from megalm.data.rows.forms import CHAT_COLUMNS, PROMPT_HEADERS, RowParser
from megalm.data.rows.template import ChatTemplate, encode_prefix
from megalm.errors import UserError
from megalm.inference.config import SamplingParams, longest_text, prompt_problem
from megalm.tasks.finetune.config import template_arguments
from megalm.tasks.generate.config import GenerateSettings, SamplingFlags
from megalm.tokenizer.load import Tokenizer
from megalm.tokenizer.resolve import generation_stop_tokens, prompt_bos, resolve_tokenizer, with_bos
from megalm.training.run import Run, resolve_inference_run
from megalm.training.start import find_start

# A row's prompt is in the first of these columns that it has.
COLUMNS = (*CHAT_COLUMNS, "prompt", "instruction", "text", "chosen")
SEQ_LENGTH = 1  # Pipeline stages are balanced for one token at a time.


class Prompt(NamedTuple):
    tokens: np.ndarray
    fields: dict[str, Any]  # The input row that the prompt came from.
    shown: str  # What is printed before the completion.


@dataclass(frozen=True)
class Request:
    prompts: list[Prompt]
    sampling: SamplingParams
    stop_strings: tuple[str, ...]
    tokenizer: Tokenizer
    output: Path | None


def prepare(flags: GenerateSettings, world: int | None) -> Run[Settings, Request]:
    inputs = list_inputs(flags.prompts.input, flags.reading) if flags.prompts.input else []
    output = checked_output(flags.prompts.output, flags.prompts.overwrite, inputs)
    run, source, tokenizer = open_language_model(flags, flags.tokenizer, flags.prompts.chat_template, world)
    reader = _PromptReader(flags, run, tokenizer, prompt_bos(flags.prompts.prepend_bos, source, tokenizer))
    prompts = reader.prompts(inputs)
    end_of_turn = reader.template.stop_token() if reader.has_chats else None
    sampling = sampling_params(flags.sampling, source, tokenizer, end_of_turn)
    sampling = replace(sampling, batch_size=flags.sampling.batch_size, num_samples=flags.sampling.num_generations)
    run = run.with_notices(*warning_lines(reader.warnings, "--input" if inputs else "--prompt"))
    return run.with_data(Request(prompts, sampling, flags.sampling.stop_strings, tokenizer, output))


def open_language_model(
    flags: object,
    tokenizer_flags: TokenizerFlags,
    chat_template: str | None,
    world: int | None,
    seq_length: int | None = None,
) -> tuple[Run[Settings, None], ModelSource, Tokenizer]:
    """Resolves --init-from, its layout and its tokenizer. `flags` are the command's settings."""
    settings = build_settings(Settings, flag_values(flags) | {"zero_stage": 0})  # Every DP rank holds whole weights.
    start = find_start(settings)
    if start.source is None or start.source.config.num_labels:
        raise UserError(f"{settings.start.init_from} gives scores, not text. Use `megalm score`, or a language model.")
    run = resolve_inference_run(settings, start, None, seq_length or SEQ_LENGTH, world)
    tokenizer, _ = resolve_tokenizer(tokenizer_flags, None, start.source, "inference", chat_template)
    assert tokenizer
    return run, start.source, tokenizer


def sampling_params(
    flags: SamplingFlags, source: ModelSource, tokenizer: Tokenizer, end_of_turn: int | None = None
) -> SamplingParams:
    check_text("--stop-strings", *flags.stop_strings)
    check_text("--stop-tokens", *flags.stop_tokens)
    stops = {*source.config.eos_token_ids, tokenizer.eod, *generation_stop_tokens(source), end_of_turn}
    for word in flags.stop_tokens:
        ids = [int(word)] if word.isascii() and word.isdigit() else tokenizer.encode_batch([word])[0]
        ids = [tokenizer.vocabulary[word]] if len(ids) != 1 and word in tokenizer.vocabulary else ids
        if len(ids) != 1 or ids[0] >= source.config.vocab_size:
            raise UserError(
                f"--stop-tokens {word!r} is not one token. Give a token's text or id, or use --stop-strings."
            )
        stops.add(ids[0])
    stop_tokens = tuple(sorted(stop for stop in stops if stop is not None))
    return SamplingParams(
        flags.max_new_tokens, flags.temperature, flags.top_k, flags.top_p, flags.greedy, stop_tokens, flags.seed
    )


def check_text(flag: str, *texts: str) -> None:
    if not all(map(is_unicode, texts)):
        raise UserError(f"{flag} has bytes that are not valid UTF-8. Check the terminal's encoding.")


def checked_output(name: str | None, overwrite: bool, inputs: list[Input]) -> Path | None:
    if name is None:
        return None
    path = Path(name).expanduser()
    nearest = next(place for place in (path, *path.absolute().parents) if place.exists())
    if not (path.is_file() if nearest == path else nearest.is_dir()):
        raise UserError(f"cannot write --output {path}, because of what {nearest} is. Name a file in a folder.")
    if not os.access(path.parent if nearest == path else nearest, os.W_OK):
        raise UserError(f"cannot write --output {path}: no permission. Name a file in another folder.")
    if path.exists() and any(not source.on_hub and path.samefile(source.name) for source in inputs):
        raise UserError(f"--output {path} is also an input. Name another file.")
    if path.exists() and not overwrite:
        raise UserError(f"--output {path} exists. Name another file, or add --overwrite.")
    return path


class _PromptReader:
    def __init__(self, flags: GenerateSettings, run: Run, tokenizer: Tokenizer, bos: int | None) -> None:
        self.flags = flags.prompts
        self.config = run.config
        self.template = ChatTemplate(tokenizer, template_arguments(self.flags.chat_template_kwargs))
        self.reader = Reader(flags.reading, [self.flags.prompt_key] if self.flags.prompt_key else [])
        self.bos = bos
        self.has_chats = False
        self.warnings: dict[str, list[Any]] = {}

    def prompts(self, inputs: list[Input]) -> list[Prompt]:
        if self.flags.prompt is not None:
            try:
                return [self._prompt(Row({"prompt": self.flags.prompt}, "the command", 1))]
            except MalformedRow as error:
                raise UserError(f"--prompt: {error}.") from None
        prompts = []
        for row in (row for source in inputs for row in self._rows(source)):
            try:
                prompts.append(self._prompt(row))
            except MalformedRow as error:
                self.reader.reject(BadRow(row.where, str(error)))
        if self.reader.skipped:
            print(f"Skipped {self.reader.skipped:,} bad rows: {'; '.join(self.reader.examples)}", file=sys.stderr)
        if not prompts:
            raise UserError("--input holds no prompts. Check the path.")
        return prompts

    def _rows(self, source: Input) -> Iterator[Row]:
        if self.flags.prompt_key:
            return self.reader.rows(source)
        return read_rows(self.reader, RowInput(source, self.reader.flags), PROMPT_HEADERS)

    def _prompt(self, row: Row) -> Prompt:
        flags, limit = self.flags, longest_text(self.config)
        parser = RowParser(Fields(row.fields, row.format), self.template)
        columns = [flags.prompt_key] if flags.prompt_key else COLUMNS
        content = parser.prompt(columns, bool(flags.prompt_key), flags.chat, flags.system).content
        if isinstance(content, str):
            if flags.system is not None or flags.chat_template or flags.chat_template_kwargs:
                raise UserError("--system and --chat-template are for chats, and a prompt is plain text. Add --chat.")
            text = content
        elif flags.prepend_bos is not None:
            raise UserError("a chat's template decides about its BOS token. Drop --prepend-bos or --no-prepend-bos.")
        else:
            self.has_chats = True
            text = self.template.render(content, add_generation_prompt=True)
        tokens, truncated = encode_prefix(self.template.tokenizer, text, limit)
        if limit and truncated:
            raise MalformedRow(f"the prompt is longer than the model's {limit} positions. Use at most {limit - 1}")
        tokens = with_bos(tokens, self.bos) if isinstance(content, str) else tokens
        if problem := prompt_problem(tokens, self.config):
            raise MalformedRow(problem)
        count_warnings(self.warnings, parser.warnings(), row.where)
        return Prompt(np.array(tokens, np.int32), row.fields, content if isinstance(content, str) else "")
