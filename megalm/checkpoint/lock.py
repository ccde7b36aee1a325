"""Allows one job at a time to write to a checkpoint folder, by a lease that expires if its holder dies."""

import json
import math
import os
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from megalm.checkpoint.run_folder import how_to_go_on, remove_leftovers
from megalm.checkpoint.tensor_files import read_json_or_empty
from megalm.errors import UserError
from megalm.files import atomic_write, file_lock

LEASE, VERSION = "lease.json", 1
HEARTBEAT = 10.0  # Seconds between updates of the lease's modification time.
EXPIRY = 120.0  # Seconds without a heartbeat after which a job on another node may take the lease.
RESTART_COUNTS = ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT")


class Lease:
    """Acquires the folder's lease, and removes the unfinished checkpoints that its last holder left."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / LEASE
        self.token = os.urandom(8).hex()
        self.notices: list[str] = []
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
            with file_lock(self.path, wait=True):
                self._refuse_if_held(me)
                # Leftovers may have filled the disk, so remove them before writing the lease.
                self.notices += remove_leftovers(folder)
                for unfinished in folder.glob(f".{LEASE}.*.partial"):
                    unfinished.unlink()
                with atomic_write(self.path) as temporary:
                    temporary.write_text(json.dumps(me))
        except OSError as error:
            advice = how_to_go_on(folder, error)
            raise UserError(f"cannot save checkpoints in {folder}: {error.strerror}. {advice}") from None
        self._released = threading.Event()
        self._heartbeat = threading.Thread(target=self._beat, name="megalm-lease", daemon=True)
        self._heartbeat.start()

    def check(self) -> None:
        owner = read_json_or_empty(self.path)
        if not owner:
            raise UserError(f"this run's lease {self.path} was removed, so another job may be writing there.")
        if owner.get("token") != self.token:
            raise UserError(f"{_describe(owner)} has taken over {self.path.parent}. Give each run its own --save.")

    def release(self) -> None:
        self._released.set()
        self._heartbeat.join()
        with suppress(UserError, OSError):
            self.check()
            self.path.unlink()

    def _beat(self) -> None:
        while not self._released.wait(HEARTBEAT):
            with suppress(UserError, OSError):  # The next commit reports a lost lease.
                self.check()
                os.utime(self.path)

    def _refuse_if_held(self, me: dict[str, Any]) -> None:
        owner = read_json_or_empty(self.path)
        if not is_held(self.path.parent):
            return
        same_format = owner.get("version") == VERSION and me.keys() <= owner.keys()
        if same_format and me["job"] and owner["job"] == me["job"] and owner["restarts"] < me["restarts"]:
            return
        advice = "Stop it, or give each run (and each task of an array) its own --save."
        if not _is_on_this_host(owner):
            advice += f" If it has died, its lease ends in {EXPIRY - _silence(self.path):.0f} s."
        raise UserError(f"{_describe(owner)} is writing checkpoints to {self.path.parent}. {advice}")


def is_held(folder: Path) -> bool:
    """Whether a job that may still be running has the folder's lease."""
    owner = read_json_or_empty(folder / LEASE)
    if _is_on_this_host(owner):
        return _start_time(owner["process"]) in (owner["started"], "")
    return bool(owner) and _silence(folder / LEASE) <= EXPIRY


def _is_on_this_host(owner: dict[str, Any]) -> bool:
    known_format = owner.get("version") == VERSION and {"process", "started"} <= owner.keys()
    return known_format and owner.get("host") == socket.gethostname()


def _silence(lease: Path) -> float:
    """Seconds since the last heartbeat. A lease that has just been released counts as expired."""
    with suppress(FileNotFoundError):
        return time.time() - lease.stat().st_mtime
    return math.inf


def _describe(owner: dict[str, Any]) -> str:
    job = f" (Slurm job {owner['job']})" if owner.get("job") else ""
    return f"process {owner.get('process')} on {owner.get('host')}{job}"


def _start_time(process: int) -> str | None:
    """A process's start time, which reveals a reused pid. None if the process has ended; empty if /proc is absent."""
    with suppress(OSError):
        state, *fields = Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()
        return None if state in "ZX" else fields[18]
    try:
        os.kill(process, 0)
    except OSError as error:
        return None if isinstance(error, ProcessLookupError) else ""
    return ""
