"""Context parallelism: how ranks split a row's tokens, and what they exchange around attention."""

import torch
from torch import Tensor

from megalm.distributed.collectives import all_gather, all_to_all
from megalm.distributed.mesh import Mesh
from megalm.distributed.tensor_parallel import Collective, _gathered, sequence_parallel_part


def _swapped(tensor: Tensor, mesh: Mesh) -> Tensor:
    return all_to_all(tensor, mesh.cp).wait()


def _joined(part: Tensor, mesh: Mesh) -> Tensor:
    return all_gather(_gathered(part, mesh), mesh.cp).wait()


def _own_part(whole: Tensor, mesh: Mesh) -> Tensor:
    return sequence_parallel_part(whole.chunk(mesh.cp.size)[mesh.cp.rank], mesh)


def gather_sequence(part: Tensor, mesh: Mesh) -> Tensor:
    """Every token's row, for a computation that all TP and CP ranks then repeat."""
    return Collective.apply(part, mesh, _joined, _own_part)


def ulysses_all_to_all(q: Tensor, k: Tensor, v: Tensor, mesh: Mesh) -> tuple[Tensor, ...]:
    """Ulysses: from [T / CP, heads, D] to [T, heads / CP, D], in one exchange."""
    cp = mesh.cp.size
    if cp == 1:
        return q, k, v
    parts = []
    for tensor in (q, k, v):
        # With fewer KV heads than ranks, each rank gets just the one that its queries use.
        distinct = min(cp, tensor.shape[1])
        by_rank = tensor.unflatten(1, (distinct, -1)).transpose(0, 1)
        parts.append(by_rank.unsqueeze(1).expand(-1, cp // distinct, -1, -1, -1).flatten(0, 1))
    swapped = Collective.apply(torch.cat(parts, 2), mesh, _swapped, _swapped)
    return tuple(swapped.flatten(0, 1).split([part.shape[2] for part in parts], 1))


def ulysses_all_to_all_back(attended: Tensor, mesh: Mesh) -> Tensor:
    """The way back, to [T / CP, heads x D]."""
    if mesh.cp.size == 1:
        return attended.flatten(1)
    swapped = Collective.apply(attended.unflatten(0, (mesh.cp.size, -1)), mesh, _swapped, _swapped)
    return swapped.transpose(0, 1).flatten(1)
