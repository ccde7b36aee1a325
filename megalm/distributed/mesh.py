"""The process groups of one rank, and the timer of its waits for them."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import timedelta
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.distributed_c10d import _resolve_process_group

from megalm.distributed.layout import AXES, Layout, counterparts, neighbours
from megalm.distributed.sharding import EDP, EPRank, TPRank

# A pipeline receive is posted early, and its kernel then holds this many multiprocessors until the data arrives.
PIPELINE_CTAS = 4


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
    role: str = ""  # What the group is for. Profiles and NCCL's errors show it.
    tag: int = 0  # Each thread that uses a host group marks its messages with a tag of its own.
    unused_tags: Iterator[int] = field(default_factory=lambda: count(1), compare=False)

    @property
    def size(self) -> int:
        return len(self.ranks)


class ZeroGroups(NamedTuple):
    """The ranks that hold a parameter, as ZeRO divides them. A gradient is summed over `shards`, then `replicas`."""

    shards: Group  # The ranks that the parameter is sharded over.
    replicas: Group  # The ranks that hold the same shard, one in each ZeRO group.
    holders: Group  # `shards` with their TP ranks, which hold the whole matrix. Muon shares out its work among them.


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
    ulysses: Group  # The neighbouring CP ranks that split the heads around attention. Without a ring it is `cp`.
    ring: Group  # The CP ranks that pass keys and values round, one from each Ulysses group.
    dp: Group
    pp: Group
    dp_cp: Group  # The ranks that hold the same parameters.
    ep: Group
    edp: Group  # The ranks that hold the same experts. Without EP, experts are reduced like any other parameter.
    zero: ZeroGroups  # Without hybrid sharding, its `shards` are `dp_cp`, and `replicas` is this rank alone.
    expert_zero: ZeroGroups  # The same for `edp`.
    embedding: Group  # The first and the last pipeline stage, which share a tied embedding.
    tp_copies: dict[int, Group]  # The consecutive TP ranks that hold copies of one slice, by the number of copies.

    @property
    def tp_rank(self) -> TPRank:
        return TPRank(self.tp.rank, self.tp.size, self.layout.sequence_parallel)

    @property
    def ep_rank(self) -> EPRank:
        return EPRank(self.ep.rank, self.ep.size)

    def without_ulysses(self) -> "Mesh":
        """The same ranks with all CP ranks in one ring, which suits a model with any number of heads."""
        return replace(self, layout=replace(self.layout, ring=self.cp.size), ulysses=Group(), ring=self.cp)

    def group(self, *axes: str) -> Group:
        """The ranks that differ from this one only along these axes."""
        if EDP[0] in axes:  # That group already spans the other axes of a stage.
            return self.edp
        group: Group = getattr(self, "_".join(sorted(axes, key=AXES.index, reverse=True)))
        return group

    def zero_groups(self, reduce_over: tuple[str, ...]) -> ZeroGroups:
        """The ZeRO groups of a parameter whose gradient is summed along these axes."""
        return self.expert_zero if reduce_over == EDP else self.zero


def build_mesh(layout: Layout, device: torch.device, kv_heads: int, timeout: timedelta | None = None) -> Mesh:
    """Creates the process groups. All ranks must call this together."""
    rank = dist.get_rank() if layout.world > 1 else 0
    stopwatch = Stopwatch(device)

    def own_group(role: str, partition: list[tuple[int, ...]]) -> Group:
        """Each role has its own communicator, so that its collectives never queue behind another role's."""
        own = Group((rank,), 0, None, stopwatch, role)
        for ranks in (ranks for ranks in partition if len(ranks) > 1):
            options = nccl_options(role, timeout) if device.type == "cuda" else None
            handle = dist.new_group(list(ranks), timeout=timeout, pg_options=options, group_desc=role)
            if rank in ranks:
                own = Group(ranks, ranks.index(rank), handle, stopwatch, role)
        return own

    everyone = tuple(range(layout.world))
    tp = own_group("tp", layout.groups("tp"))
    tp_copies = {tp.size: tp}
    kv_copies = max(1, layout.tp // kv_heads)
    if kv_copies < tp.size:
        tp_copies[kv_copies] = own_group("kv", [everyone[at : at + kv_copies] for at in everyone[::kv_copies]])
    world = Group(everyone, rank, dist.group.WORLD if layout.world > 1 else None, stopwatch, "world")
    dp_cp_groups = layout.groups("cp", "dp")
    edp_groups = layout.edp_groups() if layout.ep > 1 else []
    dp_cp = own_group("dp_cp", dp_cp_groups)
    edp = own_group("edp", edp_groups)
    shards, expert_shards = dp_cp, edp
    if layout.hybrid:
        shards = own_group("zero", neighbours(dp_cp_groups, layout.shards))
        expert_shards = own_group("expert_zero", neighbours(edp_groups, layout.expert_shards))
    replicas = own_group("zero_replicas", counterparts(dp_cp_groups, layout.shards))
    expert_replicas = own_group("expert_zero_replicas", counterparts(edp_groups, layout.expert_shards))
    # Nothing else runs during Muon's all-to-alls, so they can use another role's communicator if it has the same ranks.
    size = layout.tp * layout.shards
    holders = next((group for group in (tp, shards, world) if group.size == size), None)
    cp_groups = layout.groups("cp")
    cp = own_group("cp", cp_groups)
    return Mesh(
        layout=layout,
        device=device,
        stopwatch=stopwatch,
        world=world,
        host=host_group(layout.world, timeout),
        tp=tp,
        cp=cp,
        ulysses=own_group("ulysses", neighbours(cp_groups, layout.ulysses)) if layout.ring > 1 else cp,
        ring=own_group("ring", counterparts(cp_groups, layout.ulysses)) if layout.ulysses > 1 else cp,
        dp=own_group("dp", layout.groups("dp")),
        pp=own_group("pp", layout.groups("pp")),
        dp_cp=dp_cp,
        ep=own_group("ep", layout.ep_groups()),
        edp=edp,
        zero=ZeroGroups(shards, replicas, holders or own_group("muon", neighbours([everyone], size))),
        expert_zero=ZeroGroups(expert_shards, expert_replicas, expert_shards),
        embedding=own_group("embedding", [tuple(sorted({ranks[0], ranks[-1]})) for ranks in layout.groups("pp")]),
        tp_copies=tp_copies,
    )


def host_group(world: int, timeout: timedelta | None) -> Group:
    """A new group of all ranks over gloo. All ranks must call this together."""
    if world == 1:
        return Group(role="host")
    handle = dist.new_group(list(range(world)), timeout=timeout, backend="gloo", group_desc="host")
    return Group(tuple(range(world)), dist.get_rank(), handle, role="host")


def group_named(name: Any) -> Group:
    """A group from the name of its handle, which is the form in which a custom operator can take it."""
    handle = _resolve_process_group(name)
    return Group(tuple(dist.get_process_group_ranks(handle)), handle.rank(), handle)


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array).contiguous()
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def nccl_options(role: str, timeout: timedelta | None) -> Any:
    # A collective overlaps a matmul only if its kernel is scheduled before the matmul has filled the GPU.
    options: Any = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    if role == "pp":
        options.config.max_ctas = PIPELINE_CTAS
    if timeout:
        options._timeout = timeout  # `new_group` overwrites it anyway, but warns if it differs.
    return options
