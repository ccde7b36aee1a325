"""Top-k routing in fp32, and the router's auxiliary losses."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megalm.distributed.collectives import all_reduce
from megalm.distributed.main_grad import MainGrad
from megalm.distributed.mesh import Group
from megalm.distributed.tensor_parallel import BuildContext
from megalm.models.moe.spec import RouterSpec
from megalm_kernels.autograd import direct
from megalm_kernels.matmul import add_product


class AuxLoss(NamedTuple):
    """The losses that each router adds in a training step. Both are means over the global batch's tokens."""

    balance_coeff: float
    per_sequence: bool  # Whether each sequence is balanced on its own, rather than the global batch.
    z_coeff: float
    scale: Tensor  # The loss scale, divided by the number of tokens in the global batch.
    counts_load: bool = False  # The DP ranks' micro-batches are the whole global batch, and give the router its load.


@dataclass(frozen=True)
class Routing:
    """What the routers need to know about the tokens that this rank routes in a micro-batch."""

    sequences: Tensor  # int64 [tokens]: the number of each token's sequence. Padding has the number `count`.
    count: int
    padding: Tensor | None  # bool [tokens, 1], or None if there is no padding.
    # The routers that have counted these tokens, so that recomputation counts nothing twice. None turns counting off.
    counted: set["Router"] | None = None
    loss: AuxLoss | None = None


class RouterSums(NamedTuple):
    """Views of a router's sums over a step's tokens, which are along the last dimension of one fp64 tensor."""

    picks: Tensor  # How often each expert was picked.
    probabilities: Tensor  # Each expert's probability.
    sequence_balance: Tensor
    z_loss: Tensor

    @classmethod
    def of(cls, sums: Tensor) -> "RouterSums":
        experts = (sums.shape[-1] - 2) // 2
        return cls(*sums.split([experts, experts, 1, 1], -1))


@direct
class _Logits(torch.autograd.Function):
    """A linear layer whose result is never rounded to 16 bits, and which saves no fp32 copy of its input."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, main_grad: MainGrad | None) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        ctx.main_grad = main_grad
        logits = hidden.new_zeros((len(hidden), len(weight)), dtype=torch.float32)
        add_product(logits, hidden, weight.T, may_overflow=True)
        return logits

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight = ctx.saved_tensors
        grad = grad.to(hidden.dtype)
        if ctx.main_grad:
            add_product(ctx.main_grad.buffer, grad.T, hidden)
        return grad @ weight, grad.T @ hidden if ctx.needs_input_grad[1] and not ctx.main_grad else None, None


@direct
class _WithLoss(torch.autograd.Function):
    """Passes `value` on, and adds `loss` to whatever is differentiated. Any pipeline stage can add a loss this way."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, loss: Tensor) -> Tensor:
        return value

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, grad.new_ones(())


class Router(nn.Module):
    def __init__(self, spec: RouterSpec, build: BuildContext) -> None:
        super().__init__()
        self.spec = spec
        self.mesh = build.mesh
        self.weight = build.parameter("weight")
        self.main_grad = build.main_grad()
        self.expert_bias = build.buffer("expert_bias") if spec.expert_bias else None
        self.load = build.buffer("load")  # Each expert's share of the picks in this global batch, or in the last.
        self.sums = build.buffer("sums")

    def forward(self, hidden: Tensor, routing: Routing | None) -> tuple[Tensor, Tensor]:
        """Each token's picks and their fp32 weights, as [tokens, k]. Padding picks the expert after the last."""
        spec = self.spec
        logits = _Logits.apply(hidden, self.weight, self.main_grad)
        scores = logits.sigmoid() if spec.sigmoid else logits.softmax(1)
        ranked = logits.detach() if self.expert_bias is None else scores.detach() + self.expert_bias
        picks = ranked.topk(spec.top_k, sorted=False).indices
        weights = scores.gather(1, picks)
        if spec.normalize:
            weights = _normalized(weights)
        if spec.scaling_factor != 1:
            weights = weights * spec.scaling_factor
        if routing and routing.padding is not None:
            picks = picks.masked_fill(routing.padding, spec.experts)
        if routing and routing.counted is not None:
            loss = self._count(logits, _normalized(scores) if spec.sigmoid else scores, picks, routing)
            weights = weights if loss is None else _WithLoss.apply(weights, loss)
        return picks, weights

    def _count(self, logits: Tensor, probabilities: Tensor, picks: Tensor, routing: Routing) -> Tensor | None:
        """Adds the tokens to this step's sums. Returns their share of the scaled auxiliary losses, if any are on."""
        experts, aux = self.spec.experts, routing.loss
        z_losses = logits.logsumexp(1, keepdim=True).square() if aux and aux.z_coeff else logits.new_zeros((1, 1))
        if routing.padding is not None:
            probabilities = probabilities.masked_fill(routing.padding, 0)
            z_losses = z_losses.masked_fill(routing.padding, 0)
        probability_sums = probabilities.sum(0)
        z_loss = z_losses.sum(0)
        sequence_balance = torch.zeros_like(z_loss)
        if aux and aux.per_sequence:
            loads = self._sequence_loads(picks, routing)[routing.sequences]
            sequence_balance = experts * (loads * probabilities).sum().unsqueeze(0)
        assert routing.counted is not None
        if self not in routing.counted:
            routing.counted.add(self)
            counts = _histogram(picks, experts + 1)[:experts]
            self.sums += torch.cat([counts, probability_sums, sequence_balance, z_loss]).detach()
            if aux and aux.counts_load:
                self.load.copy_(_shares(counts, self.mesh.tp, self.mesh.dp_cp))
        if aux is None or not (aux.balance_coeff or aux.z_coeff):
            return None
        balance = sequence_balance if aux.per_sequence else (experts * self.load * probability_sums).sum()
        return ((aux.balance_coeff * balance + aux.z_coeff * z_loss) * aux.scale).sum()

    def _sequence_loads(self, picks: Tensor, routing: Routing) -> Tensor:
        """[sequences + 1, experts]: each expert's share of a sequence's picks, on all the ranks that split it."""
        width = self.spec.experts + 1
        counts = _histogram(picks + width * routing.sequences[:, None], (routing.count + 1) * width)
        return _shares(counts.view(-1, width)[:, :-1], self.mesh.tp, self.mesh.cp)


def _shares(counts: Tensor, *groups: Group) -> Tensor:
    """Sums the experts' counts over the groups, perhaps in place, and divides them by their total."""
    for group in groups:
        counts = all_reduce(counts, group).wait()
    return F.normalize(counts, p=1, dim=-1)


def _normalized(scores: Tensor) -> Tensor:
    return scores / (scores.sum(1, keepdim=True) + 1e-20)


def _histogram(values: Tensor, size: int) -> Tensor:
    """torch.bincount in fp32, without its device sync."""
    flat = values.flatten()
    return flat.new_zeros(size).scatter_add_(0, flat, torch.ones_like(flat)).float()
