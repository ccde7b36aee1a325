"""Expert parallelism: the all-to-alls that take tokens to the ranks of their experts, and bring the results back.

A token travels to a rank once, however many of that rank's experts it picked, and the rank returns their weighted sum.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megalm.distributed.collectives import Collective, Pending, all_gather, all_to_all, uneven_all_to_all
from megalm.distributed.main_grad import WeightGradStore
from megalm.distributed.mesh import Group, Mesh
from megalm_kernels import Kernels
from megalm_kernels.autograd import direct
from megalm_kernels.routes import Routes


def split_tokens(hidden: Tensor, mesh: Mesh) -> Tensor:
    """The tokens that this rank routes. TP ranks route different ones, even without sequence parallelism."""
    return Collective.apply(hidden, mesh, _own_part, _all_parts) if _replicated(mesh) else hidden


def join_tokens(part: Tensor, mesh: Mesh) -> Tensor:
    """The inverse of `split_tokens`."""
    return Collective.apply(part, mesh, _all_parts, _own_part) if _replicated(mesh) else part


def _replicated(mesh: Mesh) -> bool:
    return mesh.tp.size > 1 and not mesh.layout.sequence_parallel


def _own_part(whole: Tensor, mesh: Mesh) -> Tensor:
    return whole.chunk(mesh.tp.size)[mesh.tp.rank]


def _all_parts(part: Tensor, mesh: Mesh) -> Tensor:
    return all_gather(part, mesh.tp).wait()


class TokenDispatcher:
    """One layer's exchange for one micro-batch. All EP ranks must make the same calls, even those with no tokens.

    Whatever is computed between `start` and `wait` overlaps the all-to-all, in the backward pass too.
    """

    def __init__(
        self, picks: Tensor, experts: int, group: Group, kernels: Kernels, wgrad_store: WeightGradStore | None
    ) -> None:
        """`picks` is [tokens, k], with the value `experts` for padding. The host waits once, to read the counts."""
        self.picks = picks
        self.group = group
        self.kernels = kernels
        self.wgrad_store = wgrad_store
        self.local_experts = experts // group.size
        ranks = picks // self.local_experts
        repeated = (ranks[:, :, None] == ranks[:, None, :]).tril(-1).any(2)
        to_ranks = Routes.build(ranks.masked_fill(repeated, group.size), group.size)

        flat = picks.flatten()
        by_expert = flat.new_zeros(experts + 1).scatter_add_(0, flat, torch.ones_like(flat))[:experts]
        sent = torch.cat([to_ranks.offsets.diff()[:, None], by_expert.view(group.size, -1)], 1)
        received = all_to_all(sent, group).wait()
        counts = torch.cat([sent[:, 0], received[:, 0], received[:, 1:].sum(0)]).tolist()
        self.to_ranks = to_ranks.with_sizes(counts[: group.size])
        self.arriving = counts[group.size : 2 * group.size]  # The tokens from each rank.
        self.expert_sizes = counts[2 * group.size :]
        self.in_flight: list[Pending] = []

    def start(self, hidden: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Starts sending the tokens. The picks travel in one fp32 tensor with their weights."""
        return _Start.apply(self, hidden, torch.cat([weights, self.picks.float()], 1))

    def wait(self, started: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor, Routes]:
        """The hidden states, weights and routes of the tokens that picked an expert of this rank."""
        hidden, choices = _Wait.apply(self, *started)
        weights, picks = choices.tensor_split(2, 1)
        local = own_picks(picks.long(), self.group.rank * self.local_experts, self.local_experts)
        return hidden, weights, Routes.build(local, self.local_experts).with_sizes(self.expert_sizes)

    def combine(self, results: Tensor) -> Tensor:
        """Sends the results back, and sums them for each token."""
        return _Combine.apply(self, results)

    def send(self, per_token: Tensor) -> Pending:
        rows = self.kernels.permute(per_token, self.to_ranks)
        return uneven_all_to_all(rows, self.group, self.to_ranks.sizes, self.arriving)

    def send_back(self, rows: Tensor) -> Pending:
        return uneven_all_to_all(rows, self.group, self.arriving, self.to_ranks.sizes)

    def summed(self, returning: Pending) -> Tensor:
        return self.kernels.combine(returning.wait(), self.to_ranks)

    def take(self, finish: Callable[[Pending], Tensor]) -> tuple[Tensor, ...]:
        """Finishes the transfers in flight. Keeping none of them lets autograd alone decide when memory is freed."""
        in_flight, self.in_flight = self.in_flight, []
        return tuple(map(finish, in_flight))


def own_picks(picks: Tensor, first: int, count: int) -> Tensor:
    """Numbers the picks of the `count` experts from `first` on from zero, and drops the others."""
    local = picks - first
    return local.masked_fill_((local < 0) | (local >= count), count)


@direct
class _Start(torch.autograd.Function):
    """Returns placeholders, which only tie `_Wait` to this node."""

    @staticmethod
    def forward(ctx: Any, dispatcher: TokenDispatcher, *per_token: Tensor) -> tuple[Tensor, ...]:
        ctx.dispatcher = dispatcher
        dispatcher.in_flight = [dispatcher.send(tensor) for tensor in per_token]
        return tuple(tensor.new_empty(0) for tensor in per_token)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.dispatcher.take(ctx.dispatcher.summed)


@direct
class _Wait(torch.autograd.Function):
    """Autograd runs later nodes first, so the work between `_Start` and this node also lies between their backwards."""

    @staticmethod
    def forward(ctx: Any, dispatcher: TokenDispatcher, *_: Tensor) -> tuple[Tensor, ...]:
        ctx.dispatcher = dispatcher
        return dispatcher.take(Pending.wait)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        ctx.dispatcher.in_flight = [ctx.dispatcher.send_back(grad) for grad in grads]
        if ctx.dispatcher.wgrad_store:  # The experts have postponed their wgrads, to overlap this all-to-all.
            ctx.dispatcher.wgrad_store.flush()
        return None, *(grad.new_empty(0) for grad in grads)


@direct
class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dispatcher: TokenDispatcher, results: Tensor) -> Tensor:
        ctx.dispatcher = dispatcher
        return dispatcher.summed(dispatcher.send_back(results))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, ctx.dispatcher.send(grad).wait()


def experts_for_decoding(held: Tensor, experts: int, mesh: Mesh) -> Tensor:
    """This TP rank's share of a layer's stacked expert matrices, from those that each EP rank holds.

    Replicas generate independently of each other, so they cannot exchange tokens. The result is a view unless it has
    to be all-gathered, which all EP ranks then do together.
    """
    if mesh.ep.size == mesh.tp.size:
        return held
    first, count = mesh.tp_rank.span(experts)
    share = all_gather(held, mesh.ep).wait().unflatten(0, (experts, -1))[first : first + count].flatten(0, 1)
    return share.clone() if mesh.ep.size > 1 and count < experts else share
