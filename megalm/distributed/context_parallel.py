"""Context parallelism: how CP ranks split a micro-batch's tokens, and what they exchange around attention."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from megalm.distributed.collectives import Collective, all_gather, all_to_all
from megalm.distributed.main_grad import WeightGradStore
from megalm.distributed.mesh import Mesh
from megalm.distributed.tensor_parallel import all_gather_hidden, sequence_parallel_part


def local_tokens(total: int, mesh: Mesh) -> slice:
    """Which of a micro-batch's tokens this CP rank holds. The number of CP ranks divides `total`."""
    size = total // mesh.cp.size
    return slice(mesh.cp.rank * size, (mesh.cp.rank + 1) * size)


def gather_sequence(part: Tensor, mesh: Mesh) -> Tensor:
    """Every token's row, differentiably, for a computation that all TP and CP ranks then repeat."""
    return Collective.apply(part, mesh, _gather_tokens, _split_tokens)


def ulysses_attention(
    attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, mesh: Mesh, wgrads: WeightGradStore | None
) -> Tensor:
    """Calls `attend(q, k, v)` on every token of this rank's share of the heads. All are [tokens, heads, channels].

    In the backward pass, each of the two all-to-alls overlaps one of the postponed `wgrads`.
    """
    if mesh.cp.size == 1:
        return attend(q, k, v)
    attended = attend(*ulysses_all_to_all(q, k, v, mesh, wgrads))
    return _exchange(attended.unflatten(0, (mesh.cp.size, -1)), mesh, wgrads).transpose(0, 1).flatten(1, 2)


def ulysses_all_to_all(
    q: Tensor, k: Tensor, v: Tensor, mesh: Mesh, wgrads: WeightGradStore | None
) -> tuple[Tensor, ...]:
    """From [tokens / CP, heads, channels] to [tokens, heads / CP, channels], for all three in one all-to-all."""
    cp = mesh.cp.size
    parts = []
    for tensor in (q, k, v):
        # With fewer KV heads than ranks, each rank gets just the one that its queries use.
        distinct = min(cp, tensor.shape[1])
        by_rank = tensor.unflatten(1, (distinct, -1)).transpose(0, 1)
        parts.append(by_rank.unsqueeze(1).expand(-1, cp // distinct, -1, -1, -1).flatten(0, 1))
    swapped = _exchange(torch.cat(parts, 2), mesh, wgrads)
    return tuple(swapped.flatten(0, 1).split([part.shape[2] for part in parts], 1))


def _exchange(tensor: Tensor, mesh: Mesh, wgrads: WeightGradStore | None) -> Tensor:
    return Collective.apply(tensor, mesh, _swap, partial(_swap, wgrads=wgrads) if wgrads else _swap)


def _swap(tensor: Tensor, mesh: Mesh, wgrads: WeightGradStore | None = None) -> Tensor:
    swapping = all_to_all(tensor, mesh.cp)
    if wgrads:
        wgrads.run_postponed()
    return swapping.wait()


def _gather_tokens(part: Tensor, mesh: Mesh) -> Tensor:
    return all_gather(all_gather_hidden(part, mesh).wait(), mesh.cp).wait()


def _split_tokens(whole: Tensor, mesh: Mesh) -> Tensor:
    return sequence_parallel_part(whole[local_tokens(len(whole), mesh)], mesh)
