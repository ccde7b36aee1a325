"""Benchmarks matmuls, attention, memory bandwidth and collectives for the planner, on all ranks at once."""

import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from megalm.distributed.collectives import all_gather, all_reduce, all_to_all, receive, reduce_scatter, send
from megalm.distributed.host import host_all_reduce
from megalm.distributed.layout import Layout
from megalm.distributed.mesh import Group, build_mesh
from megalm.metrics.hardware import cpu_has_bf16
from megalm_kernels import Segments, attention

OPERATIONS_IN_A_LAYER = 150  # Issuing a layer's forward pass costs the host about this many small torch calls.
ROUNDS = 5


def measure(device: torch.device, precision: str, path: Path) -> None:
    """Run the benchmarks. Rank 0 writes the results to `path` as JSON, keyed by the fields of Machine."""
    mesh, dtype = build_mesh(Layout(dp=dist.get_world_size()), device, 1), getattr(torch, precision)
    gpu, group = device.type == "cuda", mesh.world

    def seconds(operation: Callable[[], object], repeats: int = 4) -> float:
        rounds = []
        for _ in range(ROUNDS + 1):
            host_all_reduce([0], mesh.host)
            start = time.perf_counter()
            for _ in range(repeats):
                operation()
            if gpu:
                torch.cuda.synchronize()
            rounds.append((time.perf_counter() - start) / repeats)
        return statistics.median(host_all_reduce(rounds[1:], mesh.host, largest=True))

    emulated = dtype != torch.float32 and not (dtype == torch.bfloat16 and cpu_has_bf16())
    side = 8192 if gpu else 256 if emulated else 768
    matrix, product = torch.randn(2, side, side, dtype=dtype, device=device)
    q = torch.randn(side, 32 if gpu else 8, 64, dtype=dtype, device=device)
    segments = Segments.build(np.array([0, side])).to(device)
    large = torch.zeros((1 << (25 if gpu else 20)) // group.size * group.size, device=device)
    vectors, small = torch.zeros(2, 1 << (27 if gpu else 22), device=device), torch.zeros(group.size, device=device)
    collectives: dict[str, Callable[[], object]] = {
        "all_reduce": lambda: all_reduce(large, group).wait(),
        "all_gather": lambda: all_gather(large[: len(large) // group.size], group).wait(),
        "reduce_scatter": lambda: reduce_scatter(large, group).wait(),
        "all_to_all": lambda: all_to_all(large, group).wait(),
        "send": lambda: _send_to_next_rank(large, group),
    }
    sent = {name: large.nbytes * (1 if name == "send" else 1 - 1 / group.size) for name in collectives}
    measured = {
        "name": torch.cuda.get_device_name(device) if gpu else "this machine's CPU",
        "memory": torch.cuda.get_device_properties(device).total_memory if gpu else 0,
        "matmul": 2 * side**3 / seconds(lambda: torch.mm(matrix, matrix, out=product)),
        "attention": 2 * side * q.numel() / seconds(lambda: attention(q, q, q, segments)),
        "bandwidth": 3 * vectors[0].nbytes / seconds(lambda: vectors[0].add_(vectors[1])),
        "launch": OPERATIONS_IN_A_LAYER * seconds(lambda: small + small, 500),
        "latency": seconds(lambda: all_reduce(small, group).wait()) / max(1.0, np.log2(group.size)),
        "links": {name: sent[name] / seconds(run, 2) for name, run in collectives.items() if group.size > 1},
    }
    if group.rank == 0:
        path.write_text(json.dumps(measured))


def _send_to_next_rank(tensor: torch.Tensor, group: Group) -> None:
    """Each even rank sends `tensor` to the next rank."""
    if group.rank % 2:
        receive(tensor, group, group.rank - 1).wait()
    elif group.rank + 1 < group.size:
        send(tensor, group, group.rank + 1).wait()
