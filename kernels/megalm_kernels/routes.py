"""Sorts tokens' picks into groups, and moves rows between the tokens' order and the sorted one, in torch."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Routes:
    """A row for each pick, sorted by group and then by token. A group is an expert, or a rank that holds experts.

    Rows from `offsets[-1]` on belong to dropped picks. No operation uses their values, which may be uninitialised.
    """

    picks: Tensor  # int64 [tokens, k]: each pick's group. The number of groups marks a dropped pick.
    order: Tensor  # int64 [rows]: each row's index in the flattened picks.
    offsets: Tensor  # int32 [groups + 1]: the first row of each group.
    host_sizes: list[int] | None = None

    @classmethod
    def build(cls, picks: Tensor, groups: int) -> "Routes":
        """Sorts without a device sync. A token must not pick a group twice."""
        keys, order = picks.flatten().to(torch.int16).sort(stable=True)  # A radix sort's time grows with the width.
        edges = torch.arange(groups + 1, dtype=torch.int16, device=picks.device)
        return cls(picks, order, torch.searchsorted(keys, edges, out_int32=True))

    def with_sizes(self, sizes: list[int]) -> "Routes":
        """The same routes without rows for the dropped picks, given the groups' sizes that the host has read."""
        return replace(self, order=self.order[: sum(sizes)], host_sizes=sizes)

    @property
    def groups(self) -> int:
        return len(self.offsets) - 1

    @cached_property
    def sizes(self) -> list[int]:
        """Each group's number of rows. Unless `with_sizes` gave them, this waits for the device."""
        return self.offsets.diff().tolist() if self.host_sizes is None else self.host_sizes

    @cached_property
    def tokens(self) -> Tensor:
        """int64 [rows]: each row's token."""
        return self.order // self.picks.shape[1]

    @cached_property
    def places(self) -> Tensor:
        """int32 [tokens, k]: each pick's row, or -1 for a dropped pick."""
        rows = torch.arange(len(self.order), dtype=torch.int32, device=self.order.device)
        places = rows.new_empty(self.picks.numel()).scatter_(0, self.order, rows)
        return places.view_as(self.picks).masked_fill_(self.picks == self.groups, -1)

    def split(self, rows: Tensor) -> tuple[Tensor, ...]:
        """Each group's part of a tensor with an entry for each row."""
        return rows[: sum(self.sizes)].split(self.sizes)


def permute(x: Tensor, routes: Routes) -> Tensor:
    """Copies each token of `x` to its rows. Not differentiable: its backward pass is `combine`."""
    return x.index_select(0, routes.tokens)


def combine(rows: Tensor, routes: Routes) -> Tensor:
    """Sums each token's rows in fp32. Not differentiable: its backward pass is `permute`."""
    total = rows.new_zeros((len(routes.picks), rows.shape[1]), dtype=torch.float32)
    # A token is in a group at most once, so adding group by group has one order of additions even on a GPU.
    for tokens, part in zip(routes.split(routes.tokens), routes.split(rows), strict=True):
        total.index_add_(0, tokens, part.float())
    return total.to(rows.dtype)
