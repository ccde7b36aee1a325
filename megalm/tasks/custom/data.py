"""Encodes rows with a user's task, before any rank starts."""

import hashlib
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from megalm.data.rows.dataset import Arrays
from megalm.data.rows.encode import Dropped, Encoded, Fields, MalformedRow
from megalm.errors import UserError
from megalm.models.config import ModelConfig
from megalm.plugins import interface
from megalm.plugins.load import as_user_error, describe_failure, load
from megalm.tasks.custom.config import CustomSettings
from megalm.tasks.finetune.data import RowRecipe
from megalm.tasks.finetune.encoder import TextEncoder
from megalm.tasks.finetune.preview import ScoredText
from megalm.tokenizer.load import Tokenizer
from megalm.tokenizer.resolve import with_bos
from megalm.training.run import Run

FLAG = "--task"
VERSION = 1


def user_task(settings: CustomSettings) -> interface.Task:
    kind = load(FLAG, settings.custom.task, interface.Task)
    with as_user_error(FLAG, settings.custom.task):
        return kind()


def parts_of(arrays: Arrays) -> list[np.ndarray]:
    """An encoded example's prompt, and then its completions."""
    return np.split(arrays["tokens"].astype(np.int64), np.cumsum(arrays["lengths"])[:-1])


class CustomEncoder(TextEncoder):
    dtypes: Mapping[str, str] = {"tokens": "<i4", "lengths": "<i4", "labels": "<f4", "weight": "<f4"}

    def __init__(self, run: Run[CustomSettings], tokenizer: Tokenizer | None) -> None:
        super().__init__(run, tokenizer)
        self.name = run.settings.custom.task
        self.task = user_task(run.settings)
        self.task.tokenize = self._tokenize
        if self.eod is not None:
            self.task.end_token = self.eod
        # Any change to a file that defines the task encodes the rows again.
        files = {inspect.getfile(kind) for kind in type(self.task).__mro__ if issubclass(kind, interface.Task)}
        digests = sorted(hashlib.sha256(Path(file).read_bytes()).hexdigest() for file in files)
        self.key += [VERSION, type(self.task).__name__, digests]

    def _tokenize(self, text: str | Sequence[Mapping[str, Any]]) -> list[int]:
        if isinstance(text, str):
            return self.template.tokenizer.encode_batch([text])[0]
        content = self.parser(Fields({"prompt": list(text)})).prompt(["prompt"], named=True).content
        assert not isinstance(content, str)
        return self.template.prompt_tokens(content)

    def encode(self, fields: Fields) -> Encoded | Dropped:
        try:
            example = self.task.encode(dict(fields))
        except (MalformedRow, UserError):
            raise
        except Exception as error:
            raise MalformedRow(f"{FLAG} {self.name} {describe_failure(error)}") from None
        if example is None:
            return Dropped("the task gave no example")
        if not isinstance(example, interface.Example):
            raise UserError(f"{FLAG} {self.name}: encode gave a {type(example).__name__}, and not a megalm.Example.")
        return self._encoded(example)

    def _encoded(self, example: interface.Example) -> Encoded | Dropped:
        try:
            parts = [np.array(part) for part in (with_bos(list(example.prompt), self.bos), *example.completions)]
            numbers = np.array([example.weight, *example.labels], np.float64)
        except (TypeError, ValueError):
            raise MalformedRow("an example's prompt, its labels and each completion must be lists of numbers") from None
        prompt, *completions = parts
        if not completions or any(part.ndim != 1 or (len(part) and part.dtype.kind not in "iu") for part in parts):
            raise MalformedRow("an example needs a prompt and a list of completions, each a list of token ids")
        if not (np.isfinite(numbers).all() and example.weight > 0):
            raise MalformedRow("an example's labels must be finite, and its weight above 0")
        shortest, longest = min(map(len, completions)), max(map(len, completions))
        if not (len(prompt) + shortest if self.task.num_labels else len(prompt) * shortest):
            return Dropped("a text is empty" if self.task.num_labels else "the prompt or a completion is empty")
        if len(prompt) + longest > self.seq_length:
            return Dropped(f"a text is longer than --seq-length {self.seq_length}")
        tokens = self.check_ids(np.concatenate(parts).astype(np.int64), "the example")
        lengths = np.array([len(part) for part in parts])
        return Encoded({"tokens": tokens, "lengths": lengths, "labels": numbers[1:], "weight": numbers[:1]})


class CustomRecipe(RowRecipe[CustomSettings]):
    task = "megalm.tasks.custom.task:Custom"
    has_prompts = True
    encoder = CustomEncoder

    def configure(self, settings: CustomSettings, config: ModelConfig) -> ModelConfig:
        labels = load(FLAG, settings.custom.task, interface.Task).num_labels
        if type(labels) is not int or labels < 0:
            raise UserError(f"{FLAG} {settings.custom.task}: num_labels must be a whole number, not {labels!r}.")
        if not labels:
            return super().configure(settings, config)
        return replace(config, num_labels=labels, label_names=(), score_offset=0.0)

    def scored_texts(self, arrays: Arrays) -> list[ScoredText]:
        prompt, *completions = parts_of(arrays)
        texts = [np.concatenate([prompt, completion]) for completion in completions]
        titles = [f"completion {number + 1}" if len(texts) > 1 else "" for number in range(len(texts))]
        return [
            ScoredText(title, text, np.arange(len(text)) >= len(prompt))
            for title, text in zip(titles, texts, strict=True)
        ]


RECIPE = CustomRecipe()
