"""Decides, on all ranks together, when to save and leave before the run's end."""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path

from megalm.config.settings import SavingFlags
from megalm.distributed.collectives import host_all_reduce
from megalm.distributed.mesh import Group
from megalm.training.mailbox import JOB_WARNING, SIGTERM, STOP_FILE, Stop, given_mailbox

SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
# Added to the time-out that gloo and NCCL are given, so that megalm's own, which names the hung rank, comes first.
GRACE = timedelta(minutes=1)


class Stopper:
    def __init__(self, flags: SavingFlags) -> None:
        self.flags, self.started, self.mailbox = flags, time.monotonic(), given_mailbox()
        self.file = Path(flags.stop_file) if flags.stop_file else Path(flags.save, "stop") if flags.save else None
        self.signals: set[int] = set()

    @contextmanager
    def listening(self) -> Iterator[None]:
        before = {number: signal.signal(number, lambda sent, _: self.signals.add(sent)) for number in SIGNALS}
        try:
            yield
        finally:
            for number, handler in before.items():
                # Once warned, a rank that is already leaving must not be killed by the same warning's echo.
                signal.signal(number, signal.SIG_IGN if self.signals else handler)

    def reason(self, step: int, save_failed: bool, host: Group) -> str | None:
        minutes, interval = self.flags.exit_duration_in_mins, self.flags.exit_interval
        # The first that any rank sees is the reason, so those that a requeue must not follow come first.
        seen = {
            "a failed save": save_failed,
            STOP_FILE: host.rank == 0 and self.file is not None and self.file.exists(),
            SIGTERM: signal.SIGTERM in self.signals,
            "SIGUSR1": signal.SIGUSR1 in self.signals,
            JOB_WARNING: host.rank == 0 and self.mailbox is not None and self.mailbox.warned(),
            "--exit-duration-in-mins": minutes is not None and time.monotonic() - self.started > 60 * minutes,
            "--exit-interval": bool(interval and step % interval == 0),
        }
        votes = host_all_reduce(list(seen.values()), host)
        if seen[STOP_FILE] and self.file:
            with suppress(OSError):
                self.file.unlink()  # Or the next start would stop too.
        return next((reason for reason, vote in zip(seen, votes, strict=True) if vote), None)

    def announce(self, reason: str, step: int, host: Group) -> None:
        """Tells the job that the run is unfinished. Call it once the step's save is whole."""
        if self.mailbox and host.rank == 0:
            self.mailbox.post(Stop(reason, step, saved=bool(self.flags.save)))
