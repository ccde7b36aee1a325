"""Runs each process group's collectives once, before the model takes the GPU's memory.

NCCL allocates a communicator, and each algorithm's buffers, on first use. That would be at the first step's peak, and
NCCL cannot make torch free its cache.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from megalm.distributed.collectives import (
    Pending,
    all_gather,
    all_reduce,
    all_to_all,
    broadcast,
    receive,
    reduce_scatter,
    ring_shift,
    send,
)
from megalm.distributed.host import host_barrier
from megalm.distributed.mesh import Group, Mesh

MESSAGE_BYTES = (1 << 10, 1 << 22)  # NCCL has different algorithms for small and for large messages.


def broadcast_from_last(tensor: Tensor, group: Group) -> Pending:
    return broadcast(tensor, group, group.size - 1)


# What each role's group is used for. A communicator takes memory, so a group that runs nothing is left out.
COLLECTIVES: dict[str, tuple[Callable[[Tensor, Group], Pending], ...]] = {
    "world": (all_reduce,),
    "tp": (all_reduce, all_gather, reduce_scatter),
    "kv": (all_reduce,),
    "cp": (all_reduce, all_gather),
    "dp": (all_to_all,),
    "dp_cp": (all_reduce, all_gather, reduce_scatter),
    "ep": (all_to_all, all_gather),
    "edp": (all_reduce, all_gather, reduce_scatter),
    "zero": (all_reduce, all_gather, reduce_scatter),
    "zero_replicas": (all_reduce,),
    "expert_zero": (all_gather, reduce_scatter),
    "expert_zero_replicas": (all_reduce,),
    "pp": (broadcast_from_last,),
    "embedding": (all_reduce,),
}


def warm_up(
    mesh: Mesh,
    *,
    tied: bool = False,
    circular: bool = False,
    muon: bool = False,
    counts_load: bool = False,
    moves_rollouts: bool = False,
) -> None:
    """All ranks must call this together. In a `circular` pipeline the last stage also sends to the first.

    With `counts_load`, routers all-reduce their experts' load. With `moves_rollouts`, DP ranks exchange completions.
    """
    fields = (*vars(mesh).values(), *mesh.tp_copies.values(), *mesh.zero, *mesh.expert_zero)
    groups = {group.role: group for group in fields if isinstance(group, Group) and group.size > 1}
    # Under hybrid sharding the ZeRO groups carry the gradients, and only the routers' statistics span DP x CP.
    hybrid = mesh.layout.hybrid
    needed = {"embedding": tied, "dp": moves_rollouts, "dp_cp": counts_load or not hybrid, "edp": not hybrid}
    for role, collectives in COLLECTIVES.items():
        if role in groups and needed.get(role, True):
            _run(collectives, groups[role], mesh)
    for holders in (mesh.zero.holders, mesh.expert_zero.holders):
        if muon and holders.size > 1:
            _run([all_to_all], holders, mesh)
    for exchange, group in ((all_to_all, mesh.ulysses), (ring_shift, mesh.ring)):
        if group.size > 1:
            _run([exchange], group, mesh)
    _exchange_with_neighbours(mesh, circular)
    if mesh.device.type == "cuda":
        torch.cuda.empty_cache()
    host_barrier(mesh.host)


def _run(collectives: Sequence[Callable[[Tensor, Group], Pending]], group: Group, mesh: Mesh) -> None:
    for size in MESSAGE_BYTES:
        message = torch.zeros(group.size, -(-size // (4 * group.size)), device=mesh.device)
        for collective in collectives:
            collective(message, group).wait()
    _finish(mesh)


def _exchange_with_neighbours(mesh: Mesh, circular: bool) -> None:
    """Each pair of stages has a communicator of its own, and each direction is connected on its first send."""
    pp = mesh.pp
    message = torch.zeros(MESSAGE_BYTES[-1] // 4, device=mesh.device)
    firsts = range(pp.size if circular and pp.size > 2 else pp.size - 1)
    # All ranks take the pairs in one order, so nothing deadlocks. Even pairs come first, and connect at the same time.
    for first in sorted(firsts, key=lambda first: first % 2):
        second = (first + 1) % pp.size
        for source, destination in ((first, second), (second, first)):
            if pp.rank == source:
                send(message, pp, destination).wait()
            elif pp.rank == destination:
                receive(message, pp, source).wait()
        _finish(mesh)


def _finish(mesh: Mesh) -> None:
    """Creating a communicator may wait for the device, so no other communicator's kernel may still be running."""
    if mesh.device.type == "cuda":
        torch.cuda.synchronize(mesh.device)
