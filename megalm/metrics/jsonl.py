"""Metrics records, and the --metrics-file that holds each as a line of strict JSON."""

import codecs
import errno
import json
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megalm.errors import UserError
from megalm.files import atomic_write
from megalm.metrics.marks import Entry, Mark, mark_in

VERSION = 1
TAIL_BYTES = 1 << 14  # Enough of the file's end to hold its last training step.
Record = dict[str, Any]
Keep = Callable[[int, str], bool]  # Whether to keep a record, given its step and its kind.


def kind_of(record: Record) -> str:
    """The kind of a record: "train" for a training step, "eval" for validation, or "test"."""
    return next((kind for kind in ("eval", "test") if any(name.startswith(f"{kind}_") for name in record)), "train")


def scalars_of(record: Record) -> Iterator[tuple[str, float]]:
    """The record's numbers, under names such as `train/loss` and `eval/loss`."""
    kind = kind_of(record)
    for name, value in record.items():
        tag = f"{kind}/{name.removeprefix(f'{kind}_')}"
        if isinstance(value, list | tuple):
            yield from ((f"{tag}/{end}", loss) for end, loss in value if loss is not None)
        elif isinstance(value, int | float) and name != "step":
            yield tag, float(value)


@dataclass
class MetricsFile:
    path: Path
    mark: Mark
    parent: str | None = None  # The run that wrote the records that `rewrite` kept.

    def append(self, record: Record) -> None:
        # Two new runs can both find the file empty at their start.
        if self._last_run() not in (None, self.mark.run, self.parent):
            raise OSError(errno.EBUSY, "another run is writing there")
        # Evaluations have no timings, and no mark, so that equal results are equal lines in any run's file.
        mark = self.mark._asdict() if kind_of(record) == "train" else {}
        with self.path.open("a", encoding="ascii") as file:
            file.write(_line(record | {"version": VERSION} | mark))

    def _last_run(self) -> str | None:
        if not self.path.is_file():
            return None
        with self.path.open("rb") as file:
            file.seek(max(0, self.path.stat().st_size - TAIL_BYTES))
            runs = re.findall(rb'"run": "(\w+)"', file.read())
        return runs[-1].decode() if runs else None

    def rewrite(self, keep: Keep) -> set[tuple[int, str]]:
        """Atomically drops the records that `keep` rejects. Returns the step and kind of those that remain."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        if not self.path.is_file():  # A pipe or a terminal is only ever appended to.
            return set()
        records = [record for record in read_metrics(self.path) if keep(record["step"], kind_of(record))]
        kept = "".join(map(_line, records)).encode()
        if kept != self.path.read_bytes():
            with atomic_write(self.path.resolve()) as temporary:
                temporary.write_bytes(kept)
        self.parent = self._last_run()
        return {(record["step"], kind_of(record)) for record in records}


def entries_in(path: Path) -> list[Entry]:
    records = read_metrics(path) if path.is_file() else []
    return [Entry(record["step"], kind_of(record), mark_in(record)) for record in records]


def read_metrics(path: Path) -> list[Record]:
    """Skips lines that a kill or a full disk truncated. Refuses a file that is not a metrics file."""
    records = []
    try:
        with path.open("rb") as file:
            for number, raw in enumerate(file, 1):
                line = raw.removeprefix(codecs.BOM_UTF8).strip(b"\0 \t\r\n")
                try:
                    record = json.loads(line)
                except ValueError:
                    if b'{"step": '.startswith(line[:9]):
                        continue
                    record = None
                if not (isinstance(record, dict) and isinstance(record.get("step"), int)):
                    raise UserError(f'{path} is not a metrics file: line {number} is not a JSON object with a "step".')
                if (version := record.get("version", VERSION)) != VERSION:
                    raise UserError(f"{path} has format version {version!r}, and this megalm reads {VERSION}.")
                records.append(record)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}.") from None
    return records


def _line(record: Record) -> str:
    return json.dumps({"step": record["step"]} | _strict(record), allow_nan=False) + "\n"


def _strict(value: Any) -> Any:
    """Replaces NaN and infinity, which JSON lacks, with null."""
    if isinstance(value, dict):
        return {name: _strict(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
