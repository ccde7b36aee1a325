"""Collectives over a Group. Those on tensors work along dimension 0, start at once, and give their result on `wait`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from megalm.distributed.mesh import Group, Mesh

_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
# The process group's own methods. A layer has ten of these collectives, and torch's wrappers double the host's time.
_RENAMED = hasattr(dist.ProcessGroup, "all_gather_single")
_ALL_GATHER = "all_gather_single" if _RENAMED else "_allgather_base"
_REDUCE_SCATTER = "reduce_scatter_single" if _RENAMED else "_reduce_scatter_base"


class Pending(NamedTuple):
    result: Tensor
    group: Group
    work: Any = None

    def wait(self, reason: str = "comm") -> Tensor:
        if self.work is None:
            return self.result
        if self.group.stopwatch.running:
            with self.group.stopwatch.timing(reason):
                self.work.wait()
        else:
            self.work.wait()
        return self.result


def _start(operation: Callable[..., Any], group: Group, result: Tensor, *inputs: Tensor) -> Pending:
    if torch.compiler.is_compiling():  # The compiler places the wait itself.
        operation(result, *inputs, group=group.handle)
        return Pending(result, group)
    return Pending(result, group, operation(result, *inputs, group=group.handle, async_op=True))


def all_reduce(tensor: Tensor, group: Group) -> Pending:
    """Sums a contiguous tensor in place. Any other is copied first, because gloo is silently wrong on it."""
    return _start(dist.all_reduce, group, tensor.contiguous()) if group.size > 1 else Pending(tensor, group)


def all_gather(tensor: Tensor, group: Group, out: Tensor | None = None) -> Pending:
    size = group.size
    if size == 1:
        return Pending(tensor, group)
    if out is None:
        rows, *rest = tensor.shape
        out = tensor.new_empty(size * rows, *rest)
    if torch.compiler.is_compiling():
        return _start(_all_gather, group, out, tensor.contiguous())
    return Pending(out, group, getattr(group.handle, _ALL_GATHER)(out, tensor.contiguous()))


def reduce_scatter(tensor: Tensor, group: Group, out: Tensor | None = None) -> Pending:
    size = group.size
    if size == 1:
        return Pending(tensor, group)
    if out is None:
        rows, *rest = tensor.shape
        out = tensor.new_empty(rows // size, *rest)
    if torch.compiler.is_compiling():
        return _start(_reduce_scatter, group, out, tensor.contiguous())
    return Pending(out, group, getattr(group.handle, _REDUCE_SCATTER)(out, tensor.contiguous()))


def all_to_all(tensor: Tensor, group: Group) -> Pending:
    tensor = tensor.contiguous()
    return _start(dist.all_to_all_single, group, torch.empty_like(tensor), tensor)


def uneven_all_to_all(tensor: Tensor, group: Group, sent: list[int], received: list[int]) -> Pending:
    """`sent` and `received` are the numbers of rows for and from each rank. Any of them may be zero."""
    out = tensor.new_empty((sum(received), *tensor.shape[1:]))
    work = dist.all_to_all_single(out, tensor.contiguous(), received, sent, group=group.handle, async_op=True)
    return Pending(out, group, work)


def ring_shift(tensor: Tensor, group: Group, out: Tensor | None = None) -> Pending:
    """Sends to the next rank and receives from the previous one. As one collective, that cannot deadlock on NCCL."""
    sent, received = [0] * group.size, [0] * group.size
    sent[(group.rank + 1) % group.size] = received[group.rank - 1] = len(tensor)
    out = torch.empty_like(tensor) if out is None else out
    return Pending(out, group, dist.all_to_all_single(out, tensor, received, sent, group=group.handle, async_op=True))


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


class Collective(torch.autograd.Function):
    """A differentiable collective: `forward(tensor, mesh)` in the forward pass, and `backward` on its gradient."""

    @staticmethod
    def forward(
        ctx: Any, tensor: Tensor, mesh: Mesh, forward: Callable[..., Tensor], backward: Callable[..., Tensor]
    ) -> Tensor:
        ctx.mesh = mesh
        ctx.collective = backward
        return forward(tensor, mesh)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.collective(grad, ctx.mesh), None, None, None


def all_reduce_numbers(values: Any, mesh: Mesh) -> np.ndarray:
    """Sums the hosts' numbers over all ranks, on the devices' network. The host waits for the device."""
    array = np.array(values, dtype=np.float64)
    if mesh.world.size == 1 or not array.size:
        return array
    return all_reduce(torch.from_numpy(array).to(mesh.device), mesh.world).wait().cpu().numpy()
