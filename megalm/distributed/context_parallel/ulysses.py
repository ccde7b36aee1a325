"""Ulysses: all-to-alls before and after attention switch between a share of the tokens and a share of the heads."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from megalm.distributed.collectives import Collective, all_to_all
from megalm.distributed.main_grad import WeightGradStore
from megalm.distributed.mesh import Mesh


def ulysses_attention(
    attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, mesh: Mesh, wgrads: WeightGradStore | None
) -> Tensor:
    """Calls `attend(q, k, v)` on the group's tokens and this rank's heads. All are [tokens, heads, channels].

    In the backward pass, each of the two all-to-alls overlaps one of the postponed `wgrads`.
    """
    if mesh.ulysses.size == 1:
        return attend(q, k, v)
    attended = attend(*ulysses_all_to_all(q, k, v, mesh, wgrads))
    return _exchange(attended.unflatten(0, (mesh.ulysses.size, -1)), mesh, wgrads).transpose(0, 1).flatten(1, 2)


def ulysses_all_to_all(
    q: Tensor, k: Tensor, v: Tensor, mesh: Mesh, wgrads: WeightGradStore | None
) -> tuple[Tensor, ...]:
    """From [tokens / ranks, heads, channels] to [tokens, heads / ranks, channels], for all three at once."""
    ranks = mesh.ulysses.size
    parts = []
    for tensor in (q, k, v):
        # With fewer KV heads than ranks, each rank gets just the one that its queries use.
        distinct = min(ranks, tensor.shape[1])
        by_rank = tensor.unflatten(1, (distinct, -1)).transpose(0, 1)
        parts.append(by_rank.unsqueeze(1).expand(-1, ranks // distinct, -1, -1, -1).flatten(0, 1))
    swapped = _exchange(torch.cat(parts, 2), mesh, wgrads)
    return tuple(swapped.flatten(0, 1).split([part.shape[2] for part in parts], 1))


def _exchange(tensor: Tensor, mesh: Mesh, wgrads: WeightGradStore | None) -> Tensor:
    return Collective.apply(tensor, mesh, _swap, partial(_swap, wgrads=wgrads) if wgrads else _swap)


def _swap(tensor: Tensor, mesh: Mesh, wgrads: WeightGradStore | None = None) -> Tensor:
    swapping = all_to_all(tensor, mesh.ulysses)
    if wgrads:
        wgrads.run_postponed()
    return swapping.wait()
