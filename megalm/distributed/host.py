"""Collectives between the ranks' hosts, which never wait for the device.

They go up and down a binary tree over gloo. A rank so has three peers however large the job, and a collective takes
2 log2(N) hops where gloo's ring would take 2N.
"""

import json
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from megalm.distributed.collectives import all_reduce_numbers
from megalm.distributed.mesh import Group, Mesh
from megalm.errors import UserError

T = TypeVar("T")
HEARTBEAT_SECONDS = 1.0


def host_all_reduce(values: Any, host: Group, largest: bool = False) -> np.ndarray:
    """All-reduces numbers by sum or by maximum. Every rank gets the same bits."""
    array = np.array(values, dtype=np.float64, order="C")
    combine = np.maximum if largest else np.add
    for child in _children(host):
        combine(array, _receive(np.zeros_like(array), host, child), out=array)
    if host.rank:
        _send(array, host, _parent(host))
        _receive(array, host, _parent(host))
    for child in _children(host):
        _send(array, host, child)
    return array


def host_barrier(host: Group) -> None:
    host_all_reduce([0], host)


def on_all_ranks(host: Group, work: Callable[[], Any], first_only: bool = False) -> list[Any]:
    """Calls `work` on every rank, and all-gathers the results as JSON. If any raises a UserError, all ranks raise it.

    With `first_only` the results are gathered on rank 0 alone, and the other ranks get an empty list.
    """
    try:
        reports = [{"rank": host.rank, "result": json.loads(json.dumps(work()))}]
    except UserError as error:
        reports = [{"rank": host.rank, "error": str(error)}]
    for child in _children(host):
        reports += _receive_json(host, child)
    if host.rank:
        _send_json(reports, host, _parent(host))
        reports = _receive_json(host, _parent(host))
    reports.sort(key=lambda report: report["rank"])
    failures = [report for report in reports if "error" in report]
    for child in _children(host):
        _send_json(failures[:1] if failures or first_only else reports, host, child)
    if failures:
        raise UserError(failures[0]["error"])
    return [report["result"] for report in reports]


def on_rank_zero(host: Group, work: Callable[[], Any]) -> Any:
    """Calls `work` on rank 0 only. Every rank gets its result, or raises its UserError."""
    return on_all_ranks(host, lambda: work() if host.rank == 0 else None)[0]


def wait_for_rank_zero(host: Group, work: Callable[[], Any]) -> Any:
    """`on_rank_zero` for work that may outlast the collectives' timeout, such as waiting for a person.

    The other ranks get a heartbeat from a thread, since only the main thread can read a terminal and catch Ctrl-C.
    """
    done = threading.Event()

    def heartbeats() -> None:
        while not host_all_reduce([host.rank == 0 and done.wait(HEARTBEAT_SECONDS)], host)[0]:
            pass

    def work_with_heartbeats() -> Any:
        with ThreadPoolExecutor(1, "megalm-heartbeat") as thread:
            beating = thread.submit(heartbeats)
            try:
                return work()
            finally:
                done.set()
                beating.result()

    if host.rank:
        heartbeats()
    return on_rank_zero(host, work_with_heartbeats)


def raise_on_all_ranks(mesh: Mesh, work: Callable[[], None], kind: type[UserError] = UserError) -> None:
    """`on_all_ranks` for work inside a step. The ranks use the hosts' network only to pass on a UserError."""
    failure = None
    try:
        work()
    except UserError as error:
        failure = str(error)
    if all_reduce_numbers([failure is not None], mesh)[0]:
        raise kind(next(filter(None, on_all_ranks(mesh.host, lambda: failure))))


class HostThread:
    """Runs host collectives in the background. All ranks must create it, and submit its work, in the same order."""

    def __init__(self, host: Group, name: str) -> None:
        self._host = replace(host, tag=next(host.unused_tags))
        self._thread = ThreadPoolExecutor(1, f"megalm-{name}")

    def submit(self, work: Callable[[Group], T]) -> Future[T]:
        """Calls `work` with a host group whose messages cannot be mistaken for another thread's."""
        return self._thread.submit(work, self._host)

    def close(self) -> None:
        """Finishes the work, which other ranks may wait for. A failing rank does not: they may never join in."""
        self._thread.shutdown(wait=sys.exception() is None)


def _parent(host: Group) -> int:
    return (host.rank - 1) // 2


def _children(host: Group) -> range:
    return range(host.size)[2 * host.rank + 1 : 2 * host.rank + 3]


def _send(array: np.ndarray, host: Group, peer: int) -> None:
    dist.send(torch.from_numpy(array), host.ranks[peer], host.handle, host.tag)


def _receive(out: np.ndarray, host: Group, peer: int) -> np.ndarray:
    dist.recv(torch.from_numpy(out), host.ranks[peer], host.handle, host.tag)
    return out


def _send_json(value: Any, host: Group, peer: int) -> None:
    data = np.frombuffer(bytearray(json.dumps(value).encode()), np.uint8)
    _send(np.array([len(data)], np.int64), host, peer)
    _send(data, host, peer)


def _receive_json(host: Group, peer: int) -> Any:
    (size,) = _receive(np.zeros(1, np.int64), host, peer)
    return json.loads(_receive(np.zeros(size, np.uint8), host, peer).tobytes())
