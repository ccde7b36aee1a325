"""How ranks that a launcher started find each other's store, and wait for a slow one for as long as it is alive."""

import os
import socket
import sys
import time
from collections.abc import Sequence
from datetime import timedelta

import torch.distributed as dist

from megalm.errors import UserError
from megalm.launch.environment import Ranks, rendezvous_address
from megalm.launch.watchdog import named, node_name

LOCAL_ADDRESSES = ("127.0.0.1", "localhost")
CONNECT_TIMEOUT = timedelta(seconds=15)  # For one attempt.
STORE_TIMEOUT = timedelta(minutes=5)  # For an answer from a store that is known to be there.


def hosts_store(ranks: Ranks) -> bool:
    return ranks.rank == 0 and not store_is_torchruns()


def store_is_torchruns() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def connect(ranks: Ranks) -> dist.Store:
    """Raises OSError or DistError at once if the store is not there, or cannot be made."""
    address, port = rendezvous_address()
    hosting, listener = hosts_store(ranks), None
    if not hosting:
        socket.create_connection((address, port), timeout=5).close()  # torch would retry, and log each attempt.
    elif address in LOCAL_ADDRESSES:  # Left to itself the store listens on every interface, whatever its address.
        listener = socket.create_server((address, port)).detach()
    store = dist.TCPStore(
        address, port, ranks.world, hosting, CONNECT_TIMEOUT, wait_for_workers=False, master_listen_fd=listener
    )
    store.set_timeout(STORE_TIMEOUT)
    # torchrun's store outlives a restart of its workers.
    return dist.PrefixStore(f"megalm/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


def unreachable(ranks: Ranks, cause: object) -> UserError:
    address, port = rendezvous_address()
    return UserError(
        f"rank {ranks.rank} could not meet the others at {address}:{port} ({str(cause).splitlines()[0]}). "
        "Check that every rank started, and that MASTER_ADDR is rank 0's machine and MASTER_PORT is free."
    )


def show_life(store: dist.Store, ranks: Ranks) -> None:
    store.add(f"pulse/{ranks.rank}", 1)


def wait_for_latecomers(store: dist.Store, ranks: Ranks) -> None:
    """Before the store goes: a rank that has not reached it yet would take its absence for a slow start."""
    keys, deadline = [f"pulse/{rank}" for rank in range(ranks.world)], time.monotonic() + 60
    while not store.check(keys) and time.monotonic() < deadline:
        time.sleep(0.2)


def meet(store: dist.Store, ranks: Ranks, timeout: timedelta, tp: int) -> None:
    """Returns when every rank has called this."""
    store.set(f"node/{ranks.rank}", node_name())
    if ranks.rank:
        _wait_for(store, {0: "met"}, timeout)
        return
    keys = {rank: f"node/{rank}" for rank in range(ranks.world)}
    _wait_for(store, keys, timeout)
    if warning := straddling([store.get(key).decode() for key in keys.values()], tp):
        print(warning, file=sys.stderr, flush=True)
    store.set("met", "")


def straddling(nodes: Sequence[str], tp: int) -> str | None:
    """A warning if a TP group, which is a run of consecutive ranks, is on several nodes."""
    for first in range(0, len(nodes), tp):
        if len(spanned := dict.fromkeys(nodes[first : first + tp])) > 1:
            return (
                f"warning: the --tp group of ranks {first} to {first + tp - 1} spans the nodes {', '.join(spanned)}, "
                f"so every layer waits for the network. Give each node consecutive ranks, a multiple of {tp}, or "
                "lower --tp and raise --pp."
            )
    return None


def _wait_for(store: dist.Store, keys: dict[int, str], timeout: timedelta) -> None:
    """Waits for a key from each of these ranks. The time-out counts from a rank's last sign of life."""
    pulses: dict[int, tuple[int, float]] = {}
    while keys := {rank: key for rank, key in keys.items() if not store.check([key])}:
        now = time.monotonic()
        for rank in keys:
            count = store.add(f"pulse/{rank}", 0)
            if rank not in pulses or pulses[rank][0] != count:
                pulses[rank] = (count, now)
        if silent := [rank for rank in keys if now - pulses[rank][1] > timeout.total_seconds()]:
            raise UserError(
                f"{named(silent)} did not start, or died while preparing: there was no sign of life for "
                f"{timeout.total_seconds() / 60:g} minutes (--distributed-timeout-minutes)."
            )
        time.sleep(0.2)
