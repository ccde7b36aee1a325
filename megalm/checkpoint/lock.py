"""One writer for each folder. The lock is a lease, so that a writer that died does not hold it for ever."""

import fcntl
import json
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from megalm.checkpoint.run_folder import remove_leftovers
from megalm.checkpoint.tensor_files import Damaged, read_json
from megalm.errors import UserError
from megalm.files import atomic_write

LEASE, VERSION = "lease.json", 1
HEARTBEAT, EXPIRY = 10.0, 120.0  # Seconds.
RESTART_COUNTS = ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT")


class Lease:
    """Takes the folder, and clears what its last writer left. The heartbeat is the file's modification time."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / LEASE
        self.token = os.urandom(8).hex()
        me = {
            "version": VERSION,
            "token": self.token,
            "host": socket.gethostname(),
            "process": os.getpid(),
            "started": _start_time(os.getpid()),
            "job": os.environ.get("SLURM_JOB_ID"),
            "restarts": [int(os.environ.get(name) or 0) for name in RESTART_COUNTS],
        }
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with _one_at_a_time(folder):
                self._refuse_if_held(me)
                self.notices = remove_leftovers(folder)  # First, since the disk may be full of them.
                for unfinished in folder.glob(f".{LEASE}.*.partial"):
                    unfinished.unlink()
                with atomic_write(self.path) as aside:
                    aside.write_text(json.dumps(me))
        except OSError as error:
            raise UserError(f"cannot save checkpoints in {folder}: {error.strerror}. Use another --save.") from None
        self._released = threading.Event()
        self._heart = threading.Thread(target=self._beat, name="megalm-lease", daemon=True)
        self._heart.start()

    def check(self) -> None:
        owner = self._owner()
        if owner is None:
            raise UserError(f"this run's lease {self.path} was removed, so another job may be writing there.")
        if owner.get("token") != self.token:
            raise UserError(f"{_described(owner)} has taken over {self.path.parent}. Give each run its own --save.")

    def release(self) -> None:
        self._released.set()
        self._heart.join()
        with suppress(UserError, OSError):
            self.check()
            self.path.unlink()

    def _beat(self) -> None:
        while not self._released.wait(HEARTBEAT):
            with suppress(UserError, OSError):  # The next commit reports a lost lease.
                self.check()
                os.utime(self.path)

    def _owner(self) -> dict[str, Any] | None:
        try:
            return read_json(self.path)
        except Damaged:
            return None

    def _refuse_if_held(self, me: dict[str, Any]) -> None:
        owner = self._owner()
        if owner is None:
            return
        known = owner.get("version") == VERSION and me.keys() <= owner.keys()
        if known and me["job"] and owner["job"] == me["job"] and owner["restarts"] < me["restarts"]:
            return
        advice = "Stop it, or give each run (and each task of an array) its own --save."
        if known and owner["host"] == me["host"]:
            if _start_time(owner["process"]) not in (owner["started"], ""):
                return
        else:
            silence = time.time() - self.path.stat().st_mtime
            if silence > EXPIRY:
                return
            advice += f" If it has died, its lease ends in {EXPIRY - silence:.0f} s."
        raise UserError(f"{_described(owner)} is writing checkpoints to {self.path.parent}. {advice}")


def _described(owner: dict[str, Any]) -> str:
    job = f" (Slurm job {owner['job']})" if owner.get("job") else ""
    return f"process {owner.get('process')} on {owner.get('host')}{job}"


def _start_time(process: int) -> str | None:
    """Tells a process from a later one with its number; empty where the system does not say. None if it has ended."""
    try:
        state, *fields = Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()
        return None if state in "ZX" else fields[18]
    except OSError:
        pass
    try:
        os.kill(process, 0)
    except ProcessLookupError:
        return None
    except PermissionError:
        pass
    return ""


@contextmanager
def _one_at_a_time(folder: Path) -> Iterator[None]:
    """Orders jobs that start together. Where locks do not reach, the check before each commit still stops one."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
