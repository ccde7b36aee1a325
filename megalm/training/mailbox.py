"""The files through which a run and `megalm requeue` talk. Signals and exit statuses do not survive every launcher."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path

from megalm.files import atomic_write

VARIABLE, VERSION = "MEGALM_MAILBOX", 1  # The environment variable names the folder that holds the files.
WARNING = "warning"  # This file appears when Slurm warns of the job's time limit.
SIGTERM, STOP_FILE, JOB_WARNING = "SIGTERM", "the stop file", "the job's warning"
CALLBACK = "a callback"


@dataclass(frozen=True)
class Stop:
    """A run that left before its end. It has always taken at least one step."""

    reason: str
    step: int
    saved: bool


def post(mailbox: Path, stop: Stop) -> None:
    with atomic_write(mailbox / "stop.json") as temporary:
        temporary.write_text(json.dumps({"version": VERSION, "stop": asdict(stop)}))


def collect(mailbox: Path) -> Stop | None:
    # Listing the folder makes NFS look again for a file that another node wrote.
    if "stop.json" not in os.listdir(mailbox):
        return None
    return Stop(**json.loads((mailbox / "stop.json").read_bytes())["stop"])
