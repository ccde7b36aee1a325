"""Muon's step on one rank. The momentum is sharded like Adam's moments, and only the orthogonalisation moves data."""

import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import matrix_norm

from megalm.distributed.mesh import Group
from megalm.distributed.sharding import ParamSpec, rectangles
from megalm.optim.backend import BackendConfig
from megalm.optim.grad_sync import Fragment
from megalm.optim.muon.exchange import MatrixExchange, Piece
from megalm.optim.optimizers import HIDDEN, GradScale, Muon, optimizer_group

SMALLEST_NORM = 1e-7


def newton_schulz(batch: Tensor, coefficients: Iterable[tuple[float, float, float]], skipped: Tensor) -> Tensor:
    """Moves the singular values of each wide matrix near 1. It overwrites `batch`, and gives zeros if `skipped`."""
    norms = matrix_norm(batch, keepdim=True).clamp_(min=SMALLEST_NORM)
    x = batch.div_(norms.masked_fill_(skipped, math.inf))
    for a, b, c in coefficients:
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class _Matrices(NamedTuple):
    """This rank's share of the matrices that one group of ranks holds."""

    exchange: MatrixExchange
    fragments: list[int]  # Indices of the fragments that have pieces of these matrices.
    masters: list[Tensor]  # The master weights of each piece.
    factors: list[float]  # What each piece's update is multiplied by, besides the learning rate.


class ShardedMuon:
    """`masters` and `momenta` are this rank's fragments of the hidden matrices, of which it may have none.

    All ranks of a pipeline stage must create it, and step it, together.
    """

    def __init__(self, config: BackendConfig, masters: Sequence[Fragment], momenta: Sequence[Fragment]) -> None:
        self.rule = Muon.from_flags(config.optimizer)
        self.masters = masters
        self.momenta = momenta
        by_axes: dict[tuple[str, ...], list[ParamSpec]] = {}
        for spec in config.specs.values():
            if spec.param.trainable and optimizer_group(spec, config.optimizer.optimizer) == HIDDEN:
                by_axes.setdefault(spec.param.reduce_over, []).extend(part.param for part in spec.slices)
        # Under EP, experts have other holders. Each ZeRO group orthogonalises its own copy, so nothing leaves a group.
        self.groups = [self._plan(config, params, config.zero_groups(axes).holders) for axes, params in by_axes.items()]

    def _plan(self, config: BackendConfig, params: list[ParamSpec], group: Group) -> _Matrices:
        numbers = {param.name: number for number, param in enumerate(params)}
        fragments = [index for index, master in enumerate(self.masters) if master.spec.param.name in numbers]
        pieces, masters, factors = [], [], []
        for spec, start, flat, owned in (self.masters[index] for index in fragments):
            for part, (row, column), view in rectangles(spec, start, flat):
                # Only at stage 0 are a shard's replicas among the holders.
                source = (owned or bool(config.layout.zero_stage)) and spec.owns(part, config.mesh.tp.rank)
                pieces.append(Piece(numbers[part.param.name], row, column, view.shape[0], view.shape[1], int(source)))
                masters.append(view)
                factors.append(self.rule.factor(part.param.shape))
        shapes = [param.shape for param in params]
        exchange = MatrixExchange(shapes, pieces, group, config.mesh.device, _iteration_dtype(config))
        return _Matrices(exchange, fragments, masters, factors)

    @torch.no_grad()
    def step(self, gradients: Sequence[Tensor], lr: float, scale: GradScale) -> None:
        """Updates the master weights. `gradients` are cut like them, and are overwritten."""
        rule = self.rule
        device = gradients[0].device if gradients else scale.divisor.device  # Under offload this is the host.
        divisor = scale.divisor.to(device)
        skipped = scale.found_inf.to(device, torch.bool)
        decay = torch.where(skipped, 1.0, 1 - lr * rule.weight_decay)
        updates = []
        for master, momentum, grad in zip(self.masters, self.momenta, gradients, strict=True):
            # A skipped step averages the momentum with itself, so that the host need not read whether it is skipped.
            torch.where(skipped, momentum.flat, grad.div_(divisor), out=grad)
            momentum.flat.lerp_(grad, 1 - rule.momentum)
            update = grad.lerp_(momentum.flat, rule.momentum) if rule.nesterov else momentum.flat
            updates.append((master.spec, master.start, update))
            master.flat.mul_(decay)
        orthogonalise = partial(newton_schulz, coefficients=rule.coefficients, skipped=scale.found_inf.bool())
        for matrices in self.groups:
            views = [view for index in matrices.fragments for _, _, view in rectangles(*updates[index])]
            for index, result in matrices.exchange.map(orthogonalise, views, device):
                matrices.masters[index].add_(result, alpha=-lr * matrices.factors[index])


def _iteration_dtype(config: BackendConfig) -> torch.dtype:
    """A 16-bit run iterates in bf16 where the device has it. fp16's range is too narrow for the momentum."""
    has_bf16 = config.mesh.device.type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if config.dtype != torch.float32 and has_bf16 else torch.float32
