"""The metrics file: a line of strict JSON for each record."""

import codecs
import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from megalm.errors import UserError
from megalm.files import atomic_write

VERSION = 1
Record = dict[str, Any]


def kind_of(record: Record) -> str:
    """Whether a record is of a training step, of validation or of the test split."""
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


class MetricsFile:
    def __init__(self, path: Path, first_step: int) -> None:
        """Keeps what an earlier run wrote up to `first_step`, or nothing if that is 0."""
        self.path = path
        path.parent.mkdir(parents=True, exist_ok=True)
        self._keep(lambda record: first_step > 0 and record["step"] <= first_step)

    def write(self, record: Record) -> None:
        kind = kind_of(record)
        if kind != "train" and (record["step"], kind) in self.evaluations:
            self._keep(lambda old: (old["step"], kind_of(old)) != (record["step"], kind))
        with self.path.open("a", encoding="ascii") as file:
            file.write(_line(record | {"version": VERSION}))
        if kind != "train":
            self.evaluations.add((record["step"], kind))

    def _keep(self, wanted: Callable[[Record], bool]) -> None:
        self.evaluations: set[tuple[int, str]] = set()
        if not self.path.is_file():  # A pipe or a terminal is only ever appended to.
            return
        records = [record for record in read_metrics(self.path) if wanted(record)]
        self.evaluations = {(record["step"], kind_of(record)) for record in records if kind_of(record) != "train"}
        kept = "".join(map(_line, records)).encode()
        if kept != self.path.read_bytes():
            with atomic_write(self.path.resolve()) as aside:
                aside.write_bytes(kept)


def read_metrics(path: Path) -> list[Record]:
    """The file's records, less any line that a kill or a full disk cut short. Any other file is refused."""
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
                if record.get("version", VERSION) != VERSION:
                    raise UserError(
                        f"{path} has format version {record['version']!r}, and this megalm reads {VERSION}."
                    )
                records.append(record)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}.") from None
    return records


def _line(record: Record) -> str:
    return json.dumps({"step": record["step"]} | _strict(record), allow_nan=False) + "\n"


def _strict(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _strict(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
