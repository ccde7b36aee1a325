"""The rows that every reader yields, and the messages for bad ones."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from megalm.config.data import ReadFlags

RowFormat = Literal["json", "csv", "table", "text"]  # A table is Parquet, Arrow or a data set on the hub.


@dataclass(slots=True)
class Row:
    fields: dict[str, Any]
    file: str
    line: int  # The record's first line, from 1. In Parquet, Arrow and hub data sets, its row number.
    format: RowFormat = "json"

    @property
    def unit(self) -> str:
        return "row" if self.format == "table" else "line"

    @property
    def where(self) -> str:
        return f"{self.file}, {self.unit} {self.line}"


@dataclass(slots=True)
class BadRow:
    """A record that cannot be used, and that --skip-bad-lines may skip."""

    where: str
    problem: str

    def __str__(self) -> str:
        return f"{self.where}: {self.problem}"


Rows = Iterator[Row | BadRow]


def too_large(flags: ReadFlags, advice: str = "Raise the limit with --max-record-mb") -> str:
    return f"the record is over the limit of {flags.max_record_mb} million characters. {advice}"


def missing_keys(wanted: Iterable[str], found: Iterable[str]) -> str:
    found = list(found)
    missing = " or ".join(repr(key) for key in wanted if key not in found)
    shown = ", ".join(repr(key[:40]) for key in found[:20]) + (", ..." if len(found) > 20 else "")
    return f"no key {missing}. The keys found are: {shown or 'none'}"
