"""The files through which a run and `megalm requeue` talk. Signals and exit statuses do not survive every launcher."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path

from megalm.files import atomic_write

VARIABLE, VERSION = "MEGALM_MAILBOX", 1
SIGTERM, STOP_FILE, JOB_WARNING = "SIGTERM", "the stop file", "the job's warning"


@dataclass(frozen=True)
class Stop:
    """A run that left before its end. It has always taken at least one step."""

    reason: str
    step: int
    saved: bool


@dataclass(frozen=True)
class Mailbox:
    folder: Path

    def warn(self) -> None:
        (self.folder / "warning").touch()

    def warned(self) -> bool:
        return (self.folder / "warning").exists()

    def post(self, stop: Stop) -> None:
        with atomic_write(self.folder / "stop.json") as temporary:
            temporary.write_text(json.dumps({"version": VERSION, "stop": asdict(stop)}))

    def collect(self) -> Stop | None:
        # Listing the folder makes NFS look again for a file that another node wrote.
        if "stop.json" not in os.listdir(self.folder):
            return None
        return Stop(**json.loads((self.folder / "stop.json").read_bytes())["stop"])


def given_mailbox() -> Mailbox | None:
    return Mailbox(Path(os.environ[VARIABLE])) if os.environ.get(VARIABLE) else None
