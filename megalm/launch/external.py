"""Ranks that torchrun, deepspeed, accelerate or srun started.

They agree through their rendezvous store on who failed first. That rank shows the cause, and the others leave in
silence, even from inside a collective: not every launcher ends them.
"""

import atexit
import os
import re
import signal
import sys
import threading
import time
from contextlib import suppress
from datetime import timedelta
from functools import cache
from typing import Any, NoReturn

import torch.distributed as dist

from megalm.errors import UserError
from megalm.launch import rank
from megalm.launch import rendezvous as meeting
from megalm.launch.environment import ON_LOOPBACK, STOP_SIGNALS, LaunchSpec, Ranks, exported, rendezvous_address
from megalm.launch.watchdog import POLL_SECONDS, Watchdog, named, roll_call
from megalm.training.callbacks.stop import GRACE

LOST_PEER = re.compile(r"Connection (closed|reset)|Broken pipe|remote process exited")


class WatchdogThread:
    """A thread that connects to the store, shows that this rank is alive, and ends it when the job has failed."""

    def __init__(self, ranks: Ranks) -> None:
        rendezvous_address()  # Its refusal belongs to the main thread.
        self.ranks = ranks
        self.store: Any = None  # torch's type stubs lack `clone`.
        self.problem: object = "no answer"
        self.watch: Watchdog | None = None  # Set once the ranks have met.
        self.done = threading.Event()
        self.thread = threading.Thread(target=self._run, name="megalm-companion", daemon=True)
        self.thread.start()
        atexit.register(self.close)  # A thread that is inside torch when the interpreter ends aborts the process.

    def connection(self, timeout: timedelta) -> Any:
        """Each use has its own, since one that is waiting for a key blocks its other users."""
        deadline = time.monotonic() + timeout.total_seconds()
        while self.store is None and self.thread.is_alive() and time.monotonic() < deadline:
            time.sleep(0.05)
        if self.store is None or not self.thread.is_alive():
            raise meeting.unreachable(self.ranks, self.problem)
        return self.store.clone()

    def close(self) -> None:
        self.done.set()
        self.thread.join()

    def _run(self) -> None:
        while self.store is None:
            try:
                self.store = meeting.connect(self.ranks)
            except (OSError, dist.DistError) as error:
                self.problem = error
                if meeting.hosts_store(self.ranks) or self.done.wait(0.2):
                    return
        try:
            meeting.show_life(self.store, self.ranks)
            while not self.done.wait(POLL_SECONDS):
                self._look()
        except dist.DistError:
            self.problem = "rank 0 has ended"
            # torchrun's store can go first, with torchrun, while the ranks are still saving.
            if self.watch and not (self.done.is_set() or meeting.store_is_torchruns()):
                print(f"error: rank {self.ranks.rank} lost rank 0, which has died or is frozen.", file=sys.stderr)
                _leave(self.store, self.ranks, 1)
        finally:
            if self.watch:
                self.watch.close()

    def _look(self) -> None:
        if self.store.check(["status"]):
            _leave(self.store, self.ranks, int(self.store.get("status")))
        if self.watch is None:
            meeting.show_life(self.store, self.ranks)
            return
        self.watch.answer()
        if self.watch.stalled():
            _fail(self.store, self.ranks, 1, self.watch.report())


@cache
def check_in(ranks: Ranks) -> WatchdogThread:
    """From the first call on, the other ranks know that this one is alive, however long it prepares."""
    return WatchdogThread(ranks)


def run(job: LaunchSpec, ranks: Ranks) -> int:
    companion = check_in(ranks)
    store = companion.connection(job.timeout)
    local = ON_LOOPBACK if rendezvous_address()[0] in meeting.LOCAL_ADDRESSES else {}
    try:
        meeting.meet(store, ranks, job.timeout, job.tp)
        companion.watch = Watchdog(companion.store, ranks.rank, ranks.world, job.timeout)
        for_groups = store.clone()
        for_groups.set_timeout(job.timeout + GRACE)
        with exported({name: os.environ.get(name, value) for name, value in local.items()}):
            rank.run(job, ranks, for_groups)
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        rank.wait_for_all(job)
        companion.close()
        rank.finish(job)  # Waits once more, so that the store outlives every companion.
    except KeyboardInterrupt:
        _fail(store, ranks, 130, "interrupted")
    except Exception as error:
        _fail(store, ranks, *_cause(error, store, ranks))
    return 0


def refuse(error: Exception, ranks: Ranks) -> None:
    """Ends all ranks over an error from before they met. Returns if they cannot be reached."""
    with suppress(UserError):
        _fail(check_in(ranks).connection(timedelta(minutes=1)), ranks, *rank.explain(error, ranks.rank))


def _cause(error: Exception, store: dist.Store, ranks: Ranks) -> tuple[int, str]:
    """A lost connection is only the sign of another rank's death."""
    if isinstance(error, RuntimeError) and LOST_PEER.search(str(error)):
        try:
            dead = sorted(set(range(ranks.world)) - set(roll_call(store, ranks.world)))
        except dist.DistError:
            dead = [] if meeting.store_is_torchruns() else [0]
        if dead:
            return 1, f"error: {named(dead)} died. If the launcher says it was killed, memory may have run out."
    return rank.explain(error, ranks.rank)


def _fail(store: dist.Store, ranks: Ranks, status: int, message: str) -> NoReturn:
    try:
        if store.add("failures", 1) == 1:
            print(message, file=sys.stderr, flush=True)
            store.set("status", str(status))
        # Blocks until the cause is shown: a launcher kills the other ranks as soon as one has left.
        status = int(store.get("status"))
    except dist.DistError:
        print(message, file=sys.stderr, flush=True)
    _leave(store, ranks, status)


def _leave(store: dist.Store, ranks: Ranks, status: int) -> NoReturn:
    """Skips the interpreter's clean-up, which would wait for collectives that can never finish."""
    with suppress(OSError):
        sys.stdout.flush()
    if meeting.hosts_store(ranks):
        with suppress(dist.DistError):
            meeting.wait_for_latecomers(store, ranks)
        time.sleep(2 * POLL_SECONDS)  # The others have yet to read why.
    os._exit(status)
