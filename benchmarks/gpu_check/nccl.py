"""Makes NCCL's groups as a run does, and checks and times their collectives. One GPU makes the same calls."""

import json
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from pkgutil import resolve_name
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from benchmarks.compare import table
from benchmarks.gpu_check import on_cpu
from benchmarks.kernels import microseconds
from megalm.distributed.collectives import _ALL_GATHER, _REDUCE_SCATTER
from megalm.distributed.layout import Layout
from megalm.distributed.mesh import build_mesh, nccl_options
from megalm.distributed.warm_up import warm_up
from megalm.launch.devices import Devices
from megalm.launch.start import launch
from megalm.launch.watchdog import has_unfinished_collective

TIMEOUT = timedelta(minutes=2)
Start = Callable[..., Any]


def collectives(group: Any) -> dict[str, tuple[Start, Tensor, Tensor]]:
    """How each collective starts, this rank's input, and its expected output. `start` takes the output and the input.

    These are the calls in megalm's wrappers, which skip them on a single rank.
    """
    world, rank = group.size(), group.rank()
    inputs = torch.arange(world * world).view(world, world, 1) % 7 + 1  # Small sums are exact in 16 bits.

    def bound(function: Start, **options: Any) -> Start:
        return partial(function, group=group, async_op=True, **options)

    return {
        "all-reduce": (lambda out, _: bound(dist.all_reduce)(out), inputs[rank], inputs.sum(0)),
        "all-gather": (getattr(group, _ALL_GATHER), inputs[rank, :1], inputs[:, 0]),
        "reduce-scatter": (getattr(group, _REDUCE_SCATTER), inputs[rank], inputs.sum(0)[rank : rank + 1]),
        "all-to-all": (bound(dist.all_to_all_single), inputs[rank], inputs[:, rank]),
        "broadcast": (lambda out, _: bound(dist.broadcast, src=0)(out), inputs[rank], inputs[0]),
    }


def checked_seconds(start: Start, tensor: Tensor, expected: Tensor, in_place: bool) -> float:
    out = tensor.clone() if in_place else torch.zeros_like(expected)
    start(out, tensor).wait()
    torch.testing.assert_close(out, expected, rtol=0, atol=0)
    return microseconds(lambda: start(out, tensor).wait(), calls=5) / 1e6


def check(device: torch.device, total_bytes: int) -> None:
    world, on_gpu = dist.get_world_size(), device.type == "cuda"
    rows = []
    for role in ("tp", "pp"):  # They differ in their options.
        group = dist.new_group(timeout=TIMEOUT, pg_options=nccl_options(role, TIMEOUT) if on_gpu else None)
        for name, (start, *columns) in collectives(group).items():
            tensor, expected = (x.to(device, torch.bfloat16).repeat(1, total_bytes // 2 // world) for x in columns)
            seconds = checked_seconds(start, tensor, expected, in_place=name in ("all-reduce", "broadcast"))
            rows.append([role, name, f"{1e3 * seconds:.2f}", f"{total_bytes / seconds / 1e9:.1f}"])
    if dist.get_rank() == 0:
        print(table(["Group", f"{total_bytes / 2**20:g} MiB on {world} rank(s)", "ms", "GB/s"], rows))
    warm_up(build_mesh(Layout(pp=world), device, 1, TIMEOUT))
    check_flight_recorder(on_gpu)


def check_flight_recorder(on_gpu: bool) -> None:
    """The stall report reads torch's flight recorder, and must find these collectives there, and finished."""
    dump = getattr(torch._C._distributed_c10d, "_dump_nccl_trace_json" if on_gpu else "_dump_fr_trace_json")
    for _ in range(50):  # A thread of torch's retires the finished entries, ten times a second.
        trace = json.loads(dump())
        if trace.get("entries") and not has_unfinished_collective(trace):
            return
        time.sleep(0.1)
    raise RuntimeError("torch's flight recorder is empty or shows an unfinished collective, so stall reports would err")


def main() -> int:
    entry = resolve_name("benchmarks.gpu_check.nccl:check")  # The ranks cannot import it from `__main__`.
    minutes = TIMEOUT.total_seconds() / 60
    if on_cpu():
        return launch(2, Devices("cpu"), minutes, entry, 1 << 16)
    return launch(torch.cuda.device_count(), Devices("cuda"), minutes, entry, 1 << 28)


if __name__ == "__main__":
    sys.exit(main())
