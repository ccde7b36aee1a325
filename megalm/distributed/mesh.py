"""The process groups of one rank, and the timer of its waits for them."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from megalm.distributed.layout import Layout
from megalm.distributed.sharding import TPRank


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self.on_gpu = device.type == "cuda"
        self.running = False  # Only logged steps are timed.
        self._spans: list[tuple[str, Any, Any]] = []

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        if not self.running:
            yield
            return
        start = self._now()
        yield
        self._spans.append((name, start, self._now()))

    def read(self) -> dict[str, float]:
        """The seconds under each name since the last reading. This does wait for the device."""
        seconds: dict[str, float] = defaultdict(float)
        if self.on_gpu:
            torch.cuda.synchronize()
        for name, start, end in self._spans:
            seconds[name] += start.elapsed_time(end) / 1000 if self.on_gpu else end - start
        self._spans.clear()
        return seconds

    def _now(self) -> Any:
        if not self.on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event


@dataclass(frozen=True)
class Group:
    ranks: tuple[int, ...] = (0,)
    rank: int = 0  # This rank's place in `ranks`.
    handle: dist.ProcessGroup | None = None  # None for a group of one.
    stopwatch: Stopwatch = field(default_factory=lambda: Stopwatch(torch.device("cpu")))

    @property
    def size(self) -> int:
        return len(self.ranks)


@dataclass(frozen=True)
class Mesh:
    layout: Layout
    device: torch.device
    stopwatch: Stopwatch
    world: Group
    host: Group  # All ranks over gloo, for decisions that must not wait for the device.
    tp: Group
    cp: Group
    dp: Group
    pp: Group
    dp_cp: Group  # DP x CP: the ranks that hold the same parameters.
    embedding: Group  # The first and last stage, which share a tied embedding.
    copies: dict[int, Group]  # Runs of so many consecutive TP ranks.

    @property
    def tp_rank(self) -> TPRank:
        return TPRank(self.tp.rank, self.tp.size, self.layout.sequence_parallel)


def build_mesh(layout: Layout, device: torch.device, kv_heads: int, timeout: timedelta | None = None) -> Mesh:
    """Every rank must call this together. One process needs no torch.distributed."""
    me = dist.get_rank() if layout.world > 1 else 0
    stopwatch = Stopwatch(device)
    made: dict[tuple[tuple[int, ...], str | None], dist.ProcessGroup] = {}

    def mine(partition: list[tuple[int, ...]], backend: str | None = None) -> Group:
        for ranks in partition:
            if len(ranks) > 1 and (ranks, backend) not in made:
                made[ranks, backend] = dist.new_group(list(ranks), timeout=timeout, backend=backend)
        ranks = next((ranks for ranks in partition if me in ranks), (me,))
        return Group(ranks, ranks.index(me), made.get((ranks, backend)), stopwatch)

    everyone, copies = [tuple(range(layout.world))], max(1, layout.tp // kv_heads)
    tp = mine(layout.groups("tp"))
    return Mesh(
        layout=layout,
        device=device,
        stopwatch=stopwatch,
        world=mine(everyone),
        host=mine(everyone, "gloo"),
        tp=tp,
        cp=mine(layout.groups("cp")),
        dp=mine(layout.groups("dp")),
        pp=mine(layout.groups("pp")),
        dp_cp=mine(layout.groups("cp", "dp")),
        embedding=mine([tuple(sorted({ranks[0], ranks[-1]})) for ranks in layout.groups("pp")]),
        copies={copies: mine([everyone[0][at : at + copies] for at in range(0, layout.world, copies)]), tp.size: tp},
    )
