"""Writes TensorBoard events, in one file for the entire run.

A resume copies the events that it keeps into a new file, because TensorBoard's own restart marker (`purge_step`) cannot
withdraw a single evaluation, and not every reader obeys it.
"""

import json
import struct
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter

from megalm.files import atomic_write
from megalm.metrics.jsonl import Keep, Record, scalars_of
from megalm.metrics.marks import UNMARKED, Entry, Mark, mark_in

HEADER = struct.Struct("<QI")  # Before each event: its length, and a checksum of the length.
FOOTER = 4  # The size of the checksum after each event.


@dataclass
class TensorBoardLog:
    """Writes TensorBoard events, with the interface of `MetricsFile`. Call `rewrite` first, to start the file."""

    folder: Path
    mark: Mark

    def append(self, record: Record) -> None:
        event = Event(wall_time=time.time(), step=record["step"])
        for tag, value in scalars_of(record):
            event.summary.value.add(tag=tag, simple_value=value)
        with self.event_file.open("ab") as file:
            RecordWriter(file).write(event.SerializeToString())

    def rewrite(self, keep: Keep) -> set[tuple[int, str]]:
        earlier = event_files(self.folder)
        number = int(earlier[-1].name.split(".")[-2]) + 1 if earlier else 1
        event_file = self.folder / f"events.out.tfevents.{number:06}.megalm"
        kept = set()
        with atomic_write(event_file) as temporary, temporary.open("wb") as file:
            # The START event makes a TensorBoard that is already running forget the previous file.
            start = SessionLog(status=SessionLog.START, msg=json.dumps(self.mark._asdict()))
            for opening in ({"file_version": "brain.Event:2"}, {"session_log": start}):
                RecordWriter(file).write(Event(wall_time=time.time(), **opening).SerializeToString())
            for event, framed in _events(earlier[-1].read_bytes() if earlier else b""):
                if (kind := _kind_of(event)) and keep(event.step, kind):
                    file.write(framed)
                    kept.add((event.step, kind))
        self.event_file = event_file
        for path in earlier:
            path.unlink()
        return kept


def event_files(folder: Path) -> list[Path]:
    return sorted(folder.glob(f"events.out.tfevents.{'[0-9]' * 6}.megalm"))


def entries_in(folder: Path) -> list[Entry]:
    """The records in an event folder. The last stands for the START event, which holds the file's mark."""
    files = event_files(folder)
    events = [event for event, _ in _events(files[-1].read_bytes())] if files else []
    marks = [mark_in(json.loads(event.session_log.msg)) for event in events if event.session_log.msg]
    entries = [Entry(event.step, kind, UNMARKED) for event in events if (kind := _kind_of(event))]
    return entries + [Entry(0, "train", mark) for mark in marks]


def _kind_of(event: Any) -> str | None:
    return event.summary.value[0].tag.partition("/")[0] if event.summary.value else None


def _events(content: bytes) -> Iterator[tuple[Any, bytes]]:
    """Each event and its framed bytes, up to the first truncated one.

    TensorBoard's own reader and writer compute checksums in Python, which would make resuming a long run slow.
    """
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
