"""The rendezvous of an external launcher's ranks in a TCPStore. A slow rank is awaited while it sends heartbeats."""

import json
import os
import resource
import socket
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta

import torch.distributed as dist

from megalm.errors import UserError
from megalm.launch.environment import Ranks, rendezvous_address
from megalm.launch.network import address_towards
from megalm.launch.watchdog import format_ranks, node_name

LOCAL_ADDRESSES = ("127.0.0.1", "localhost")
CONNECT_TIMEOUT = timedelta(seconds=15)  # The time-out of one attempt to connect.
STORE_TIMEOUT = timedelta(minutes=5)  # The time-out of each request, once connected.


def hosts_store(ranks: Ranks) -> bool:
    return ranks.rank == 0 and not torchrun_hosts_store()


def torchrun_hosts_store() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def connect(ranks: Ranks) -> dist.Store:
    """Hosts the store or connects to it. Raises OSError or DistError at once on failure, without retrying."""
    address, port = rendezvous_address()
    hosting = hosts_store(ranks)
    listener = None
    if hosting:
        _raise_open_file_limit()
    if not hosting:
        socket.create_connection((address, port), timeout=5).close()  # torch would retry, and log each attempt.
    elif address in LOCAL_ADDRESSES:  # TCPStore's own socket would listen on every interface.
        listener = socket.create_server((address, port)).detach()
    store = dist.TCPStore(
        address, port, ranks.world, hosting, CONNECT_TIMEOUT, wait_for_workers=False, master_listen_fd=listener
    )
    store.set_timeout(STORE_TIMEOUT)
    # torchrun's store outlives a restart of its workers, so each restart gets its own key prefix.
    return dist.PrefixStore(f"megalm/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


def _raise_open_file_limit() -> None:
    """The store holds three sockets for each rank, so the usual soft limit of 1,024 files would end near 300 ranks."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # macOS refuses its own hard limit, which is infinite.
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def unreachable(ranks: Ranks, cause: object) -> UserError:
    address, port = rendezvous_address()
    return UserError(
        f"rank {ranks.rank} could not meet the others at {address}:{port} ({str(cause).splitlines()[0]}). "
        "Check that every rank started, and that MASTER_ADDR is rank 0's machine and MASTER_PORT is free."
    )


def send_heartbeat(store: dist.Store, ranks: Ranks) -> None:
    store.add(f"heartbeat/{ranks.rank}", 1)


def wait_for_latecomers(store: dist.Store, ranks: Ranks) -> None:
    """Keeps the store up until every rank has connected. A late rank would otherwise wait on for it to start."""
    keys = [f"heartbeat/{rank}" for rank in range(ranks.world)]
    deadline = time.monotonic() + 60
    while not store.check(keys) and time.monotonic() < deadline:
        time.sleep(0.2)


def join(store: dist.Store, ranks: Ranks, timeout: timedelta, tp: int) -> str | None:
    """Waits until every rank has joined. Returns the address at which other nodes reach this rank, if there are any."""
    master, port = rendezvous_address()
    own_address = address_towards(master, port)
    store.set(f"node/{ranks.rank}", json.dumps([node_name(), own_address]))
    if ranks.rank == 0:
        _admit(store, ranks.world, timeout, tp)
    _wait_for(store, {0: "joined"}, timeout)
    # On the master's own node its name may be loopback. The route to another node then shows the interface.
    other_address = store.get("joined").decode()
    return own_address or (address_towards(other_address, port) if other_address else None)


def _admit(store: dist.Store, world: int, timeout: timedelta, tp: int) -> None:
    """Rank 0 waits for all ranks, warns if a TP group spans nodes, and publishes an address that is not loopback."""
    keys = {rank: f"node/{rank}" for rank in range(world)}
    _wait_for(store, keys, timeout)
    nodes, addresses = zip(*(json.loads(store.get(key)) for key in keys.values()), strict=True)
    if warning := cross_node_tp_warning(nodes, tp):
        print(warning, file=sys.stderr, flush=True)
    store.set("joined", next(filter(None, addresses), ""))


def cross_node_tp_warning(nodes: Sequence[str], tp: int) -> str | None:
    """A warning if any TP group, which is `tp` consecutive ranks, spans nodes. `nodes` names each rank's node."""
    for first in range(0, len(nodes), tp):
        if len(spanned := dict.fromkeys(nodes[first : first + tp])) > 1:
            return (
                f"warning: the --tp group of ranks {first} to {first + tp - 1} spans the nodes {', '.join(spanned)}, "
                f"so every layer waits for the network. Give each node consecutive ranks, a multiple of {tp}, or "
                "lower --tp and raise --pp."
            )
    return None


def _wait_for(store: dist.Store, keys: dict[int, str], timeout: timedelta) -> None:
    """Waits until each rank in `keys` has set its key. The timeout counts from that rank's last heartbeat."""
    heartbeats: dict[int, tuple[int, float]] = {}  # Each rank's count, and when it last changed.
    while keys := {rank: key for rank, key in keys.items() if not store.check([key])}:
        now = time.monotonic()
        for rank in keys:
            count = store.add(f"heartbeat/{rank}", 0)
            if rank not in heartbeats or heartbeats[rank][0] != count:
                heartbeats[rank] = (count, now)
        if silent := [rank for rank in keys if now - heartbeats[rank][1] > timeout.total_seconds()]:
            raise UserError(
                f"{format_ranks(silent)} did not start, or died while preparing: there was no sign of life for "
                f"{timeout.total_seconds() / 60:g} minutes (--distributed-timeout-minutes)."
            )
        time.sleep(0.2)
