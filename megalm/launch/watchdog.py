"""Notices that a rank has waited too long for the others, and finds out which of them is not coming.

NCCL's own time-out aborts the ranks that wait, and names none. So a thread on each rank watches, and takes part in a
roll call.
"""

import faulthandler
import json
import os
import re
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

POLL_SECONDS, ANSWER_SECONDS, MOST_STACKS = 1.0, 5.0, 3
# On a GPU a collective returns at once, and the wait shows where the host next reads from the device.
WAITS = re.compile(r"\.(wait|tolist|item|cpu|synchronize)\(\)")
DISTRIBUTED = os.path.dirname(dist.__file__)


def node_name() -> str:
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def named(ranks: list[int]) -> str:
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:8]))}{more}"


class Watchdog:
    """For a thread beside the main one, which calls the methods every POLL_SECONDS."""

    def __init__(self, store: dist.Store, rank: int, world: int, timeout: timedelta) -> None:
        self.store, self.rank, self.world, self.limit = store, rank, world, timeout.total_seconds()
        self.issued, self.looked, self.moved = -1, time.monotonic(), time.monotonic()

    def keep(self, fail: Callable[[str], None]) -> None:
        """The whole life of such a thread, where it has nothing else to do."""
        while not self.stalled():
            time.sleep(POLL_SECONDS)
            self.answer()
        fail(self.report())

    def answer(self) -> None:
        if self.store.check(["roll call"]):
            waiting, stack = _whereabouts()
            self.store.set(f"answer/{self.rank}", json.dumps({"node": node_name(), "waiting": waiting, "stack": stack}))

    def stalled(self) -> bool:
        now = time.monotonic()
        if now - self.looked >= min(10, self.limit / 10):
            # Goes off only if this thread is starved, by a call that keeps the interpreter's lock.
            faulthandler.dump_traceback_later(self.limit + 2 * POLL_SECONDS, file=2)
            before, self.issued, self.looked = self.issued, _collectives_issued(), now
            if self.issued != before or not _whereabouts()[0]:
                self.moved = now
        return self.looked - self.moved >= self.limit

    def close(self) -> None:
        faulthandler.cancel_dump_traceback_later()

    def report(self) -> str:
        self.store.set("roll call", "")
        self.answer()
        answers = roll_call(self.store, self.world)
        silent = [rank for rank in range(self.world) if rank not in answers]
        busy = [rank for rank, answer in answers.items() if not answer["waiting"]]
        lines = [f"error: rank {self.rank} waited {self.limit / 60:g} minutes (--distributed-timeout-minutes)."]
        if silent:
            lines.append(f"No answer from {named(silent)}: dead, frozen, or in a call that blocks every thread.")
        elif not busy:
            lines.append("Every rank is waiting, so the network has failed or their collectives do not match.")
        places: dict[str, list[int]] = {}
        for rank in busy or ([] if silent else answers):
            places.setdefault(answers[rank]["stack"], []).append(rank)
        for stack, ranks in sorted(places.items(), key=lambda place: len(place[1]))[:MOST_STACKS]:
            lines.append(f"{'Hung' if busy else 'Waiting'}: {named(ranks)} ({answers[ranks[0]]['node']}), at\n{stack}")
        return "\n".join(lines)


def roll_call(store: dist.Store, world: int) -> dict[int, dict[str, Any]]:
    """Where each rank that answers is."""
    store.set("roll call", "")
    keys, deadline = [f"answer/{rank}" for rank in range(world)], time.monotonic() + ANSWER_SECONDS
    while not store.check(keys) and time.monotonic() < deadline:
        time.sleep(0.1)
    return {rank: json.loads(store.get(key)) for rank, key in enumerate(keys) if store.check([key])}


def _collectives_issued() -> int:
    groups: list[Any] = list(dist.distributed_c10d._world.pg_map)  # torch has no public count.
    return sum(group._get_sequence_number_for_group() for group in groups)


def _whereabouts() -> tuple[bool, str]:
    """Whether this rank is waiting for another, and its main thread's stack."""
    stacks = {thread: traceback.extract_stack(frame) for thread, frame in sys._current_frames().items()}
    main = stacks[threading.main_thread().ident or 0]
    # On a GPU the backward pass, with its collectives, has a thread of its own.
    inside = any(stack[-1].filename.startswith(DISTRIBUTED) for stack in stacks.values())
    return inside or bool(WAITS.search(main[-1].line or "")), "".join(main.format()).rstrip()
