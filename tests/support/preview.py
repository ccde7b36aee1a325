"""Runs a command with --preview, and parses what it prints."""

import ast
import io
import re
import shlex
from contextlib import redirect_stderr, redirect_stdout
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from megalm.cli.main import main
from support.finetuning import write_rows

MODEL = "--arch llama --num-layers 1 --hidden-size 8 --tokenizer-model . --data-cache-path cache"
COMMANDS = {"sft": "sft", "reward": "reward", "ppo": "ppo --reward-function json:dumps --max-new-tokens 2"}
TOKEN_LINE = re.compile(r"""\s*\d+ +(\d+) (yes|no) +('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*") +(.*)""")


class Token(NamedTuple):
    id: int
    scored: bool
    text: str
    spelling: str


class Preview(NamedTuple):
    status: int
    tables: list[list[Token]]
    warnings: list[str]
    error: str

    @property
    def ids(self):
        return [[token.id for token in table] for table in self.tables]

    @property
    def texts(self):
        """Each table's text, with the scored spans in [[ ]]."""
        return ["".join(_span(*group) for group in groupby(table, lambda token: token.scored)) for table in self.tables]


def _span(scored, tokens):
    text = "".join(token.text for token in tokens)
    return f"[[{text}]]" if scored else text


def preview(rows, flags="", command="sft"):
    """`rows` is a file's name, or rows to write as JSON Lines. By default it previews the first example."""
    path = rows if isinstance(rows, str) else write_rows(Path("rows.jsonl"), rows)
    words = shlex.split(f"{COMMANDS[command]} {MODEL} --train-data {path} --preview 1 {flags}")
    with redirect_stdout(io.StringIO()) as printed, redirect_stderr(io.StringIO()) as errors:
        status = main(words)
    tables = []
    for line in printed.getvalue().splitlines():
        if line.startswith("example "):
            tables.append([])
        elif match := TOKEN_LINE.fullmatch(line):
            tables[-1].append(Token(int(match[1]), match[2] == "yes", *map(ast.literal_eval, match.groups()[2:])))
    warnings = [line for line in printed.getvalue().splitlines() if line.startswith("warning:")]
    return Preview(status, tables, warnings, errors.getvalue())
