"""What one rank can hold, compute and send."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from megalm.errors import UserError
from megalm.metrics.devices import Gpu, known_gpus

GIB = 1 << 30
# Beside the tensors: the CUDA context, library workspaces and NCCL's buffers; or Python and torch on a CPU.
GPU_RESERVE, CPU_RESERVE = 3 * GIB, GIB // 2
FRAGMENTATION = 0.05
ATTAINED = 0.8  # Of a memory's or a link's rated bandwidth.
ATTENTION_SHARE = 0.75  # Fused attention's speed, beside a large matmul's.
LAUNCH_SECONDS, LATENCY = 3e-4, 1e-5
HOST_LINK = 2e10  # Bytes a second between a GPU and the host's memory.
# How often a large group sends the whole tensor over each rank's link.
PASSES = {"all_reduce": 2.0, "all_gather": 1.0, "reduce_scatter": 1.0, "all_to_all": 1.0, "send": 1.0}


@dataclass(frozen=True)
class Machine:
    name: str
    gpu: bool
    itemsize: int  # Of the precision that is computed in.
    memory: float
    peak: float  # FLOP/s that MFU is measured against.
    matmul: float  # FLOP/s reached.
    attention: float
    bandwidth: float  # Bytes a second, of memory.
    launch: float  # Seconds that the host needs to issue one layer's forward pass.
    latency: float
    links: Mapping[str, float]  # For each collective, bytes a second inside a node.
    network: float = math.inf
    per_node: int = 1 << 20
    crowding: float = 1.0  # Ranks for each core, if that is more than one.

    @property
    def room(self) -> float:
        """For tensors."""
        return (self.memory - (GPU_RESERVE if self.gpu else CPU_RESERVE)) * (1 - FRAGMENTATION)

    def seconds(self, collective: str, size: float, ranks: int, stride: int) -> float:
        """For a whole tensor of `size` bytes, in a group whose members are `stride` ranks apart."""
        if ranks == 1:
            return 0.0
        rate = self.links[collective]
        if ranks * stride > self.per_node:
            # Rings leave a node through all of its members' network cards at once.
            cards = 1 if collective in ("all_to_all", "send") else max(1, self.per_node // stride)
            rate = min(rate, cards * self.network / PASSES[collective])
        return self.latency * math.log2(ranks) + size / rate * (1 if collective == "send" else 1 - 1 / ranks)


def find_gpu(name: str) -> Gpu:
    gpus = {gpu.name.lower(): gpu for gpu in known_gpus()}
    if name.lower() not in gpus:
        names = ", ".join(gpu.name for gpu in gpus.values())
        raise UserError(f"--device {name} is not known. Use {names}, or local or cpu to measure this machine.")
    return gpus[name.lower()]


def machine_of(gpu: Gpu, itemsize: int, per_node: int) -> Machine:
    peak = gpu.peak_flops(itemsize == 4)
    return Machine(
        name=gpu.name,
        gpu=True,
        itemsize=itemsize,
        memory=gpu.memory_gib * GIB,
        peak=peak,
        matmul=peak * gpu.sustained,
        attention=peak * gpu.sustained * ATTENTION_SHARE,
        bandwidth=gpu.memory_tbs * 1e12 * ATTAINED,
        launch=LAUNCH_SECONDS,
        latency=LATENCY,
        links={name: gpu.link_gbs * 1e9 * ATTAINED / passes for name, passes in PASSES.items()},
        network=gpu.network_gbs * 1e9 * ATTAINED,
        per_node=per_node,
    )
