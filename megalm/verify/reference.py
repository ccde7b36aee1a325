"""One process's answer for each step, and how far a layout may be from it.

Rounding is told from a fault by measuring it: the plain model runs in the run's precision and in a wider one, and the
layout may miss the second by a few times as much as the first does.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from megalm.config.settings import OptimizerFlags
from megalm.data.example import Example
from megalm.models.config import ModelConfig
from megalm.verify.plain import PlainDecoder

Tensors = Mapping[str, Tensor]
ULP = torch.finfo(torch.float32).eps
UPDATE_TOLERANCE = 1e-3
ROUNDINGS = 5
# For each precision: the wider one, and the relative error that is allowed however little the plain model rounds.
PRECISIONS = {
    torch.float32: (torch.float64, 1e-5),
    torch.float16: (torch.float32, 2e-3),
    torch.bfloat16: (torch.float32, 1.6e-2),
}


class Check(NamedTuple):
    what: str
    parameter: str
    error: float  # These three are Euclidean norms.
    allowed: float
    size: float

    @property
    def passed(self) -> bool:
        return self.error <= self.allowed  # NaN fails.

    @property
    def relative(self) -> float:
        return self.error / max(self.size, self.allowed, 1e-30)


@dataclass(frozen=True)
class Observed:
    """What the layout did in a step, as whole tensors."""

    loss: float
    norm: float
    weights: Tensors
    moments: Tensors


class Reference:
    def __init__(self, config: ModelConfig, flags: OptimizerFlags, dtype: torch.dtype, weights: Tensors) -> None:
        self.config, self.flags, self.dtype = config, flags, dtype
        self.weights = {name: weight.clone() for name, weight in weights.items()}
        self.moments: Tensors = {name: torch.zeros_like(weight) for name, weight in weights.items()}
        groups = [
            {
                "params": [weight],
                "weight_decay": flags.weight_decay * (weight.dim() > 1 or flags.weight_decay_on == "all"),
            }
            for weight in self.weights.values()
        ]
        betas = (flags.adam_beta1, flags.adam_beta2)
        self.optimizer = torch.optim.AdamW(groups, flags.lr, betas, flags.adam_eps, foreach=False)

    def step(self, examples: Sequence[Example], scale: float, seen: Observed) -> list[Check]:
        """Gradients come first, in the order of the backward pass: the first that differs is nearest to the cause."""
        wide, tolerance = PRECISIONS[self.dtype]
        loss, gradients = self._differentiate(examples, wide, 1.0)
        rough_loss, rough = self._differentiate(examples, self.dtype, scale)
        while scale > 1 and not _total(rough).isfinite():
            scale /= 4
            rough_loss, rough = self._differentiate(examples, self.dtype, scale)

        def check(what: str, name: str, theirs: Tensor, exact: Tensor, rounded: Tensor, slack: float = 0.0) -> Check:
            rounding = _norm((rounded - exact).nan_to_num(0, 0, 0))
            allowed = max(tolerance * _norm(exact), ROUNDINGS * rounding) + slack
            return Check(what, name, _norm(theirs - exact), allowed, _norm(exact))

        # Every back end keeps Adam's first moment, and the clipped gradient follows from its change.
        beta, limit = self.flags.adam_beta1, self.flags.clip_grad
        clipped = {
            name: (seen.moments[name].double() - beta * m.double()) / (1 - beta) for name, m in self.moments.items()
        }
        excess = max(1.0, (seen.norm + 1e-6) / limit) if limit else 1.0
        slack = {name: 2 * ULP * _norm(moment) * excess / (1 - beta) for name, moment in seen.moments.items()}
        checks = [
            check("gradient", name, clipped[name] * excess, gradients[name], rough[name], slack[name])
            for name in reversed(self.weights)
        ]
        checks.append(check("loss", "", loss.new_tensor(seen.loss), loss, rough_loss))
        checks.append(check("gradient norm", "", loss.new_tensor(seen.norm), _total(gradients), _total(rough)))
        self.moments = seen.moments
        return checks + self._update(clipped, seen.weights)

    def _differentiate(self, examples: Sequence[Example], dtype: torch.dtype, scale: float) -> tuple[Tensor, Tensors]:
        leaves = {name: weight.to(dtype, copy=True).requires_grad_() for name, weight in self.weights.items()}
        model, total = PlainDecoder(self.config, leaves), sum(float(e.weights.sum(dtype="float64")) for e in examples)
        sums = {name: torch.zeros_like(leaf, dtype=model.wide) for name, leaf in leaves.items()}
        losses = []
        for example in examples:
            loss = model.loss(example) / (total or 1)
            for summed, part in zip(sums.values(), torch.autograd.grad(loss * scale, [*leaves.values()]), strict=True):
                summed.add_(part, alpha=1 / scale)
            losses.append(loss.detach().double())
        return torch.stack(losses).sum(), sums

    def _update(self, gradients: Tensors, theirs: Tensors) -> list[Check]:
        """From the layout's own gradients, since Adam blows the rounding in a tiny gradient up to a whole step."""
        before = {name: weight.clone() for name, weight in self.weights.items()}
        for name, weight in self.weights.items():
            weight.grad = gradients[name].float()
        self.optimizer.step()
        checks = []
        for name, weight in self.weights.items():
            size = _norm(weight - before[name])
            allowed = UPDATE_TOLERANCE * size + 2 * ULP * _norm(weight)
            checks.append(Check("update", name, _norm(theirs[name] - weight), allowed, size))
            weight.copy_(theirs[name])  # So that rounding does not add up over the steps.
        return checks


def _norm(tensor: Tensor) -> float:
    return float(tensor.double().norm())


def _total(gradients: Tensors) -> Tensor:
    return torch.stack([gradient.double().norm() for gradient in gradients.values()]).norm()
