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

from megalm.distributed.layout import AXES, Layout
from megalm.distributed.sharding import TPRank


class Stopwatch:
    """Times named spans, with CUDA events on a GPU so that the host never waits for the device."""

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
        """The seconds under each name since the last reading. This call does wait for the device."""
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
    rank: int = 0  # This process's index in `ranks`.
    handle: dist.ProcessGroup | None = None  # None for a group of one rank.
    stopwatch: Stopwatch = field(default_factory=lambda: Stopwatch(torch.device("cpu")))

    @property
    def size(self) -> int:
        return len(self.ranks)


@dataclass(frozen=True)
class Mesh:
    """A rank's process groups. A group along some axes is named after them, as `tp` and `dp_cp` are."""

    layout: Layout
    device: torch.device
    stopwatch: Stopwatch
    world: Group
    host: Group  # All ranks over gloo, for decisions that must not wait for the device.
    tp: Group
    cp: Group
    dp: Group
    pp: Group
    dp_cp: Group  # The ranks that hold the same parameters.
    embedding: Group  # The first and the last pipeline stage, which share a tied embedding.
    tp_copies: dict[int, Group]  # The consecutive TP ranks that hold copies of one slice, by the number of copies.

    @property
    def tp_rank(self) -> TPRank:
        return TPRank(self.tp.rank, self.tp.size, self.layout.sequence_parallel)

    def group(self, *axes: str) -> Group:
        """The ranks that differ from this one only along these axes."""
        group: Group = getattr(self, "_".join(sorted(axes, key=AXES.index, reverse=True)))
        return group


def build_mesh(layout: Layout, device: torch.device, kv_heads: int, timeout: timedelta | None = None) -> Mesh:
    """Creates the process groups. All ranks must call this together."""
    rank = dist.get_rank() if layout.world > 1 else 0
    stopwatch = Stopwatch(device)
    handles: dict[tuple[tuple[int, ...], str | None], dist.ProcessGroup] = {}

    def own_group(partition: list[tuple[int, ...]], backend: str | None = None) -> Group:
        for ranks in partition:
            if len(ranks) > 1 and (ranks, backend) not in handles:
                handles[ranks, backend] = dist.new_group(list(ranks), timeout=timeout, backend=backend)
        ranks = next((ranks for ranks in partition if rank in ranks), (rank,))
        return Group(ranks, ranks.index(rank), handles.get((ranks, backend)), stopwatch)

    everyone = tuple(range(layout.world))
    kv_copies = max(1, layout.tp // kv_heads)
    tp = own_group(layout.groups("tp"))
    return Mesh(
        layout=layout,
        device=device,
        stopwatch=stopwatch,
        world=own_group([everyone]),
        host=own_group([everyone], "gloo"),
        tp=tp,
        cp=own_group(layout.groups("cp")),
        dp=own_group(layout.groups("dp")),
        pp=own_group(layout.groups("pp")),
        dp_cp=own_group(layout.groups("cp", "dp")),
        embedding=own_group([tuple(sorted({ranks[0], ranks[-1]})) for ranks in layout.groups("pp")]),
        tp_copies={kv_copies: own_group([everyone[at : at + kv_copies] for at in everyone[::kv_copies]]), tp.size: tp},
    )
