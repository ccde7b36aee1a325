"""Finalises gradients after their DP x CP reduction: the TP and tied-embedding all-reduces, the norm and clipping."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from megalm.distributed.collectives import all_reduce
from megalm.distributed.mesh import Group, Mesh
from megalm.distributed.sharding import ShardSpec, rectangles
from megalm.optim.optimizers import GradScale

NORM_ROW = 1024  # On a CPU the norm is taken row by row, because torch's loses digits over millions of elements.
LONGEST_RUN = 1 << 28
COALESCED_ELEMENTS = 1 << 20  # A tensor of this size is worth an all-reduce of its own.


class Fragment(NamedTuple):
    """The part of a parameter, or of its gradient or state, that one rank holds under ZeRO."""

    spec: ShardSpec
    start: int  # The index of `flat`'s first element in the flattened parameter.
    flat: Tensor
    owned: bool  # False where another DP or CP rank holds the same elements, and saves and counts them.


class CoalescedAllReduce:
    """All-reduces many tensors in place, with one collective. Offloaded tensors go through the device, for NCCL."""

    def __init__(self, views: list[Tensor], group: Group, device: torch.device) -> None:
        self.views = views
        self.group = group
        self.in_place = len(views) == 1 and views[0].is_contiguous() and views[0].device == device
        sizes = [view.numel() for view in views]
        self.buffer = views[0].view(-1) if self.in_place else views[0].new_empty(sum(sizes), device=device)
        self.parts = [part.view_as(view) for part, view in zip(self.buffer.split(sizes), views, strict=True)]

    def run(self) -> None:
        if not self.in_place:
            torch._foreach_copy_(self.parts, self.views)
        all_reduce(self.buffer, self.group).wait()
        if not self.in_place:
            torch._foreach_copy_(self.views, self.parts)


def all_reduce_each(views: Iterable[Tensor], group: Group, device: torch.device) -> None:
    """All-reduces flat tensors in place. Small ones share a collective, through a buffer of bounded size."""
    small: list[Tensor] = []
    elements = 0
    for view in views:
        if view.numel() >= COALESCED_ELEMENTS:
            CoalescedAllReduce([view], group, device).run()
            continue
        small.append(view)
        elements += view.numel()
        if elements >= COALESCED_ELEMENTS:
            CoalescedAllReduce(small, group, device).run()
            small, elements = [], 0
    if small:
        CoalescedAllReduce(small, group, device).run()


def _joined(views: list[Tensor]) -> Iterator[Tensor]:
    """The same elements in fewer views: those that are neighbours in memory are joined, as rows of NORM_ROW."""
    runs: list[Tensor] = []
    for view in views:
        if not view.is_contiguous():
            yield view
        elif runs and _continues(runs[-1], view):
            runs[-1] = runs[-1].as_strided((runs[-1].numel() + view.numel(),), (1,))
        else:
            runs.append(view.view(-1))
    for run in runs:
        rows, rest = run.split([run.numel() - run.numel() % NORM_ROW, run.numel() % NORM_ROW])
        yield from (part for part in (rows.view(-1, NORM_ROW), rest) if part.numel())


def _continues(run: Tensor, view: Tensor) -> bool:
    adjacent = run.storage_offset() + run.numel() == view.storage_offset()
    return adjacent and run.untyped_storage() is view.untyped_storage() and run.numel() < LONGEST_RUN


def _partial_gradients(spec: ShardSpec, start: int, flat: Tensor) -> list[tuple[int, Tensor]]:
    """The views that are summed over TP ranks, each with the number of those ranks. Stacked experts make one view."""
    views = [(part.copies, view) for part, _, view in rectangles(spec, start, flat) if part.partial_grad]
    whole = sum(view.numel() for _, view in views) == flat.numel() and len({copies for copies, _ in views}) == 1
    return [(views[0][0], flat)] if whole else views


class GradSync:
    def __init__(self, gradients: Iterable[Fragment], mesh: Mesh) -> None:
        self.mesh = mesh
        self.gradients = list(gradients)
        counted = []
        partial: dict[int, list[Tensor]] = {}
        tied = []
        # These are all-reduced one by one, in place, because a shared buffer would copy all the experts' gradients.
        self.large: list[tuple[Tensor, Group]] = []
        for spec, start, flat, owned in self.gradients:
            if spec.tied:
                tied.append(flat)
            for copies, view in _partial_gradients(spec, start, flat):
                if view.numel() < COALESCED_ELEMENTS:
                    partial.setdefault(copies, []).append(view)
                elif copies > 1:
                    self.large.append((view, mesh.tp_copies[copies]))
            if owned:
                counted += [view for part, _, view in rectangles(spec, start, flat) if spec.owns(part, mesh.tp.rank)]
        self.counted = list(_joined(counted))  # Over all ranks, these views cover every gradient exactly once.
        sums = [(views, mesh.tp_copies[copies]) for copies, views in sorted(partial.items())] + [(tied, mesh.embedding)]
        self.all_reduces = [
            CoalescedAllReduce(views, group, mesh.device) for views, group in sums if views and group.size > 1
        ]

    def finalize(self, loss_scale: float, clip: float) -> tuple[Tensor, GradScale]:
        """Completes the gradients. Returns their global norm, and how the update must unscale and clip them."""
        for view, group in self.large:
            CoalescedAllReduce([view], group, self.mesh.device).run()
        for reduction in self.all_reduces:
            reduction.run()
        norm = self._global_norm() / loss_scale
        excess = ((norm + 1e-6) / clip).clamp(min=1) if clip else torch.ones_like(norm)
        return norm, GradScale(excess * loss_scale, (~norm.isfinite()).float())

    def _global_norm(self) -> Tensor:
        squares = torch.zeros((), dtype=torch.float64, device=self.mesh.device)
        if self.counted:
            if self.counted[0].is_cuda:
                norms = torch.stack(torch._foreach_norm(self.counted))
            else:
                norms = torch.cat([vector_norm(view, dim=-1).flatten() for view in self.counted])
            squares = norms.double().square().sum().to(self.mesh.device)
        return all_reduce(squares, self.mesh.world).wait().sqrt().float()
