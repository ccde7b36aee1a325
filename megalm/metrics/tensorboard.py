"""TensorBoard events.

A folder has one file of ours, holding the whole run. A resume copies what it keeps into the next file, because
TensorBoard's own marker for a restart cannot withdraw one evaluation, and not every reader obeys it.
"""

import struct
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter

from megalm.files import atomic_write
from megalm.metrics.jsonl import Record, kind_of, scalars_of

HEADER, FOOTER = struct.Struct("<QI"), 4  # A record is its length and that's checksum, the bytes, and their checksum.


class TensorBoardLog:
    def __init__(self, folder: Path, first_step: int) -> None:
        """Keeps what an earlier run wrote up to `first_step`, or nothing if that is 0."""
        self.folder = folder
        self._keep(lambda step, _: first_step > 0 and step <= first_step)

    def write(self, record: Record) -> None:
        kind = kind_of(record)
        if kind != "train" and (record["step"], kind) in self.evaluations:
            self._keep(lambda *old: old != (record["step"], kind))
        event = Event(wall_time=time.time(), step=record["step"])
        for tag, value in scalars_of(record):
            event.summary.value.add(tag=tag, simple_value=value)
        with self.path.open("ab") as file:
            RecordWriter(file).write(event.SerializeToString())
        if kind != "train":
            self.evaluations.add((record["step"], kind))

    def _keep(self, wanted: Callable[[int, str], bool]) -> None:
        earlier = event_files(self.folder)
        number = int(earlier[-1].name.split(".")[-2]) + 1 if earlier else 1
        self.path = self.folder / f"events.out.tfevents.{number:06}.megalm"
        self.evaluations: set[tuple[int, str]] = set()
        with atomic_write(self.path) as aside, aside.open("wb") as file:
            # The second event makes a TensorBoard that is already running forget the file before this one.
            for opening in ({"file_version": "brain.Event:2"}, {"session_log": SessionLog(status=SessionLog.START)}):
                RecordWriter(file).write(Event(wall_time=time.time(), **opening).SerializeToString())
            for event, framed in _events(earlier[-1].read_bytes() if earlier else b""):
                kind = event.summary.value[0].tag.partition("/")[0] if event.summary.value else None
                if kind and wanted(event.step, kind):
                    file.write(framed)
                    if kind != "train":
                        self.evaluations.add((event.step, kind))
        for path in earlier:
            path.unlink()


def event_files(folder: Path) -> list[Path]:
    return sorted(folder.glob(f"events.out.tfevents.{'[0-9]' * 6}.megalm"))


def _events(content: bytes) -> Iterator[tuple[Any, bytes]]:
    """Each event and its framed bytes, up to the first that was cut short."""
    start = 0
    while start + HEADER.size <= len(content):
        end = start + HEADER.size + HEADER.unpack_from(content, start)[0] + FOOTER
        if end > len(content):
            return
        try:
            yield Event.FromString(content[start + HEADER.size : end - FOOTER]), content[start:end]
        except DecodeError:
            return
        start = end
