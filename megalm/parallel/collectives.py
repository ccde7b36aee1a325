"""Collectives over a Group, along the first dimension. Each starts at once, and `wait` gives its result."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from megalm.parallel.mesh import Group

_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class Pending(NamedTuple):
    result: Tensor
    group: Group
    work: Any = None

    def wait(self, reason: str = "comm") -> Tensor:
        if self.work is not None:
            with self.group.stopwatch.timing(reason):
                self.work.wait()
        return self.result


def _start(operation: Callable[..., Any], group: Group, result: Tensor, *inputs: Tensor) -> Pending:
    if torch.compiler.is_compiling():  # The compiler places the wait itself.
        operation(result, *inputs, group=group.handle)
        return Pending(result, group)
    return Pending(result, group, operation(result, *inputs, group=group.handle, async_op=True))


def all_reduce(tensor: Tensor, group: Group) -> Pending:
    """In place, if the tensor is contiguous: gloo is silently wrong on any other."""
    return _start(dist.all_reduce, group, tensor.contiguous()) if group.size > 1 else Pending(tensor, group)


def all_gather(tensor: Tensor, group: Group, out: Tensor | None = None) -> Pending:
    if group.size == 1:
        return Pending(tensor, group)
    out = tensor.new_empty((group.size * len(tensor), *tensor.shape[1:])) if out is None else out
    return _start(_all_gather, group, out, tensor.contiguous())


def reduce_scatter(tensor: Tensor, group: Group, out: Tensor | None = None) -> Pending:
    if group.size == 1:
        return Pending(tensor, group)
    out = tensor.new_empty((len(tensor) // group.size, *tensor.shape[1:])) if out is None else out
    return _start(_reduce_scatter, group, out, tensor.contiguous())


def all_to_all(tensor: Tensor, group: Group) -> Pending:
    tensor = tensor.contiguous()
    return _start(dist.all_to_all_single, group, torch.empty_like(tensor), tensor)


def broadcast(tensor: Tensor, group: Group, source: int) -> Pending:
    if group.size == 1:
        return Pending(tensor, group)
    tensor = tensor.contiguous()
    return Pending(tensor, group, dist.broadcast(tensor, group.ranks[source], group.handle, async_op=True))


def send(tensor: Tensor, group: Group, peer: int) -> Pending:
    tensor = tensor.contiguous()
    return Pending(tensor, group, dist.isend(tensor, group.ranks[peer], group.handle))


def receive(out: Tensor, group: Group, peer: int) -> Pending:
    return Pending(out, group, dist.irecv(out, group.ranks[peer], group.handle))


def host_all_reduce(values: Any, host: Group, largest: bool = False) -> np.ndarray:
    """The sum, or the largest, of each number over all ranks. It never touches the device."""
    array = np.array(values, dtype=np.float64)
    if host.size > 1:
        dist.all_reduce(torch.from_numpy(array), dist.ReduceOp.MAX if largest else dist.ReduceOp.SUM, host.handle)
    return array
