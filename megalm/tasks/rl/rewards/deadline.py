"""Interrupts code that runs for too long on the main thread."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

SIGNAL = signal.SIGVTALRM  # Not SIGALRM, which reward functions use for time limits of their own.
REPEAT_SECONDS = 1.0  # The interruption is repeated, since clean-up code may hang too.


class Overdue(BaseException):
    """Like KeyboardInterrupt, this passes through `except Exception`."""


@contextmanager
def deadline(seconds: float) -> Iterator[None]:
    """Raises Overdue inside the block after so many seconds, or at its end if the block caught that.

    A thread interrupts code that waits. It cannot run while a regular expression holds the GIL, so a timer of CPU
    time sends the signal too. Native code that neither returns nor checks for signals is not interrupted.
    """
    end, main, done = time.monotonic() + seconds, threading.get_ident(), threading.Event()

    def interrupt(*_: object) -> None:
        if not done.is_set() and time.monotonic() >= end:
            raise Overdue

    def watch() -> None:
        while not done.wait(max(end - time.monotonic(), 0) or REPEAT_SECONDS):
            signal.pthread_kill(main, SIGNAL)

    previous = signal.signal(SIGNAL, interrupt)
    watcher = threading.Thread(target=watch, name="megalm-deadline", daemon=True)
    watcher.start()
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds, REPEAT_SECONDS)
    try:
        yield
        interrupt()
    finally:
        done.set()
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        watcher.join()
        signal.signal(SIGNAL, previous)
