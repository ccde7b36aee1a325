"""Decides, on all ranks together, when to save and leave before the run's end."""

import os
import signal
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

from megalm.config.settings import SavingFlags
from megalm.distributed.collectives import host_all_reduce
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
        self.signals: set[int] = set()
        self.handlers = {number: signal.signal(number, lambda sent, _: self.signals.add(sent)) for number in SIGNALS}

    def stop_reason(self, trainer: Trainer) -> str | None:
        minutes, interval, host = self.flags.exit_duration_in_mins, self.flags.exit_interval, trainer.mesh.host
        # The first reason that any rank sees is reported, so those after which Slurm must not requeue come first.
        seen = {
            "a failed save": bool(trainer.checkpointer and trainer.checkpointer.poll()),
            mailbox.STOP_FILE: host.rank == 0 and self.file is not None and self.file.exists(),
            mailbox.SIGTERM: signal.SIGTERM in self.signals,
            "SIGUSR1": signal.SIGUSR1 in self.signals,
            mailbox.JOB_WARNING: host.rank == 0 and bool(self.mailbox and Path(self.mailbox, mailbox.WARNING).exists()),
            "--exit-duration-in-mins": minutes is not None and time.monotonic() - self.started > 60 * minutes,
            "--exit-interval": bool(interval and trainer.progress.step % interval == 0),
        }
        votes = host_all_reduce(list(seen.values()), host)
        if seen[mailbox.STOP_FILE] and self.file:
            with suppress(OSError):
                self.file.unlink()  # Otherwise the next start would stop too.
        return next((reason for reason, vote in zip(seen, votes, strict=True) if vote), None)

    def on_train_end(self, trainer: Trainer) -> None:
        """Tells `megalm requeue` that the run is unfinished. This must come after the last checkpoint is complete."""
        reason, step = trainer.stop_reason, trainer.progress.step
        if reason:
            trainer.say(f"stopped at step {step} of {trainer.schedule.last_step} by {reason}")
            if self.mailbox and trainer.mesh.host.rank == 0:
                mailbox.post(Path(self.mailbox), mailbox.Stop(reason, step, saved=bool(self.flags.save)))

    def close(self) -> None:
        for number, handler in self.handlers.items():
            # A launcher may forward the signal again, which must not kill a rank that is already leaving.
            signal.signal(number, signal.SIG_IGN if self.signals else handler)
