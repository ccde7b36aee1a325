"""Detects a rank that has waited too long in a collective, and finds which rank is hung.

NCCL's own timeout does not name the hung rank, so a thread on each rank reports its stack when asked through a store.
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

import torch
import torch.distributed as dist

from megalm.launch.environment import Ranks

POLL_SECONDS = 1.0
REPLY_SECONDS = 5.0
CLOSE_LOOK_SECONDS = 2.0  # Longer than the decoding steps between two of the host's reads.
MAX_STACKS_SHOWN = 3
# GPU collectives are asynchronous, so a waiting rank blocks in its next host-device synchronisation.
# NCCL has neither a timeout nor a record for a collective in a CUDA graph, so a rank stuck in a replay is waiting too.
SYNC_CALL = re.compile(r"\.(wait|tolist|item|cpu|synchronize|replay)\(\)")
TORCH_DISTRIBUTED = os.path.dirname(dist.__file__)


def node_name() -> str:
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def format_ranks(ranks: list[int]) -> str:
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return f"rank{'s' if len(ranks) > 1 else ''} {', '.join(map(str, ranks[:8]))}{more}"


class Watchdog:
    """Tracks one rank's progress. A background thread calls `reply_if_asked` and `stalled` every POLL_SECONDS."""

    def __init__(self, store: dist.Store, ranks: Ranks, timeout: timedelta) -> None:
        self.store = store
        self.ranks = ranks
        self.timeout = timeout.total_seconds()
        self.collectives = -1
        self.last_check = self.last_progress = time.monotonic()

    def run(self, fail: Callable[[str], None]) -> None:
        """Polls until this rank stalls, then calls `fail` with the report."""
        while not self.stalled():
            time.sleep(POLL_SECONDS)
            self.reply_if_asked()
        fail(self.report())

    def reply_if_asked(self) -> None:
        if self.store.check(["stacks requested"]):
            waiting, stack = _wait_state()
            reply = {"node": node_name(), "waiting": waiting, "stack": stack}
            self.store.set(f"stack/{self.ranks.rank}", json.dumps(reply))

    def stalled(self) -> bool:
        now = time.monotonic()
        if now - self.last_check >= min(10, self.timeout / 10):
            # This timer fires only if a call that holds the GIL starves the watchdog thread.
            faulthandler.dump_traceback_later(self.timeout + CLOSE_LOOK_SECONDS + 2 * POLL_SECONDS, file=2)
            collectives = _collectives_issued()
            overdue = now - self.last_progress >= self.timeout
            if collectives != self.collectives or not _wait_state()[0] or (overdue and _main_thread_moves()):
                self.last_progress = now
            self.collectives = collectives
            self.last_check = now
        return self.last_check - self.last_progress >= self.timeout

    def report(self) -> str:
        self.store.set("stacks requested", "")
        self.reply_if_asked()
        answers = gather_stacks(self.store, self.ranks.world)
        silent = [rank for rank in range(self.ranks.world) if rank not in answers]
        busy = [rank for rank, answer in answers.items() if not answer["waiting"]]
        lines = [f"error: rank {self.ranks.rank} waited {self.timeout / 60:g} minutes (--distributed-timeout-minutes)."]
        if silent:
            lines.append(f"No answer from {format_ranks(silent)}: dead, frozen, or in a call that blocks every thread.")
        elif not busy:
            lines.append("Every rank is waiting, so a GPU or the network has failed, or their collectives differ.")
        by_stack: dict[str, list[int]] = {}
        for rank in busy or ([] if silent else answers):
            by_stack.setdefault(answers[rank]["stack"], []).append(rank)
        for stack, ranks in sorted(by_stack.items(), key=lambda item: len(item[1]))[:MAX_STACKS_SHOWN]:
            state = "Hung" if busy else "Waiting"
            lines.append(f"{state}: {format_ranks(ranks)} ({answers[ranks[0]]['node']}), at\n{stack}")
        return "\n".join(lines)


def gather_stacks(store: dist.Store, world: int) -> dict[int, dict[str, Any]]:
    """Asks every rank's watchdog for its node, its stack and whether it is waiting. Omits ranks that do not reply."""
    store.set("stacks requested", "")
    keys = [f"stack/{rank}" for rank in range(world)]
    deadline = time.monotonic() + REPLY_SECONDS
    while not store.check(keys) and time.monotonic() < deadline:
        time.sleep(0.1)
    return {rank: json.loads(store.get(key)) for rank, key in enumerate(keys) if store.check([key])}


def _collectives_issued() -> int:
    groups: list[Any] = list(dist.distributed_c10d._world.pg_map)  # torch has no public count.
    return sum(group._get_sequence_number_for_group() for group in groups)


def _wait_state() -> tuple[bool, str]:
    """Whether this rank is waiting for another, and its main thread's stack."""
    stacks = {thread: traceback.extract_stack(frame) for thread, frame in sys._current_frames().items()}
    main = stacks[threading.main_thread().ident or 0]
    # On a GPU the backward pass, with its collectives, runs in a thread of torch's. The collectives of megalm's own
    # threads hold the rank up only while the main thread waits for a thread.
    if main[-1].filename != threading.__file__:
        ours = {thread.ident for thread in threading.enumerate() if thread.name.startswith("megalm-")}
        stacks = {thread: stack for thread, stack in stacks.items() if thread not in ours}
    in_collective = any(stack[-1].filename.startswith(TORCH_DISTRIBUTED) for stack in stacks.values())
    waiting = in_collective or bool(SYNC_CALL.search(main[-1].line or "")) or _nccl_is_waiting()
    return waiting, "".join(main.format()).rstrip()


def _main_thread_moves() -> bool:
    """Watches the main thread closely. Under CUDA graphs it issues no collective, and is nearly always in a sync."""

    def place() -> tuple[object, int]:
        frame = sys._current_frames()[threading.main_thread().ident or 0]
        return frame.f_code, frame.f_lasti

    first, deadline = place(), time.monotonic() + CLOSE_LOOK_SECONDS
    while time.monotonic() < deadline:
        time.sleep(0.0002)
        if place() != first:
            return True
    return False


def _nccl_is_waiting() -> bool:
    """Whether the GPU is stuck behind a collective. The host then blocks in whichever launch fills the GPU's queue."""
    dump = getattr(torch._C._distributed_c10d, "_dump_nccl_trace_json", None)  # Only builds with NCCL have it.
    return dump is not None and has_unfinished_collective(json.loads(dump()))


def has_unfinished_collective(trace: dict[str, Any]) -> bool:
    """Whether any group's newest entry in torch's flight recorder is unfinished.

    Older entries cannot tell: those for the parts of a coalesced operation are never retired.
    """
    newest = {entry["pg_id"]: entry for entry in trace.get("entries", ())}
    return not all(entry["retired"] for entry in newest.values())
