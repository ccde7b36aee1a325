"""Lets every rank learn what the others found, so that all go on, or fail, alike."""

import json
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from megalm.errors import UserError
from megalm.parallel.mesh import Group


def on_all_ranks(group: Group, work: Callable[[], Any], first_only: bool = False) -> list[Any]:
    """Every rank's result, which is JSON. If any rank's `work` raises a UserError, all raise the first one.

    With `first_only`, for large results, the other ranks get an empty list.
    """
    try:
        failed, message = False, json.dumps(work())
    except UserError as error:
        failed, message = True, json.dumps(str(error))
    data = torch.frombuffer(bytearray(message.encode()), dtype=torch.uint8)
    reports = _gather(group, torch.tensor([failed, len(data)], device="cpu"))
    failures, sizes = torch.stack(reports).T.tolist()
    padded = torch.cat([data, data.new_zeros(max(sizes) - len(data))])
    received = _gather(group, padded, first_only and not any(failures))
    results = [json.loads(row[:size].numpy().tobytes()) for row, size in zip(received, sizes, strict=False)]
    if any(failures):
        raise UserError(results[failures.index(1)])
    return results


def on_rank_zero(group: Group, work: Callable[[], Any]) -> Any:
    """Only the first rank does the work; all get its result, or its UserError."""
    return on_all_ranks(group, lambda: work() if group.rank == 0 else None)[0]


def _gather(group: Group, mine: torch.Tensor, first_only: bool = False) -> list[torch.Tensor]:
    if group.size == 1:
        return [mine]
    received = [] if first_only and group.rank else [torch.empty_like(mine) for _ in group.ranks]
    if first_only:
        dist.gather(mine, received or None, dst=group.ranks[0], group=group.handle)
    else:
        dist.all_gather(received, mine, group=group.handle)
    return received
