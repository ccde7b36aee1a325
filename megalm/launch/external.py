"""Ranks that torchrun, deepspeed, accelerate or srun started.

The first rank to fail records it in the rendezvous store and prints the error. The others then exit silently, even
from inside a collective, because not every launcher kills them.
"""

import atexit
import faulthandler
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

from megalm.distributed.environ import temporary_environ
from megalm.errors import UserError
from megalm.launch import rank, rendezvous
from megalm.launch.environment import STOP_SIGNALS, LaunchSpec, Ranks, rendezvous_address
from megalm.launch.network import interface_variables
from megalm.launch.watchdog import POLL_SECONDS, Watchdog, format_ranks, gather_stacks
from megalm.training.callbacks.stop import GRACE

LOST_PEER = re.compile(r"Connection (closed|reset)|Broken pipe|remote process exited")
UNREACHABLE_PEER = re.compile(r"gloo.*(?:timed out connecting|SO_ERROR|connectFullMesh).*remote=(\[.*\]:\d+)")


class WatchdogThread:
    """Connects to the rendezvous store, sends this rank's heartbeats, and exits the process once any rank fails."""

    def __init__(self, ranks: Ranks) -> None:
        rendezvous_address()  # Raises in the main thread if the address is missing.
        self.ranks = ranks
        self.store: Any = None  # torch's type stubs lack `clone`.
        self.connect_error: object = "no answer"
        self.watchdog: Watchdog | None = None  # Set after the rendezvous.
        self.done = threading.Event()
        self.thread = threading.Thread(target=self._run, name="megalm-watchdog", daemon=True)
        self.thread.start()
        atexit.register(self.close)  # A thread still inside torch at interpreter exit aborts the process.

    def connection(self, timeout: timedelta) -> Any:
        """A new connection to the store. Connections are not shared, since waiting for a key blocks every user."""
        deadline = time.monotonic() + timeout.total_seconds()
        while self.store is None and self.thread.is_alive() and time.monotonic() < deadline:
            time.sleep(0.05)
        if self.store is None or not self.thread.is_alive():
            raise rendezvous.unreachable(self.ranks, self.connect_error)
        return self.store.clone()

    def close(self) -> None:
        self.done.set()
        self.thread.join()

    def _run(self) -> None:
        while self.store is None:
            try:
                self.store = rendezvous.connect(self.ranks)
            except (OSError, dist.DistError) as error:
                self.connect_error = error
                if rendezvous.hosts_store(self.ranks) or self.done.wait(0.2):
                    return
        try:
            rendezvous.send_heartbeat(self.store, self.ranks)
            while not self.done.wait(POLL_SECONDS):
                self._poll()
        except dist.DistError:
            self.connect_error = "rank 0 has ended"
            # Losing torchrun's store is no failure: torchrun may exit while the ranks are still saving.
            if self.watchdog and not (self.done.is_set() or rendezvous.torchrun_hosts_store()):
                print(f"error: rank {self.ranks.rank} lost rank 0, which has died or is frozen.", file=sys.stderr)
                _exit(self.store, self.ranks, 1)
        finally:
            faulthandler.cancel_dump_traceback_later()  # Stop the watchdog's timer.

    def _poll(self) -> None:
        if self.store.check(["status"]):
            _exit(self.store, self.ranks, int(self.store.get("status")))
        if self.watchdog is None:
            rendezvous.send_heartbeat(self.store, self.ranks)
            return
        self.watchdog.reply_if_asked()
        if self.watchdog.stalled():
            _fail(self.store, self.ranks, 1, self.watchdog.report())


@cache
def check_in(ranks: Ranks) -> WatchdogThread:
    """Starts this rank's heartbeats, once, so that the others wait for it however long its set-up takes."""
    return WatchdogThread(ranks)


def run(spec: LaunchSpec, ranks: Ranks) -> int:
    thread = check_in(ranks)
    store = thread.connection(spec.timeout)
    try:
        own_address = rendezvous.join(store, ranks, spec.timeout, spec.tp)
        thread.watchdog = Watchdog(thread.store, ranks, spec.timeout)
        group_store = store.clone()
        group_store.set_timeout(spec.timeout + GRACE)
        with temporary_environ(interface_variables(own_address)):
            rank.run(spec, ranks, group_store)
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        rank.barrier(spec)
        thread.close()
        rank.finish(spec)  # Has a second barrier, so that the store outlives every rank's watchdog thread.
    except KeyboardInterrupt:
        _fail(store, ranks, 130, "interrupted")
    except Exception as error:
        _fail(store, ranks, *_cause(error, store, ranks, spec.memory_advice))
    return 0


def abort_all(error: Exception, ranks: Ranks) -> None:
    """Exits every rank over an error raised before the rendezvous. Returns only if the store is unreachable."""
    with suppress(UserError):
        _fail(check_in(ranks).connection(timedelta(minutes=1)), ranks, *rank.describe_failure(error, ranks.rank))


def _cause(error: Exception, store: dist.Store, ranks: Ranks, memory_advice: str) -> tuple[int, str]:
    """The exit status and message for an error. A lost connection is reported as the death of the peer."""
    text = str(error) if isinstance(error, RuntimeError) else ""
    unreachable = UNREACHABLE_PEER.search(text)
    if unreachable or LOST_PEER.search(text):
        try:
            dead = sorted(set(range(ranks.world)) - set(gather_stacks(store, ranks.world)))
        except dist.DistError:
            dead = [] if rendezvous.torchrun_hosts_store() else [0]
        if dead:
            hint = f"If the launcher says it was killed, memory may have run out. {memory_advice}"
            return 1, f"error: {format_ranks(dead)} died. {hint}".rstrip()
    if unreachable:
        return 1, (
            f"error: rank {ranks.rank} cannot connect to another rank at {unreachable[1]}. Set GLOO_SOCKET_IFNAME to "
            "an interface on which the nodes reach each other, on any port."
        )
    return rank.describe_failure(error, ranks.rank, memory_advice)


def _fail(store: dist.Store, ranks: Ranks, status: int, message: str) -> NoReturn:
    try:
        if store.add("failures", 1) == 1:
            print(message, file=sys.stderr, flush=True)
            store.set("status", str(status))
        # Blocks until the first failure is printed, since a launcher kills all ranks as soon as one exits.
        status = int(store.get("status"))
    except dist.DistError:
        print(message, file=sys.stderr, flush=True)
    _exit(store, ranks, status)


def _exit(store: dist.Store, ranks: Ranks, status: int) -> NoReturn:
    """Exits without the interpreter's clean-up, which would wait for collectives that can never finish."""
    with suppress(OSError):
        sys.stdout.flush()
    if rendezvous.hosts_store(ranks):
        with suppress(dist.DistError):
            rendezvous.wait_for_latecomers(store, ranks)
        time.sleep(2 * POLL_SECONDS)  # Lets the other ranks read the exit status from the store.
    os._exit(status)
