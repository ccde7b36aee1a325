"""How a command tells `megalm.run`, which started it, where its metrics are."""

import os
from pathlib import Path

VARIABLE = "MEGALM_CALLER"  # It names a temporary folder of the caller's.
POINTER = "metrics-path"


def metrics_file_for_caller(chosen: str | None) -> str | None:
    """The command's metrics file. Under `megalm.run`, a command that would have none gets a temporary one."""
    if VARIABLE not in os.environ:
        return chosen
    path = chosen or os.path.join(os.environ[VARIABLE], "metrics.jsonl")
    Path(os.environ[VARIABLE], POINTER).write_bytes(os.fsencode(os.path.abspath(path)))
    return path


def metrics_file_in(folder: Path) -> Path | None:
    pointer = folder / POINTER
    return Path(os.fsdecode(pointer.read_bytes())) if pointer.exists() else None
