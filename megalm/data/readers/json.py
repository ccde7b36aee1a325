"""JSON Lines, and JSON that is laid out in any other way."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, TextIO

from megalm.config.data import ReadFlags
from megalm.data.readers.row import BadRow, Row, too_large
from megalm.data.readers.streams import BAD_ENCODING, is_unicode, lines_of
from megalm.errors import UserError

DECODER = json.JSONDecoder(strict=False)  # A raw tab inside a string has only one meaning.
SPACE = re.compile(r"[\s\ufeff]*")
KINDS = {list: "a list", str: "a string", type(None): "null", bool: "true or false"}
READ_CHARACTERS = 1 << 18


def jsonl_rows(text: TextIO, name: str, flags: ReadFlags, keys: Sequence[str]) -> Iterator[Row | BadRow]:
    for number, line in lines_of(text, flags.record_limit):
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


def json_rows(text: TextIO, name: str, flags: ReadFlags, keys: Sequence[str]) -> Iterator[Row | BadRow]:
    """The elements of top-level arrays, and top-level objects, one at a time."""
    scanner = _Scanner(text, name, flags)
    while scanner.next_character():
        if not scanner.take("["):
            yield scanner.row()
            continue
        while not scanner.take("]"):
            yield scanner.row(key_of_strings=keys[0] if len(keys) == 1 else "text")
            if not scanner.take(",") and scanner.next_character() != "]":
                raise scanner.error("a comma or ] is missing" if scanner.next_character() else "the file is cut short")


def kind_of(value: Any) -> str:
    return "a number" if type(value) in (int, float) else KINDS.get(type(value), f"a {type(value).__name__}")


def _row(value: Any, name: str, line: int) -> Row | BadRow:
    if isinstance(value, dict):
        return Row(value, name, line)
    return BadRow(f"{name}, line {line}", f'the record is {kind_of(value)}, not an object like {{"text": "..."}}')


def _cause(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return error.msg.removesuffix(" at").removesuffix(" starting")
    return "nested too deeply" if isinstance(error, RecursionError) else "a number is too long"


class _Scanner:
    """A window on a JSON text that grows until it holds the next value."""

    def __init__(self, text: TextIO, name: str, flags: ReadFlags) -> None:
        self.text, self.name, self.flags = text, name, flags
        self.window, self.at, self.line = "", 0, 1

    def next_character(self) -> str:
        """The next one that is not white space, or nothing at the end of the file."""
        while True:
            space = SPACE.match(self.window, self.at)
            self._move(space.end() if space else self.at)
            if self.at < len(self.window) or not self._grow():
                return self.window[self.at : self.at + 1]

    def take(self, character: str) -> bool:
        found = self.next_character() == character
        self.at += found
        return found

    def row(self, key_of_strings: str | None = None) -> Row | BadRow:
        if not self.next_character():
            raise self.error("the file is cut short")
        value, end = self._value()
        line, size, clean = self.line, end - self.at, is_unicode(self.window[self.at : end])
        self._move(end)
        if not clean or size > self.flags.record_limit:
            return BadRow(f"{self.name}, line {line}", too_large(self.flags) if clean else BAD_ENCODING)
        return _row({key_of_strings: value} if key_of_strings and isinstance(value, str) else value, self.name, line)

    def error(self, cause: str) -> UserError:
        advice = " Only JSON Lines can be read past such an error." if self.flags.skip_bad_lines else ""
        return UserError(f"{self.name}, line {self.line}: not valid JSON ({cause}).{advice}")

    def _value(self) -> tuple[Any, int]:
        while True:
            try:
                value, end = DECODER.raw_decode(self.window, self.at)
                # A number at the window's edge may go on.
                if isinstance(value, dict) or end + 2 < len(self.window) or not self._grow():
                    return value, end
            except json.JSONDecodeError as error:
                cut = error.msg.startswith("Unterminated") or error.pos + 16 > len(self.window)
                if not (cut and self._grow()):
                    self._move(error.pos)
                    raise self.error(_cause(error)) from None
            except (ValueError, RecursionError) as error:
                raise self.error(_cause(error)) from None

    def _move(self, to: int) -> None:
        self.line += self.window.count("\n", self.at, to)
        self.at = to

    def _grow(self) -> bool:
        held = len(self.window) - self.at
        if held > self.flags.record_limit:
            raise UserError(f"{self.name}, line {self.line}: {too_large(self.flags)}.")
        if more := self.text.read(max(READ_CHARACTERS, held)):
            self.window, self.at = self.window[self.at :] + more, 0
        return bool(more)
