"""Keeps a training process alive when its log can no longer be written."""

import io
import os
import sys
from typing import Any


class _LossyFile(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data) or len(data)
        except OSError:
            return len(data)


def survive_lost_output() -> None:
    """Makes stdout and stderr drop what they cannot write: to a closed pipe, a lost terminal or a full disk.

    A scheduler's signal also ends the `tee` that takes the log, just when the run must save a checkpoint.
    """
    # Fill any standard descriptor that is closed, or the next file to be opened would receive the log.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        stream = getattr(sys, name)
        if stream is getattr(sys, f"__{name}__"):  # Any other stream is this function's or the caller's own.
            file = io.BufferedWriter(_LossyFile(descriptor, "w", closefd=False))
            encoding = stream.encoding if stream else None
            setattr(sys, name, io.TextIOWrapper(file, encoding, "backslashreplace", line_buffering=True))
