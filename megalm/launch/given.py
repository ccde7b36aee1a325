"""Ranks that torchrun, deepspeed, accelerate or srun started.

They agree through their rendezvous store on who failed first. That rank shows the cause, and the others leave in
silence, even from inside a collective: not every launcher ends them.
"""

import os
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from datetime import timedelta
from typing import Any, NoReturn

import torch.distributed as dist

from megalm.errors import UserError
from megalm.launch import rank
from megalm.launch.environment import ON_LOOPBACK, Ranks, exported, meeting_point
from megalm.launch.job import STOP_SIGNALS, Job

POLL_SECONDS = 1.0
LOCAL_ADDRESSES = ("127.0.0.1", "localhost")


def run(job: Job, ranks: Ranks) -> int:
    store: Any = _connect(ranks, job.timeout)  # torch's type stubs lack `clone`.
    # Each use has its own connection, since one that is waiting for a key blocks its other users.
    done = threading.Event()
    watcher = threading.Thread(target=_leave_on_failure, args=(store.clone(), ranks, done), daemon=True)
    watcher.start()
    local = ON_LOOPBACK if meeting_point()[0] in LOCAL_ADDRESSES else {}
    try:
        with exported({name: os.environ.get(name, value) for name, value in local.items()}):
            rank.run(job, ranks, store.clone())
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        done.set()
        rank.finish(job)
    except KeyboardInterrupt:
        _fail(store, ranks, 130, "interrupted")
    except Exception as error:
        _fail(store, ranks, *rank.explain(error, ranks.rank))
    watcher.join()
    return 0


def refuse(error: UserError, ranks: Ranks) -> None:
    """Ends all ranks over an error from before they met. Returns if they cannot be reached."""
    with suppress(UserError):
        _fail(_connect(ranks, timedelta(minutes=1)), ranks, *rank.explain(error, ranks.rank))


def _connect(ranks: Ranks, timeout: timedelta) -> dist.Store:
    address, port = meeting_point()
    try:
        # Left to itself the store listens on every interface, whatever address it is given.
        private = _hosts_store(ranks) and address in LOCAL_ADDRESSES
        listener = socket.create_server((address, port)).detach() if private else None
        store = dist.TCPStore(address, port, ranks.world, _hosts_store(ranks), timeout, master_listen_fd=listener)
    except (OSError, dist.DistError) as error:
        raise UserError(
            f"rank {ranks.rank} could not meet the others at {address}:{port} ({str(error).splitlines()[0]}). "
            "Check that every rank started, and that MASTER_ADDR is rank 0's machine and MASTER_PORT is free."
        ) from None
    # torchrun's store outlives a restart of its workers.
    return dist.PrefixStore(f"megalm/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


def _hosts_store(ranks: Ranks) -> bool:
    return ranks.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"


def _fail(store: dist.Store, ranks: Ranks, status: int, message: str) -> NoReturn:
    try:
        if store.add("failures", 1) == 1:
            print(message, file=sys.stderr, flush=True)
            store.set("status", str(status))
        # Blocks until the cause is shown: a launcher kills the other ranks as soon as one has left.
        status = int(store.get("status"))
    except dist.DistError:
        print(message, file=sys.stderr, flush=True)
    _leave(ranks, status)


def _leave_on_failure(store: dist.Store, ranks: Ranks, done: threading.Event) -> None:
    with suppress(dist.DistError):  # The store can go first, with torchrun, while the ranks are still saving.
        while not done.wait(POLL_SECONDS):
            if store.check(["status"]):
                _leave(ranks, int(store.get("status")))


def _leave(ranks: Ranks, status: int) -> NoReturn:
    """Skips the interpreter's clean-up, which would wait for collectives that can never finish."""
    with suppress(OSError):
        sys.stdout.flush()
    if _hosts_store(ranks):
        time.sleep(2 * POLL_SECONDS)  # The others have yet to read why.
    os._exit(status)
