"""The planner's model of one rank's hardware: memory, FLOP/s, and communication bandwidth."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from megalm.errors import UserError
from megalm.metrics.devices import Gpu, known_gpus

GIB = 1 << 30
# Memory not available to tensors: the CUDA context, library workspaces and NCCL's buffers (CPU: Python and torch).
GPU_RESERVE, CPU_RESERVE = 3 * GIB, GIB // 2
FRAGMENTATION = 0.05  # Fraction of memory that the allocator loses to fragmentation.
BANDWIDTH_EFFICIENCY = 0.8  # Fraction of the rated memory or link bandwidth that is achieved.
ATTENTION_EFFICIENCY = 0.75  # Fused attention's FLOP/s as a fraction of a large matmul's.
# Machine.launch on a GPU, and what each TP collective adds to it. `python -m benchmarks host` measures both.
LAUNCH_SECONDS, COLLECTIVE_LAUNCH_SECONDS = 5e-4, 4e-5
LATENCY = 1e-5  # Machine.latency on a GPU.
HOST_LINK = 2e10  # Bytes a second between a GPU and the host's memory.
# For each collective, how many times the whole tensor crosses each rank's link in a large group.
PASSES = {"all_reduce": 2.0, "all_gather": 1.0, "reduce_scatter": 1.0, "all_to_all": 1.0, "send": 1.0}


@dataclass(frozen=True)
class Machine:
    name: str
    gpu: bool
    itemsize: int  # Bytes per element of the compute dtype.
    memory: float
    peak: float  # FLOP/s that MFU is measured against.
    matmul: float  # FLOP/s that large matmuls achieve.
    attention: float  # FLOP/s that fused attention achieves.
    bandwidth: float  # Memory bandwidth, in bytes a second.
    launch: float  # Seconds that the host needs to issue one layer's forward pass, and again for its backward pass.
    latency: float  # Seconds per hop of a collective, which takes log2(ranks) hops.
    links: Mapping[str, float]  # For each collective, bytes a second inside a node.
    network: float = math.inf  # Bytes a second from one rank to other nodes.
    per_node: int = 1 << 20
    crowding: float = 1.0  # CPU oversubscription: ranks per core, and at least 1.
    assumed: bool = False  # Whether `matmul` and `attention` are neither measured nor fitted to published runs.

    def with_matmuls(self, factor: float) -> "Machine":
        return replace(self, matmul=self.matmul * factor, attention=self.attention * factor)

    @property
    def room(self) -> float:
        """Bytes of memory that are available to tensors."""
        return (self.memory - (GPU_RESERVE if self.gpu else CPU_RESERVE)) * (1 - FRAGMENTATION)

    def seconds(self, collective: str, size: float, ranks: int, stride: int) -> float:
        """Time of a collective on an unsharded tensor of `size` bytes, among ranks that are `stride` ranks apart."""
        if ranks == 1:
            return 0.0
        bandwidth = self.links[collective]
        if ranks * stride > self.per_node:
            # Rings leave a node through all of its members' network cards at once.
            nics = 1 if collective in ("all_to_all", "send") else max(1, self.per_node // stride)
            bandwidth = min(bandwidth, nics * self.network / PASSES[collective])
        return self.latency * math.log2(ranks) + size / bandwidth * (1 if collective == "send" else 1 - 1 / ranks)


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
        attention=peak * gpu.sustained * ATTENTION_EFFICIENCY,
        bandwidth=gpu.memory_tbs * 1e12 * BANDWIDTH_EFFICIENCY,
        launch=LAUNCH_SECONDS,
        latency=LATENCY,
        links=_links(gpu.link_gbs),
        network=_achieved(gpu.network_gbs),
        per_node=per_node,
        assumed=not gpu.fitted,
    )


def with_bandwidths(machine: Machine, link_gbs: float | None, network_gbs: float | None, per_node: int) -> Machine:
    """Replaces the rated bandwidths inside and between nodes. A measured machine has nodes only with the second."""
    if link_gbs:
        machine = replace(machine, links=_links(link_gbs))
    if network_gbs:
        machine = replace(machine, network=_achieved(network_gbs), per_node=per_node)
    return machine


def _links(rated_gbs: float) -> dict[str, float]:
    return {name: _achieved(rated_gbs) / passes for name, passes in PASSES.items()}


def _achieved(rated_gbs: float) -> float:
    return rated_gbs * 1e9 * BANDWIDTH_EFFICIENCY
