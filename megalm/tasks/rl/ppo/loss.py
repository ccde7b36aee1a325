"""PPO's advantages and returns, and its clipped policy and value losses.

A completion of n tokens has n actions. One shorter than --max-new-tokens has n + 1 values: the last is read at its
stop token. A completion's score is added to the reward at its last value.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megalm.data.batch import Batch
from megalm.data.example import Example
from megalm.models.heads import LMHead, ScalarHead
from megalm.tasks.rl.ppo.config import PpoFlags, PpoSettings, ScoringFlags
from megalm.tasks.rl.rollout import Rollout, scalar_head_example
from megalm.training.objective import Loss, Metrics, Objective, Sums

KL_ERROR_LIMIT = 0.2


class Advantages(NamedTuple):
    rewards: np.ndarray
    advantages: np.ndarray  # Whitened, and 0 where there is no action.
    returns: np.ndarray


def value_counts(lengths: np.ndarray, max_new_tokens: int) -> np.ndarray:
    return np.minimum(lengths + 1, max_new_tokens)


def compute_advantages(
    lengths: np.ndarray, scores: np.ndarray, kl: np.ndarray, values: np.ndarray, kl_coef: float, settings: PpoSettings
) -> Advantages:
    """Generalised advantage estimation. `kl` is each token's log-probability minus the reference model's."""
    flags, steps = settings.ppo, np.arange(kl.shape[1])
    counts = value_counts(lengths, len(steps))
    action_mask, value_mask = steps < lengths[:, None], steps < counts[:, None]
    rewards, values = np.where(action_mask, -kl_coef * kl, 0.0), np.where(value_mask, values, 0.0)
    rewards[np.arange(len(scores)), counts - 1] += scores
    if settings.scoring.whiten_rewards:
        rewards = whiten(rewards, value_mask) + rewards[value_mask].mean() * value_mask

    advantages = rewards + flags.gamma * np.pad(values[:, 1:], ((0, 0), (0, 1))) - values
    for step in steps[-2::-1]:
        advantages[:, step] += flags.gamma * flags.gae_lambda * advantages[:, step + 1]
    return Advantages(rewards, whiten(advantages, action_mask), advantages + values)


def whiten(values: np.ndarray, mask: np.ndarray) -> np.ndarray:
    return np.where(mask, (values - values[mask].mean()) / np.sqrt(values[mask].var() + 1e-8), 0.0)


def adapt_kl_coef(kl_coef: float, kl: float, completions: int, flags: ScoringFlags) -> float:
    """The next update's KL coefficient, from the adaptive controller of Ziegler et al. (2019)."""
    if flags.kl_target is None:
        return kl_coef
    error = max(-KL_ERROR_LIMIT, min(KL_ERROR_LIMIT, kl / flags.kl_target - 1))
    return kl_coef * (1 + error * completions / flags.kl_horizon)


def value_example(rollout: Rollout, row: int, /, **per_value: np.ndarray) -> Example:
    """One row for the value model. Each `per_value` array is [rows, max new tokens]."""
    count = int(value_counts(rollout.lengths[row], rollout.log_probs.shape[1]))
    text = np.concatenate([rollout.prompts[row].tokens, rollout.completions[row][: count - 1]])
    return scalar_head_example(text, count, **{name: array[row, :count] for name, array in per_value.items()})


@dataclass(frozen=True)
class PolicyLoss(Objective):
    flags: PpoFlags
    temperature: float
    sums = dict.fromkeys(("policy_loss", "actions", "ratio", "squares", "clipped"), 1)

    def weights(self, example: Example) -> Sequence[float]:
        return [float(example.weights.sum(dtype=np.float64))]

    def loss(self, head: LMHead, hidden: Tensor, batch: Batch, scales: Sequence[float]) -> Loss:
        # A micro-batch of padding alone has no extras, and no scored tokens.
        old, advantages = (batch.extras.get(name, batch.scored)[batch.scored] for name in ("log_probs", "advantages"))
        clip_range = self.flags.clip_range

        def surrogates(log_probs: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
            ratio = (log_probs - old[rows]).exp()
            return -advantages[rows] * ratio, -advantages[rows] * ratio.clamp(1 - clip_range, 1 + clip_range)

        def scaled_loss(log_probs: Tensor, rows: slice) -> Tensor:
            return torch.maximum(*surrogates(log_probs, rows)) * scales[0]

        value, log_probs = head.token_loss(hidden, batch.scored, batch.targets, scaled_loss, self.temperature)
        unclipped, clipped = surrogates(log_probs, slice(None))
        log_ratio = log_probs - old
        losses = torch.maximum(unclipped, clipped)
        terms = (losses, torch.ones_like(losses), log_ratio.exp(), log_ratio.square(), clipped > unclipped)
        return Loss(value, {name: term.double().sum() for name, term in zip(self.sums, terms, strict=True)})

    def metrics(self, sums: Sums, evaluating: bool = False) -> Metrics:
        mean = {name: float(sums[name][0] / sums["actions"][0]) for name in self.sums}
        metrics = {name: mean[name] for name in ("policy_loss", "ratio")}
        return metrics | {"approx_kl": mean["squares"] / 2, "policy_clipped": mean["clipped"]}


@dataclass(frozen=True)
class ValueLoss(Objective):
    flags: PpoFlags
    offset: float  # The score offset that the value model inherits from the reward model.
    sums = dict.fromkeys(("value_loss", "value_clipped", "values"), 1)

    def weights(self, example: Example) -> Sequence[float]:
        return [len(example.marks["ends"])]

    def loss(self, head: ScalarHead, hidden: Tensor, batch: Batch, scales: Sequence[float]) -> Loss:
        values = head.at_ends(hidden, batch.extras)[:, 0] - self.offset
        clip_range = self.flags.value_clip_range
        old, returns = (batch.extras.get(name, values.detach()) for name in ("values", "returns"))
        unclipped = (values - returns).square()
        clipped = (values.clamp(old - clip_range, old + clip_range) - returns).square()
        losses = torch.maximum(unclipped, clipped) / 2
        terms = (losses.detach(), clipped > unclipped, torch.ones_like(losses))
        sums = {name: term.double().sum() for name, term in zip(self.sums, terms, strict=True)}
        return Loss(losses.sum() * (scales[0] * self.flags.value_coef), head.once(sums))

    def metrics(self, sums: Sums, evaluating: bool = False) -> Metrics:
        return {name: float(sums[name][0] / sums["values"][0]) for name in ("value_loss", "value_clipped")}
