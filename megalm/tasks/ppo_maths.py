"""From a rollout's scores, divergences and values to what the two losses aim at. Arrays are [rows, max new tokens].

A completion of n tokens has n actions. If it ended early it has one value more, read at its end token, and its score
arrives there.
"""

from typing import NamedTuple

import numpy as np

from megalm.config.ppo import PpoSettings, ScoringFlags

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
