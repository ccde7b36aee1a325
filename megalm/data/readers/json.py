"""Streams the rows of JSON Lines, JSON arrays and concatenated JSON objects."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TextIO

from megalm.config.data import ReadFlags
from megalm.data.readers.row import BadRow, Row, Rows, too_large
from megalm.data.readers.streams import BAD_ENCODING, is_unicode, numbered_lines
from megalm.errors import UserError

DECODER = json.JSONDecoder(strict=False)  # Accepts raw control characters, such as tabs, inside strings.
SPACE = re.compile(r"[\s\ufeff]*")
TYPE_NAMES = {list: "a list", str: "a string", type(None): "null", bool: "true or false"}
READ_CHARACTERS = 1 << 18


def jsonl_rows(text: TextIO, name: str, flags: ReadFlags, keys: Sequence[str]) -> Rows:
    for number, line in numbered_lines(text, flags.record_limit):
        if line is None:
            yield BadRow(f"{name}, line {number}", too_large(flags))
        elif not is_unicode(line):
            yield BadRow(f"{name}, line {number}", BAD_ENCODING)
        elif line.strip():
            try:
                value = DECODER.decode(line.rstrip())
            except (ValueError, RecursionError) as error:
                column = f", column {error.colno}" if isinstance(error, json.JSONDecodeError) else ""
                advice = ". If the file has another format, give --input-format" if number == 1 else ""
                yield BadRow(f"{name}, line {number}", f"not valid JSON ({_cause(error)}{column}){advice}")
            else:
                yield _row(value, name, number)


def json_rows(text: TextIO, name: str, flags: ReadFlags, keys: Sequence[str]) -> Rows:
    """The elements of top-level arrays, and top-level objects, one at a time."""
    scanner = _Scanner(text, name, flags)
    while scanner.next_character():
        if not scanner.take("["):
            yield scanner.row()
            continue
        while not scanner.take("]"):
            yield scanner.row(string_key=keys[0] if len(keys) == 1 else "text")
            if not scanner.take(",") and scanner.next_character() != "]":
                raise scanner.error("a comma or ] is missing" if scanner.next_character() else "the file is cut short")


def kind_of(value: Any) -> str:
    return "a number" if type(value) in (int, float) else TYPE_NAMES.get(type(value), f"a {type(value).__name__}")


def _row(value: Any, name: str, line: int) -> Row | BadRow:
    if isinstance(value, dict):
        return Row(value, name, line)
    return BadRow(f"{name}, line {line}", f'the record is {kind_of(value)}, not an object like {{"text": "..."}}')


def _cause(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return error.msg.removesuffix(" at").removesuffix(" starting")
    return "nested too deeply" if isinstance(error, RecursionError) else "a number is too long"


@dataclass
class _Scanner:
    """Parses a JSON text one value at a time, from a buffer that grows until it holds the next value.

    ijson cannot replace it: ijson rejects NaN and raw tabs, turns a lone surrogate into `?`, gives no line numbers,
    and holds a string of any size in memory.
    """

    text: TextIO
    name: str
    flags: ReadFlags
    buffer: str = ""
    offset: int = 0
    line: int = 1

    def next_character(self) -> str:
        """Skips white space and returns the next character, which is empty at the end of the file."""
        while True:
            space = SPACE.match(self.buffer, self.offset)
            self._advance(space.end() if space else self.offset)
            if self.offset < len(self.buffer) or not self._read_more():
                return self.buffer[self.offset : self.offset + 1]

    def take(self, character: str) -> bool:
        found = self.next_character() == character
        self.offset += found
        return found

    def row(self, string_key: str | None = None) -> Row | BadRow:
        if not self.next_character():
            raise self.error("the file is cut short")
        value, end = self._value()
        line = self.line
        source = self.buffer[self.offset : end]
        self._advance(end)
        if not (valid := is_unicode(source)) or len(source) > self.flags.record_limit:
            return BadRow(f"{self.name}, line {line}", too_large(self.flags) if valid else BAD_ENCODING)
        return _row({string_key: value} if string_key and isinstance(value, str) else value, self.name, line)

    def error(self, cause: str) -> UserError:
        advice = " Only JSON Lines can be read past such an error." if self.flags.skip_bad_lines else ""
        return UserError(f"{self.name}, line {self.line}: not valid JSON ({cause}).{advice}")

    def _value(self) -> tuple[Any, int]:
        while True:
            try:
                value, end = DECODER.raw_decode(self.buffer, self.offset)
                # A number at the end of the buffer may continue in the next read.
                if isinstance(value, dict) or end + 2 < len(self.buffer) or not self._read_more():
                    return value, end
            except json.JSONDecodeError as error:
                incomplete = error.msg.startswith("Unterminated") or error.pos + 16 > len(self.buffer)
                if not (incomplete and self._read_more()):
                    self._advance(error.pos)
                    raise self.error(_cause(error)) from None
            except (ValueError, RecursionError) as error:
                raise self.error(_cause(error)) from None

    def _advance(self, to: int) -> None:
        self.line += self.buffer.count("\n", self.offset, to)
        self.offset = to

    def _read_more(self) -> bool:
        buffered = len(self.buffer) - self.offset
        if buffered > self.flags.record_limit:
            raise UserError(f"{self.name}, line {self.line}: {too_large(self.flags)}.")
        if more := self.text.read(max(READ_CHARACTERS, buffered)):
            self.buffer = self.buffer[self.offset :] + more
            self.offset = 0
        return bool(more)
