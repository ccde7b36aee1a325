"""Decides, on all ranks together, when to save and leave before the run's end."""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from megalm.config.settings import SavingFlags
from megalm.parallel.collectives import host_reduce
from megalm.parallel.mesh import Group

SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
REASONS = ("a failed save", "a signal", "the stop file", "--exit-duration-in-mins", "--exit-interval")


class Stopper:
    def __init__(self, flags: SavingFlags) -> None:
        self.flags, self.started, self.signalled = flags, time.monotonic(), False
        self.file = Path(flags.stop_file) if flags.stop_file else Path(flags.save, "stop") if flags.save else None

    @contextmanager
    def listening(self) -> Iterator[None]:
        before = {number: signal.signal(number, lambda *_: setattr(self, "signalled", True)) for number in SIGNALS}
        try:
            yield
        finally:
            for number, handler in before.items():
                # Once warned, a rank that is already leaving must not be killed by the same warning's echo.
                signal.signal(number, signal.SIG_IGN if self.signalled else handler)

    def reason(self, step: int, save_failed: bool, host: Group) -> str | None:
        minutes, interval = self.flags.exit_duration_in_mins, self.flags.exit_interval
        asked = host.rank == 0 and self.file is not None and self.file.exists()
        late = minutes is not None and time.monotonic() - self.started > 60 * minutes
        votes = host_reduce([save_failed, self.signalled, asked, late, bool(interval and step % interval == 0)], host)
        if asked and self.file:
            with suppress(OSError):
                self.file.unlink()  # Or the next start would stop too.
        return next((reason for reason, vote in zip(REASONS, votes, strict=True) if vote), None)
