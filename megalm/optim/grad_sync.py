"""Sums over gradients that are spread among ranks."""

import torch
from torch import Tensor
from torch.linalg import vector_norm

from megalm.distributed.collectives import all_reduce
from megalm.distributed.mesh import Group, Mesh


class SharedSum:
    """Sums many small tensors over a group, in place, with one collective and a buffer that is made once."""

    def __init__(self, views: list[Tensor], group: Group) -> None:
        self.views, self.group = views, group
        self.buffer = views[0].new_empty(sum(view.numel() for view in views))
        parts = self.buffer.split([view.numel() for view in views])
        self.parts = [part.view_as(view) for part, view in zip(parts, views, strict=True)]

    def run(self) -> None:
        torch._foreach_copy_(self.parts, self.views)
        all_reduce(self.buffer, self.group).wait()
        torch._foreach_copy_(self.views, self.parts)


def global_norm(counted: list[Tensor], mesh: Mesh) -> Tensor:
    """The norm of all ranks' tensors together."""
    if mesh.device.type == "cuda" and counted:
        norms = [torch.stack(torch._foreach_norm(counted))]
    else:  # Row by row: torch's CPU norm loses digits over millions of numbers.
        norms = [vector_norm(view, dim=-1).flatten() for view in counted]
    squares = torch.cat([torch.zeros(1, device=mesh.device), *norms]).double().square().sum()
    return all_reduce(squares, mesh.world).wait().sqrt().float()
