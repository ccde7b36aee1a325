"""Differentiable crossings between the residual stream and the parts that TP or CP ranks split.

The stream is whole on every TP rank, or under sequence parallelism split among them along the tokens.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megalm.parallel.collectives import Pending, all_gather, all_reduce, all_to_all, reduce_scatter
from megalm.parallel.mesh import Mesh


def all_gather_hidden(stream: Tensor, mesh: Mesh) -> Pending:
    """Every token's row."""
    return all_gather(stream, mesh.tp) if mesh.layout.sequence_parallel else Pending(stream, mesh.tp)


def reduce_hidden(partial: Tensor, mesh: Mesh) -> Pending:
    """The sum over TP ranks, laid out as the stream is. It may overwrite `partial`."""
    return (reduce_scatter if mesh.layout.sequence_parallel else all_reduce)(partial, mesh.tp)


def _gathered(stream: Tensor, mesh: Mesh) -> Tensor:
    return all_gather_hidden(stream, mesh).wait()


def _summed(partial: Tensor, mesh: Mesh) -> Tensor:
    return reduce_hidden(partial if mesh.layout.sequence_parallel else partial.clone(), mesh).wait()


def _swapped(tensor: Tensor, mesh: Mesh) -> Tensor:
    return all_to_all(tensor, mesh.cp).wait()


class Collective(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tensor: Tensor, mesh: Mesh, there: Callable[..., Tensor], back: Callable[..., Tensor]
    ) -> Tensor:
        ctx.mesh, ctx.back = mesh, back
        return there(tensor, mesh)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.back(grad, ctx.mesh), None, None, None


def copy_to_tp_region(stream: Tensor, mesh: Mesh) -> Tensor:
    return Collective.apply(stream, mesh, _gathered, _summed) if mesh.tp.size > 1 else stream


def reduce_from_tp_region(partial: Tensor, mesh: Mesh) -> Tensor:
    return Collective.apply(partial, mesh, _summed, _gathered) if mesh.tp.size > 1 else partial


def sequence_parallel_part(per_token: Tensor, mesh: Mesh) -> Tensor:
    """The entries of the tokens whose stream this rank holds."""
    return per_token.chunk(mesh.tp.size)[mesh.tp.rank] if mesh.layout.sequence_parallel else per_token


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
