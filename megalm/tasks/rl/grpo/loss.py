"""GRPO's advantages, and its losses under TRL's names."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from megalm.data.batch import Batch
from megalm.distributed.collectives import all_reduce
from megalm.models.heads import LMHead
from megalm.tasks.rl.grpo.config import CLIPPED, GrpoFlags, GrpoSettings
from megalm.tasks.rl.rewards.scoring import std_of
from megalm.training.objective import Loss, Objective

STD_EPSILON = 1e-4
VESPO_LOG_WEIGHTS = (math.log(1e-8), 20.0)


def group_advantages(scores: np.ndarray, scale: str) -> np.ndarray:
    """From [prompts, generations] scores to advantages. A completion with no score, which is NaN, gets 0."""
    masked = np.ma.masked_invalid(scores)
    # The mean of equal scores may be off by rounding, and their advantages must be exactly 0.
    centred = (masked - masked.mean(1, keepdims=True)) * (masked.max(1, keepdims=True) > masked.min(1, keepdims=True))
    if scale == "group":
        centred /= masked.std(1, ddof=1, keepdims=True).filled(0) + STD_EPSILON
    elif scale == "batch":
        centred /= std_of(scores) + STD_EPSILON
    return centred.filled(0)


def token_weights(lengths: np.ndarray, settings: GrpoSettings) -> np.ndarray:
    """The weight in the loss of each token of each completion. A completion that is left out has the length 0.

    Each minibatch is normalised by its share of the whole batch's total, as in TRL.
    """
    completions = lengths.size
    divisors = {
        **dict.fromkeys(("dapo", "cispo", "vespo"), lengths.sum()),
        **dict.fromkeys(("grpo", "sapo"), completions * lengths),
        "dr_grpo": completions * settings.rollout.max_new_tokens,
        "luspo": completions,
    }
    return (lengths > 0) * settings.grpo.minibatches / np.maximum(divisors[settings.grpo.loss_type], 1)


def _clipped(flags: GrpoFlags, advantages: Tensor, log_ratio: Tensor, _: Tensor) -> Tensor:
    ratio = log_ratio.exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - flags.epsilon, flags.highest_ratio) * advantages)


def _cispo(flags: GrpoFlags, advantages: Tensor, log_ratio: Tensor, log_probs: Tensor) -> Tensor:
    return -log_ratio.detach().exp().clamp(max=flags.highest_ratio) * advantages * log_probs


def _sapo(flags: GrpoFlags, advantages: Tensor, log_ratio: Tensor, _: Tensor) -> Tensor:
    temperature = torch.where(advantages > 0, flags.sapo_temperature_pos, flags.sapo_temperature_neg)
    return -torch.sigmoid(temperature * log_ratio.expm1()) * 4 / temperature * advantages


def _vespo(flags: GrpoFlags, advantages: Tensor, log_ratio: Tensor, log_probs: Tensor) -> Tensor:
    log_weight = log_ratio.detach().clamp(*VESPO_LOG_WEIGHTS)
    power = torch.where(advantages >= 0, flags.vespo_k_pos, flags.vespo_k_neg)
    decay = torch.where(advantages >= 0, flags.vespo_lambda_pos, flags.vespo_lambda_neg)
    return -(power * log_weight - decay * log_weight.expm1()).exp() * advantages * log_probs


# Each token's loss, from the flags, its advantage, the log of its probability ratio and its log-probability.
TOKEN_LOSSES: dict[str, Callable[[GrpoFlags, Tensor, Tensor, Tensor], Tensor]] = {
    **dict.fromkeys(CLIPPED, _clipped),
    "cispo": _cispo,
    "sapo": _sapo,
    "vespo": _vespo,
}


@dataclass(frozen=True)
class GroupLoss(Objective):
    """The examples' weights are those of `token_weights`, so the loss needs no further normalisation.

    Their extras are `advantages`, `row` (the completion's number in the batch), and log-probabilities: `sampled` from
    the sampler, `reference` if there is a KL term, and `old` if the batch serves several optimizer steps.
    """

    flags: GrpoFlags
    kl_coef: float
    temperature: float
    sums = dict.fromkeys(("loss", "kl", "clipped", "gap_squares"), 1)

    def loss(self, head: LMHead, hidden: Tensor, batch: Batch, scales: Sequence[float]) -> Loss:
        flags, weights = self.flags, batch.weights[batch.scored]

        def extra(name: str) -> Tensor:
            return batch.extras[name][batch.scored] if batch.extras else weights  # Padding alone has no tokens.

        advantages = extra("advantages")
        old = extra("old") if flags.optimizer_steps > 1 else None
        reference = extra("reference") if self.kl_coef else None
        pooled = None

        def terms(log_probs: Tensor, rows: slice) -> tuple[Tensor, Tensor, Tensor]:
            """Each token's loss, its KL term, and the log-ratio that its loss used."""
            unit = log_probs - log_probs.detach()  # Zero, with the gradient of the log-probability.
            own = unit if old is None else log_probs - old[rows]
            log_ratio = own if pooled is None else pooled[rows] + unit
            losses = TOKEN_LOSSES[flags.loss_type](flags, advantages[rows], log_ratio, log_probs)
            if reference is None:
                return losses, torch.zeros_like(losses), log_ratio
            gap = reference[rows] - log_probs
            kl = (gap.expm1() - gap) * (own.exp() if flags.use_bias_correction_kl else 1)
            return losses + self.kl_coef * kl, kl, log_ratio

        def scaled_loss(log_probs: Tensor, rows: slice) -> Tensor:
            return terms(log_probs, rows)[0] * (weights[rows] * scales[0])

        if old is not None and (flags.importance_sampling_level == "sequence" or flags.loss_type == "vespo"):
            # A completion's ratio needs all its tokens before any gradient, so the head computes its logits twice.
            log_probs = head.log_probs(hidden, batch.scored, batch.targets, self.temperature)
            pooled = self._by_completion(log_probs.detach() - old, extra("row"), head, batch)
            value = scaled_loss(log_probs, slice(None)).sum()
        else:
            value, log_probs = head.token_loss(hidden, batch.scored, batch.targets, scaled_loss, self.temperature)

        log_probs = log_probs.detach()
        losses, kl, log_ratio = terms(log_probs, slice(None))
        sums = (losses * weights, kl, self._is_clipped(log_ratio, advantages), (log_probs - extra("sampled")).square())
        return Loss(value, {name: term.double().sum() for name, term in zip(self.sums, sums, strict=True)})

    def _by_completion(self, log_ratios: Tensor, rows: Tensor, head: LMHead, batch: Batch) -> Tensor:
        """For each token, its completion's mean log-ratio, or for vespo the sum. CP ranks may share a completion."""
        if not batch.extras:
            return log_ratios
        # A mask and not index_add, whose order of additions varies on a GPU: TP ranks must get the same bits.
        members = batch.extras["rows"][:, None] == rows
        sums = all_reduce(torch.where(members, log_ratios, 0.0).sum(1), head.mesh.cp).wait()
        pooled = sums if self.flags.loss_type == "vespo" else sums / batch.extras["lengths"]
        return torch.where(members, pooled[:, None], 0.0).sum(0)

    def _is_clipped(self, log_ratio: Tensor, advantages: Tensor) -> Tensor:
        ratio, kind = log_ratio.exp(), self.flags.loss_type
        high = (ratio > self.flags.highest_ratio) & (advantages > 0) & (kind in (*CLIPPED, "cispo"))
        return high | ((ratio < 1 - self.flags.epsilon) & (advantages < 0) & (kind in CLIPPED))
