"""PPO's advantages and returns, and its clipped policy and value losses.

A completion of n tokens has n actions. If it ended early it has one value more, read at its end token, and its score
arrives there.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from megalm.data.batch import Batch
from megalm.data.example import Example, texts_apart
from megalm.models.heads import LMHead, ScalarHead
from megalm.tasks.rl.ppo.config import PpoFlags, PpoSettings, ScoringFlags
from megalm.training.task import Loss, Sums

KL_ERROR_LIMIT = 0.2


class Advantages(NamedTuple):
    rewards: np.ndarray
    advantages: np.ndarray  # Whitened, and 0 where there is no action.
    returns: np.ndarray


def value_counts(lengths: np.ndarray, most: int) -> np.ndarray:
    return np.minimum(lengths + 1, most)


def targets_of(
    lengths: np.ndarray, scores: np.ndarray, kl: np.ndarray, values: np.ndarray, kl_coef: float, settings: PpoSettings
) -> Advantages:
    """`kl` is each action's log-probability less the reference's. What lies beyond a row's end is ignored."""
    flags, steps = settings.ppo, np.arange(kl.shape[1])
    counts = value_counts(lengths, len(steps))
    acted, valued = steps < lengths[:, None], steps < counts[:, None]
    rewards, values = np.where(acted, -kl_coef * kl, 0.0), np.where(valued, values, 0.0)
    rewards[np.arange(len(scores)), counts - 1] += scores
    if settings.scoring.whiten_rewards:
        rewards = whitened(rewards, valued) + rewards[valued].mean() * valued

    advantages = rewards + flags.gamma * np.pad(values[:, 1:], ((0, 0), (0, 1))) - values
    for step in steps[-2::-1]:
        advantages[:, step] += flags.gamma * flags.gae_lambda * advantages[:, step + 1]
    return Advantages(rewards, whitened(advantages, acted), advantages + values)


def whitened(values: np.ndarray, mask: np.ndarray) -> np.ndarray:
    return np.where(mask, (values - values[mask].mean()) / np.sqrt(values[mask].var() + 1e-8), 0.0)


def adapted(kl_coef: float, kl: float, completions: int, flags: ScoringFlags) -> float:
    """The next update's coefficient, by the controller of Ziegler et al. (2019)."""
    if flags.kl_target is None:
        return kl_coef
    error = max(-KL_ERROR_LIMIT, min(KL_ERROR_LIMIT, kl / flags.kl_target - 1))
    return kl_coef * (1 + error * completions / flags.kl_horizon)


def actions_example(prompt: np.ndarray, completion: np.ndarray, **per_token: np.ndarray) -> Example:
    """Only the positions that predict the completion reach the head. `per_token` has an entry for each."""
    text, before = np.concatenate([prompt, completion]), len(prompt) - 1
    length = len(text) - 1
    weights = (np.arange(length) >= before).astype(np.float32)
    extras = {name: np.concatenate([np.zeros(before, row.dtype), row]) for name, row in per_token.items()}
    return Example(
        text[:-1], text[1:], weights, np.arange(length), np.array([0, length]), np.zeros(1, np.int64), extras
    )


def outputs_example(text: np.ndarray, count: int, **per_output: np.ndarray) -> Example:
    """For a scalar head, which is read at the text's last `count` tokens."""
    return replace(texts_apart([text], **per_output), marks={"ends": np.arange(len(text) - count, len(text))})


def scored_entries(batch: Batch, name: str) -> Tensor:
    return batch.extras[name][batch.scored] if batch.extras else batch.scored  # Padding alone scores nothing.


@dataclass(frozen=True)
class PolicyLoss:
    flags: PpoFlags
    terms = 1
    sums: ClassVar[Mapping[str, int]] = dict.fromkeys(("policy_loss", "actions", "ratio", "squares", "clipped"), 1)

    def weights(self, example: Example) -> Sequence[float]:
        return [float(example.weights.sum(dtype=np.float64))]

    def loss(self, head: LMHead, hidden: Tensor, batch: Batch, scales: Sequence[float]) -> Loss:
        old, advantages = scored_entries(batch, "log_probs"), scored_entries(batch, "advantages")
        reach = self.flags.clip_range

        def both(log_probs: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
            ratio = (log_probs - old[rows]).exp()
            return -advantages[rows] * ratio, -advantages[rows] * ratio.clamp(1 - reach, 1 + reach)

        def scaled(log_probs: Tensor, rows: slice) -> Tensor:
            return torch.maximum(*both(log_probs, rows)) * scales[0]

        value, log_probs = head.token_loss(hidden, batch.scored, batch.targets, scaled, self.flags.temperature)
        (plain, clipped), change = both(log_probs, slice(None)), log_probs - old
        terms = (torch.maximum(plain, clipped), torch.ones_like(change), change.exp(), change.square(), clipped > plain)
        return Loss(value, {name: term.double().sum() for name, term in zip(self.sums, terms, strict=True)})

    def metrics(self, sums: Sums, evaluating: bool = False) -> dict[str, Any]:
        mean = {name: float(sums[name][0] / sums["actions"][0]) for name in self.sums}
        return {
            "policy_loss": mean["policy_loss"],
            "ratio": mean["ratio"],
            "approx_kl": mean["squares"] / 2,
            "policy_clipped": mean["clipped"],
        }


@dataclass(frozen=True)
class ValueLoss:
    flags: PpoFlags
    offset: float  # The reward model's, which its copy keeps.
    terms = 1
    sums: ClassVar[Mapping[str, int]] = dict.fromkeys(("value_loss", "value_clipped", "values"), 1)

    def weights(self, example: Example) -> Sequence[float]:
        return [len(example.marks["ends"])]

    def loss(self, head: ScalarHead, hidden: Tensor, batch: Batch, scales: Sequence[float]) -> Loss:
        values, reach = head.at_ends(hidden, batch.extras)[:, 0] - self.offset, self.flags.value_clip_range
        old, returns = (batch.extras.get(name, values.detach()) for name in ("values", "returns"))
        plain, clipped = (values - returns).square(), (values.clamp(old - reach, old + reach) - returns).square()
        losses = torch.maximum(plain, clipped) / 2
        terms = (losses.detach(), clipped > plain, torch.ones_like(losses))
        sums = {name: term.double().sum() for name, term in zip(self.sums, terms, strict=True)}
        return Loss(losses.sum() * (scales[0] * self.flags.value_coef), head.once(sums))

    def metrics(self, sums: Sums, evaluating: bool = False) -> dict[str, Any]:
        return {name: float(sums[name][0] / sums["values"][0]) for name in ("value_loss", "value_clipped")}
