"""The single-process reference for each training step, and the tolerance within which a parallel layout must match it.

The tolerance is measured. The plain model runs in the run's precision and in a higher one, and the layout's error
against the higher-precision result may be ROUNDING_MARGIN times the plain model's own error.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from megalm.config.settings import OptimizerFlags
from megalm.data.example import Example
from megalm.models.config import ModelConfig
from megalm.models.lora import lora_trains
from megalm.optim.optimizers import Muon
from megalm.verify.muon import muon_update
from megalm.verify.plain import PlainDecoder
from megalm.verify.plain_balance import Picks, PlainBalance
from megalm.verify.plain_dpo import PlainDpo

Tensors = Mapping[str, Tensor]
ULP = torch.finfo(torch.float32).eps
UPDATE_TOLERANCE = 1e-3
ROUNDING_MARGIN = 5
# For each training dtype: the higher-precision dtype of the reference, and the minimum relative tolerance.
PRECISIONS = {
    torch.float32: (torch.float64, 1e-5),
    torch.float16: (torch.float32, 2e-3),
    torch.bfloat16: (torch.float32, 1.6e-2),
}


class Check(NamedTuple):
    what: str
    parameter: str
    error: float  # `error`, `allowed` and `size` are L2 norms.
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
    """The layout's loss and gradient norm in a step, and its unsharded weights and gradient averages after it."""

    loss: float
    norm: float
    weights: Tensors
    moments: Tensors  # Adam's first moment, or Muon's momentum.
    picks: Sequence[Picks] = ()  # In a sparse model, the experts that each example's tokens picked.
    reference_picks: Sequence[Picks] = ()  # The same in DPO's reference model.


class Reference:
    def __init__(
        self,
        config: ModelConfig,
        flags: OptimizerFlags,
        dtype: torch.dtype,
        weights: Tensors,
        balance: PlainBalance,
        z_loss_coeff: float = 0.0,
        dpo: PlainDpo | None = None,
    ) -> None:
        self.config, self.flags, self.dtype = config, flags, dtype
        self.balance = balance
        self.z_loss_coeff = z_loss_coeff
        self.dpo = dpo  # Takes the place of the next-token loss.
        self.expert_biases = {name: weight for name, weight in weights.items() if name.endswith("expert_bias")}
        self.frozen = {name: weight for name, weight in weights.items() if config.lora and not lora_trains(name)}
        untrained = self.expert_biases.keys() | self.frozen.keys()
        self.weights = {name: weight.clone() for name, weight in weights.items() if name not in untrained}
        self.moments: Tensors = {name: torch.zeros_like(weight) for name, weight in self.weights.items()}
        decay_all = flags.weight_decay_on == "all"
        self.muon = Muon.from_flags(flags)
        matrices = (name for name, weight in weights.items() if name.startswith("layers.") and weight.dim() > 1)
        self.hidden = set(matrices) if flags.optimizer == "muon" else set()  # The parameters that Muon trains.
        groups = [
            {"params": [weight], "weight_decay": flags.weight_decay if weight.dim() > 1 or decay_all else 0.0}
            for name, weight in self.weights.items()
            if name not in self.hidden
        ] or [{"params": []}]  # Under LoRA, Muon may train everything.
        betas = (flags.adam_beta1, flags.adam_beta2)
        self.optimizer = torch.optim.AdamW(groups, flags.lr, betas, flags.adam_eps, foreach=False)

    def step(self, examples: Sequence[Example], scale: float, observed: Observed) -> list[Check]:
        """Check one step. Gradients are listed first, in backward order, so the first failure is nearest its cause."""
        exact_dtype, tolerance = PRECISIONS[self.dtype]
        if self.dpo and self.dpo.frozen_dtype:
            tolerance = max(tolerance, PRECISIONS[self.dpo.frozen_dtype][1])
        picks = observed.picks
        if picks:
            self.balance.start_step(picks)
        loss, gradients, rankings = self._differentiate(examples, observed, exact_dtype, 1.0)
        rounded_loss, rounded_grads, rounded_rankings = self._differentiate(examples, observed, self.dtype, scale)
        while scale > 1 and not _global_norm(rounded_grads).isfinite():
            scale /= 4
            rounded_loss, rounded_grads, _ = self._differentiate(examples, observed, self.dtype, scale)

        def check(what: str, name: str, actual: Tensor, exact: Tensor, rounded: Tensor, slack: float = 0.0) -> Check:
            rounding = _norm((rounded - exact).nan_to_num(0, 0, 0))
            allowed = max(tolerance * _norm(exact), ROUNDING_MARGIN * rounding) + slack
            return Check(what, name, _norm(actual - exact), allowed, _norm(exact))

        # Recover the clipped gradient from the change in its moving average, which every optimizer backend keeps.
        betas = {name: self.muon.momentum if name in self.hidden else self.flags.adam_beta1 for name in self.weights}
        limit = self.flags.clip_grad
        moments = observed.moments
        clipped = {
            name: (moments[name].double() - beta * self.moments[name].double()) / (1 - beta)
            for name, beta in betas.items()
        }
        unclip = max(1.0, (observed.norm + 1e-6) / limit) if limit else 1.0
        slack = {name: 2 * ULP * _norm(moments[name]) * unclip / (1 - beta) for name, beta in betas.items()}
        checks = [_check_picks(layer, picks, rankings[layer], rounded_rankings[layer]) for layer in rankings]
        checks += [
            check("gradient", name, clipped[name] * unclip, gradients[name], rounded_grads[name], slack[name])
            for name in reversed(self.weights)
        ]
        checks.append(check("loss", "", loss.new_tensor(observed.loss), loss, rounded_loss))
        norm, rounded_norm = _global_norm(gradients), _global_norm(rounded_grads)
        checks.append(check("gradient norm", "", loss.new_tensor(observed.norm), norm, rounded_norm))
        self.moments = {name: moments[name] for name in self.weights}
        checks += self._update(clipped, observed.weights)
        checks += [
            Check("update", name, _norm(observed.weights[name] - was), 0, 0) for name, was in self.frozen.items()
        ]
        return checks if self.config.lora else checks + self._update_expert_biases(observed.weights)

    def _differentiate(
        self, examples: Sequence[Example], observed: Observed, dtype: torch.dtype, scale: float
    ) -> tuple[Tensor, Tensors, Tensors]:
        """The loss, the gradients, and each sparse layer's ranking of the experts for every token."""
        leaves = {name: weight.to(dtype, copy=True).requires_grad_() for name, weight in self.weights.items()}
        frozen = {name: weight.to(dtype) for name, weight in self.frozen.items()}
        model = PlainDecoder(self.config, frozen | leaves | self.expert_biases)
        total = sum(float(e.weights.sum(dtype="float64")) for e in examples)
        sums = {name: torch.zeros_like(leaf, dtype=model.reduce_dtype) for name, leaf in leaves.items()}
        losses = []
        rankings = []
        for number, example in enumerate(examples):
            picked = observed.picks[number] if observed.picks else {}
            if self.dpo:
                reference_picks = observed.reference_picks[number] if picked else {}
                loss = trained = self.dpo(model, example, picked, reference_picks, examples, exact=dtype != self.dtype)
            else:
                loss = model.loss(example, picked) / (total or 1)
                trained = loss + self.z_loss_coeff * model.z_loss / (total or 1)
            scaled = (trained + self.balance.loss(model.router_logits, picked) if picked else trained) * scale
            rankings.append(dict(model.rankings))
            for summed, part in zip(sums.values(), torch.autograd.grad(scaled, [*leaves.values()]), strict=True):
                summed.add_(part, alpha=1 / scale)
            losses.append(loss.detach().double())
        joined = {layer: torch.cat([each[layer] for each in rankings]) for layer in model.rankings}
        return torch.stack(losses).sum(), sums, joined

    def _update_expert_biases(self, actual: Tensors) -> list[Check]:
        checks = []
        for name, update in self.balance.bias_updates().items():
            error = _norm(actual[name] - self.expert_biases[name] - update)
            checks.append(Check("update", name, error, 2 * ULP * (_norm(actual[name]) + _norm(update)), _norm(update)))
            self.expert_biases[name] = actual[name]
        return checks

    def _update(self, gradients: Tensors, actual: Tensors) -> list[Check]:
        """Check the update using the layout's gradients: Adam amplifies a tiny gradient's rounding to a full step."""
        before = {name: weight.clone() for name, weight in self.weights.items()}
        for name, weight in self.weights.items():
            weight.grad = gradients[name].float()
        self.optimizer.step()
        checks = []
        for name, weight in self.weights.items():
            if name in self.hidden:
                checks += self._check_muon(name, gradients[name], actual[name])
            else:
                size = _norm(weight - before[name])
                allowed = UPDATE_TOLERANCE * size + 2 * ULP * _norm(weight)
                checks.append(Check("update", name, _norm(actual[name] - weight), allowed, size))
            weight.copy_(actual[name])  # Adopt the layout's weights, so rounding error does not accumulate.
        return checks

    def _check_muon(self, name: str, gradient: Tensor, actual: Tensor) -> list[Check]:
        """Check the whole update, and then its part along the momentum's large singular values.

        The iterations amplify rounding where those are small, so in 16 bits only the second check is tight.
        """
        lr, weight, momentum = self.flags.lr, self.weights[name], self.moments[name]
        dtypes = (PRECISIONS[self.dtype][0], torch.float32 if self.dtype == torch.float32 else torch.bfloat16)
        exact, rounded = (lr * muon_update(self.muon, gradient, momentum, dtype) for dtype in dtypes)
        change = exact + lr * self.flags.weight_decay * weight
        differences = (actual - (weight - change), rounded - exact, change)
        unit = momentum / max(_norm(momentum), 1e-30)
        along = [x @ unit.T if unit.shape[0] <= unit.shape[1] else unit.T @ x for x in differences]
        slack = 2 * ULP * _norm(weight)
        return [
            Check("update", name, error, max(UPDATE_TOLERANCE * size, ROUNDING_MARGIN * rounding) + slack, size)
            for error, rounding, size in (map(_norm, differences), map(_norm, along))
        ]


def _check_picks(layer: str, picks: Sequence[Picks], exact: Tensor, rounded: Tensor) -> Check:
    """A token may pass over an expert only for one whose score is as high, up to the rounding of both."""
    picked = torch.cat([example[layer] for example in picks])
    regret = exact.scatter(1, picked, -torch.inf).amax(1) - exact.gather(1, picked).amin(1)
    size = float(exact.abs().max())
    rounding = max(ULP * size, float((rounded - exact).abs().max()))
    return Check("routing", layer, max(0.0, float(regret.max())), 2 * ROUNDING_MARGIN * rounding, size)


def _norm(tensor: Tensor) -> float:
    return float(tensor.double().norm())


def _global_norm(gradients: Tensors) -> Tensor:
    return torch.stack([gradient.double().norm() for gradient in gradients.values()]).norm()
