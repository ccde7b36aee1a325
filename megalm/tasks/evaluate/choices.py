"""Multiple-choice rows: how they are read and tokenized, and their accuracy. Needs no torch."""

import os
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from string import ascii_uppercase
from typing import Any, NamedTuple

import numpy as np

from megalm.config.benchmarks import BenchmarkFlags
from megalm.config.data import ReadFlags
from megalm.config.flags import parse_number
from megalm.data.readers.inputs import check_dataset_flags, notes_of
from megalm.data.readers.reader import BadRow, Reader, Row
from megalm.data.readers.row import missing_keys
from megalm.data.rows.encode import Fields, MalformedRow, count_warnings, find_inputs, read_rows, warning_lines
from megalm.data.rows.fields import decoded, list_of, text_of
from megalm.data.rows.forms import RowParser
from megalm.errors import UserError
from megalm.tasks.evaluate.prompts import Prompting
from megalm.tasks.finetune.config import column_pairs
from megalm.tasks.finetune.data import named_sets

COLUMNS = ("prompt", "choices", "answer")
METRICS = ("acc", "acc_norm")
NO_SPACE = "a choice follows its prompt with no space between. To add one, give --eval-choice-delimiter ' '"
TRUNCATED = "the prompt is too long for the model, and loses its start"


class Question(NamedTuple):
    context: list[int]
    continuations: list[list[int]]
    characters: list[int]  # Each choice's length, which `acc_norm` divides its log-likelihood by.
    answer: int
    fields: dict[str, Any]

    def outcome(self, log_likelihoods: Sequence[float]) -> dict[str, Any]:
        """The row's line in --output. In a tie, the earlier choice wins."""
        prediction = int(np.argmax(log_likelihoods))
        normalised = int(np.argmax(np.divide(log_likelihoods, self.characters)))
        return {
            "input": self.fields,
            "log_likelihoods": list(log_likelihoods),
            "prediction": prediction,
            "acc": int(prediction == self.answer),
            "acc_norm": int(normalised == self.answer),
        }


class ChoiceReader:
    def __init__(
        self, flags: BenchmarkFlags, reading: ReadFlags, prompting: Prompting, renames: Sequence[str] = ()
    ) -> None:
        """`renames` are the words of `megalm eval --columns`."""
        flag = "--columns" if renames else "--eval-choice-columns"
        columns = column_pairs(flag, renames or flags.eval_choice_columns)
        if unknown := [name for name in columns if name not in COLUMNS]:
            raise UserError(f"{flag} renames {', '.join(COLUMNS)}, and not {unknown[0]}.")
        self.flags = flags
        self.reading = reading
        prompt, choices, answer = (columns.get(name, name) for name in COLUMNS)
        self.keys = [prompt, *choices.split(","), answer]
        self.prompting = prompting
        self.template = prompting.template()
        self.notices: list[str] = []
        self.has_chats = False

    def read(self) -> dict[str, list[Question]]:
        """Each set's questions, by the set's name."""
        named = named_sets(self.flags.eval_choices).items()
        inputs = {name: find_inputs(paths, self.reading, evaluating=True) for name, paths in named}
        sources = [each.source for found in inputs.values() for each in found]
        check_dataset_flags(sources, self.reading)
        self.notices += notes_of(sources)
        sets = {}
        for name, found in inputs.items():
            reader, warnings = Reader(self.reading), dict[str, list[Any]]()
            rows = (row for each in found for row in read_rows(reader, each, [self.keys]))
            sets[name] = list(islice(self._questions(rows, reader, warnings), self.flags.eval_limit))
            if not sets[name]:
                raise UserError(f"--eval-choices {name} holds no questions. Check the path.")
            self.notices += warning_lines(warnings, f"--eval-choices {name}")
            if reader.skipped:
                self.notices.append(f"{name}: {reader.skipped:,} bad rows skipped, such as {reader.examples[0]}")
        return sets

    def _questions(self, rows: Iterator[Row], reader: Reader, warnings: dict[str, list[Any]]) -> Iterator[Question]:
        for row in rows:
            try:
                question, found = self._question(row)
            except MalformedRow as error:
                reader.reject(BadRow(row.where, str(error)))
            else:
                count_warnings(warnings, found, row.where)
                yield question

    def _question(self, row: Row) -> tuple[Question, list[str]]:
        if not row.fields.keys() >= set(self.keys):
            raise MalformedRow(f"{missing_keys(self.keys, row.fields)}. --eval-choice-columns reads other columns")
        prompt, *cells, answer = (row.fields[key] for key in self.keys)
        prompt, is_chat = self._prompt(prompt, row)
        choices, labels = _choices(cells[0]) if len(cells) == 1 else _choices_in_columns(cells, self.keys[1:-1], answer)
        answer = _answer(answer, choices, labels, row.where)
        texts = [prompt + self.flags.eval_choice_delimiter + choice for choice in choices]
        # A space belongs to the word after it in most vocabularies, so one that ends a plain prompt goes to the choice.
        context, *wholes = self.prompting.encode([prompt if is_chat else prompt.rstrip(), *texts], add_bos=not is_chat)
        # A token may span the prompt's end. It is then scored with each choice, which leaves them comparable.
        shared = min(len(os.path.commonprefix([context, *wholes])), min(map(len, wholes)) - 1)  # noqa: RUF071
        continuations = [whole[shared:] for whole in wholes]
        if shared < 0 or max(map(len, continuations)) > self.prompting.max_length:
            raise MalformedRow(f"each choice must have from 1 to {self.prompting.max_length:,} tokens")
        joins = (text[len(prompt) - 1 : len(prompt) + 1] for text in texts if prompt and not is_chat)
        warnings = [NO_SPACE] if any(re.fullmatch(r"[!-~][A-Za-z]", join) for join in joins) else []
        if max(map(len, wholes)) > self.prompting.max_length + 1:
            warnings.append(TRUNCATED)
        context = context[:shared] or [self.prompting.first_token]
        return Question(context, continuations, list(map(len, choices)), answer, row.fields), warnings

    def _prompt(self, value: Any, row: Row) -> tuple[str, bool]:
        """The prompt's text, and whether the chat template made it."""
        parser = RowParser(Fields({"prompt": value}, row.format), self.template)
        content = parser.prompt(["prompt"], True, self.flags.eval_chat).content if value != "" else ""
        if isinstance(content, str):
            return content, False
        self.has_chats = True
        return self.template.render(content, add_generation_prompt=True), True


def _choices(value: Any) -> tuple[list[str], list[str]]:
    """The choices' texts, and their labels if they have any, as in ARC and OpenBookQA."""
    value = decoded(value, "choices")
    table = value if isinstance(value, dict) and "text" in value else {"text": value}
    choices = [text_of(choice, "choices") for choice in list_of(table["text"], "choices")]
    labels = list(map(str, list_of(table.get("label") or [], "label")))
    if len(choices) < 2 or not all(choices):
        raise MalformedRow("'choices' must list two or more texts, none of them empty")
    if labels and len(labels) != len(choices):
        raise MalformedRow("'choices' must have a label for each text")
    return choices, labels


def _choices_in_columns(cells: list[Any], columns: list[str], answer: Any) -> tuple[list[str], list[str]]:
    """A question with fewer choices leaves its last cells blank. A text answer may name its column."""
    while len(cells) > 2 and cells[-1] in ("", None):
        cells = cells[:-1]
    if blank := [column for column, cell in zip(columns, cells, strict=False) if cell in ("", None)]:
        raise MalformedRow(f"the choice in {blank[0]!r} is blank")
    named = str(answer).strip() in columns and not str(answer).strip().isdecimal()
    return _choices({"text": cells, "label": columns[: len(cells)] if named else []})


def _answer(value: Any, choices: Sequence[str], labels: Sequence[str], where: str) -> int:
    """Choices without labels of their own are A, B, C and so on, as in MMLU."""
    count, texts = len(choices), [choice.strip() for choice in choices]
    known = labels or list(ascii_uppercase[:count])
    if isinstance(value, str) and value.strip() in known:
        index = known.index(value.strip())
        if not labels and known[index] in texts and texts[index] != known[index]:
            raise MalformedRow(f"'answer' is {value!r}, which is one choice's letter and another's text. Give an index")
        return index
    answer = None if isinstance(value, bool) else parse_number(str(value), int)
    problem = f"'answer' is {value!r:.40}, and must be the right choice's index, from 0 to {count - 1}"
    if answer == count:  # This is no row to skip: the other rows' answers would all be off by one.
        raise UserError(f"{where}: {problem}. If the file counts from 1, subtract 1 from every answer.")
    if answer is None or not 0 <= answer < count:
        raise MalformedRow(problem + f", or its label: {', '.join(known):.40}")
    return int(answer)
