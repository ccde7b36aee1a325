"""Generated text for people to read: in a spreadsheet, or on a terminal. It is never more than text in either."""

import csv
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from megalm.outputs import atomic_write

VERSION = 1
FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r']")
# Control characters but the tab and the newline, what reverses the text's direction, and halves of surrogate pairs.
UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    return UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def write_samples(path: Path, columns: Mapping[str, Sequence[object]]) -> None:
    """A CSV file. Text that a spreadsheet would take for a formula, or that starts with a ', gets a ' before it."""
    # Without the byte-order mark, Excel reads UTF-8 in the local code page.
    with atomic_write(path) as aside, open(aside, "w", encoding="utf-8-sig", newline="") as file:
        table = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        table.writerow(map(_cell, [*columns, "version"]))
        table.writerows([*map(_cell, row), VERSION] for row in zip(*columns.values(), strict=True))


def _cell(value: object) -> object:
    if not isinstance(value, str):
        return value
    return "'" * bool(FORMULA.match(value)) + printable(value)
