"""Decides, on all ranks together, when to save and leave before the run's end."""

import os
import signal
import time
from concurrent.futures import Future
from contextlib import suppress
from datetime import timedelta
from itertools import compress
from pathlib import Path

from megalm.config.settings import SavingFlags
from megalm.distributed.host import HostThread, host_all_reduce
from megalm.training import mailbox
from megalm.training.loop import Callback, Trainer

SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
# Added to the time-out that gloo and NCCL are given, so that megalm's own, which names the hung rank, comes first.
GRACE = timedelta(minutes=1)


class Stop(Callback):
    """Decides when the run must save and stop. It catches SIGTERM and SIGUSR1 from its creation until `close`."""

    def __init__(self, flags: SavingFlags) -> None:
        self.flags = flags
        self.started = time.monotonic()
        self.mailbox = os.environ.get(mailbox.VARIABLE)
        self.file = Path(flags.stop_file) if flags.stop_file else Path(flags.save, "stop") if flags.save else None
        self.thread: HostThread | None = None
        self.signals: set[int] = set()
        self.handlers = {number: signal.signal(number, lambda sent, _: self.signals.add(sent)) for number in SIGNALS}

    def on_train_start(self, trainer: Trainer) -> None:
        self.thread = HostThread(trainer.mesh.host, "stop")
        self.vote = self._start_vote(trainer)

    def stop_reason(self, trainer: Trainer) -> str | None:
        """Reads the vote that began a step ago. A step that is logged or saved anyway also waits for a new one."""
        interval, host = self.flags.exit_interval, trainer.mesh.host
        earlier, self.vote = self.vote.result(), self._start_vote(trainer)
        at_interval = bool(interval and trainer.progress.step % interval == 0)
        if not (earlier or at_interval or trainer.logged or host.size == 1):
            return None
        reasons = self.vote.result() or earlier
        if mailbox.STOP_FILE in reasons and self.file and host.rank == 0:
            with suppress(OSError):
                self.file.unlink()  # Otherwise the next start would stop too.
        return next(iter(reasons), "--exit-interval" if at_interval else None)

    def _start_vote(self, trainer: Trainer) -> Future[list[str]]:
        """The reasons to stop that any rank sees now."""
        minutes, first = self.flags.exit_duration_in_mins, trainer.mesh.host.rank == 0
        # The first reason is reported, so those after which Slurm must not requeue come first.
        seen = {
            "a failed save": bool(trainer.checkpointer and trainer.checkpointer.poll()),
            mailbox.STOP_FILE: first and self.file is not None and self.file.exists(),
            mailbox.SIGTERM: signal.SIGTERM in self.signals,
            "SIGUSR1": signal.SIGUSR1 in self.signals,
            mailbox.JOB_WARNING: first and bool(self.mailbox and Path(self.mailbox, mailbox.WARNING).exists()),
            "--exit-duration-in-mins": minutes is not None and time.monotonic() - self.started > 60 * minutes,
        }
        assert self.thread
        return self.thread.submit(lambda host: list(compress(seen, host_all_reduce(list(seen.values()), host))))

    def on_train_end(self, trainer: Trainer) -> None:
        """Tells `megalm requeue` that the run is unfinished. This must come after the last checkpoint is complete."""
        reason, step = trainer.stop_reason, trainer.progress.step
        if reason:
            trainer.say(f"stopped at step {step} of {trainer.schedule.last_step} by {reason}")
            if self.mailbox and trainer.mesh.host.rank == 0:
                mailbox.post(Path(self.mailbox), mailbox.Stop(reason, step, saved=bool(self.flags.save)))

    def close(self) -> None:
        if self.thread:
            self.thread.close()
        for number, handler in self.handlers.items():
            # A launcher may forward the signal again, which must not kill a rank that is already leaving.
            signal.signal(number, signal.SIG_IGN if self.signals else handler)
