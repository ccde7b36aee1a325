"""Generated samples: their ROUGE scores, and writing them safely to a CSV file or a terminal."""

import csv
import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from megalm.files import atomic_write
from megalm.metrics.marks import Entry, Mark, mark_in

VERSION = 1
MARK_FILE = ".run.json"
TABLES = f"step-{'[0-9]' * 8}.csv"
NAMES = ("rouge1", "rouge2", "rougeL")
WORD = re.compile(r"[a-z0-9]+")  # ASCII only, as in published ROUGE scores. Text in other scripts scores 0.
FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r']")
# Control characters other than tab and newline, bidirectional overrides, and lone surrogates.
UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    return UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def write_samples(path: Path, columns: Mapping[str, Sequence[object]]) -> None:
    """A CSV file. Text that a spreadsheet would take for a formula, or that starts with a ', gets a ' before it."""
    # Without the byte-order mark, Excel reads UTF-8 in the local code page.
    with atomic_write(path) as temporary, open(temporary, "w", encoding="utf-8-sig", newline="") as file:
        table = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        table.writerow(map(_cell, [*columns, "version"]))
        table.writerows([*map(_cell, row), VERSION] for row in zip(*columns.values(), strict=True))


def entries_in(folder: Path) -> list[Entry]:
    note = {}
    with suppress(OSError, ValueError):
        note = json.loads((folder / MARK_FILE).read_bytes())
    steps = [int(table.stem.removeprefix("step-")) for table in folder.glob(TABLES)]
    return [Entry(step, "eval", mark_in(note)) for step in steps]


def mark_folder(folder: Path, mark: Mark, save: str | None, replace: bool) -> None:
    """With `replace`, an earlier run's tables are deleted first, so that none passes for this run's."""
    for table in list(folder.glob(TABLES)) if replace else ():
        table.unlink()
    with atomic_write(folder / MARK_FILE) as temporary:
        temporary.write_text(json.dumps({"version": VERSION, "save": save} | mark._asdict()) + "\n")


def _cell(value: object) -> object:
    if not isinstance(value, str):
        return value
    return f"'{printable(value)}" if FORMULA.match(value) else printable(value)


def rouge(text: str, reference: str) -> dict[str, float]:
    predicted, expected = WORD.findall(text.lower()), WORD.findall(reference.lower())
    longest = _f_measure(_longest_common(predicted, expected), len(predicted), len(expected))
    return dict(zip(NAMES, (_overlap(predicted, expected, 1), _overlap(predicted, expected, 2), longest), strict=True))


def _f_measure(shared: int, predicted: int, expected: int) -> float:
    return 2 * shared / (predicted + expected) if shared else 0.0


def _overlap(first: Sequence[str], second: Sequence[str], n: int) -> float:
    predicted, expected = (Counter(zip(*(words[at:] for at in range(n)), strict=False)) for words in (first, second))
    return _f_measure((predicted & expected).total(), predicted.total(), expected.total())


def _longest_common(first: Sequence[str], second: Sequence[str]) -> int:
    """The length of the longest common subsequence."""
    above = [0] * (len(second) + 1)
    for word in first:
        row = [0]
        for at, other in enumerate(second):
            row.append(above[at] + 1 if word == other else max(above[at + 1], row[at]))
        above = row
    return above[-1]
