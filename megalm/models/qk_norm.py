"""QK-norm across heads, as the OLMo families have it: one RMSNorm over a token's queries, and one over its keys."""

import torch
from torch import Tensor

from megalm.distributed.collectives import Collective, all_reduce
from megalm.distributed.mesh import Mesh
from megalm.models.norm import Norm


def norm_across_heads(q: Tensor, k: Tensor, q_norm: Norm, k_norm: Norm, mesh: Mesh) -> list[Tensor]:
    """Normalises this TP rank's heads, which are [tokens, heads, channels]. One all-reduce serves both norms."""
    pairs = ((q, q_norm), (k, k_norm))
    if mesh.tp.size == 1:
        return [norm(heads.flatten(1))[0].view_as(heads) for heads, norm in pairs]
    local = [
        torch.linalg.vector_norm(heads, dim=(1, 2), keepdim=True, dtype=torch.float32).square() / len(norm.weight)
        for heads, norm in pairs
    ]
    # The ranks hold equally many channels, and every head equally often, so the mean of their means is the mean.
    mean_squares = Collective.apply(torch.stack(local), mesh, _tp_mean, _tp_mean)
    # Split first. If the stacked scales and views of them were both saved, inductor would overwrite one with the other.
    scales = [(mean_square + q_norm.epsilon).rsqrt() for mean_square in mean_squares.unbind()]
    return [
        (heads * scale * (norm.weight.float() + norm.weight_offset).view(heads.shape[1:])).to(heads.dtype)
        for (heads, norm), scale in zip(pairs, scales, strict=True)
    ]


def _tp_mean(values: Tensor, mesh: Mesh) -> Tensor:
    return all_reduce(values / mesh.tp.size, mesh.tp).wait()
