"""The flags of `megalm ppo`."""

import math
from dataclasses import dataclass, field

from megalm.config.flags import flag, flag_name, flag_values, non_default
from megalm.config.frozen import FrozenFlags
from megalm.config.settings import OptimizerFlags
from megalm.errors import UserError
from megalm.tasks.finetune.config import FinetuneSettings, SampleFlags, check_evaluated


@dataclass(frozen=True)
class ScoringFlags:
    """Reward."""

    reward_model: str | None = flag(None, "a megalm or Hugging Face reward model", rivals=("reward_function",))
    reward_function: str | None = flag(
        None, "scores by f(prompts, completions, **columns): MODULE:NAME or FILE.py:NAME", rivals=("reward_model",)
    )
    missing_eos_penalty: str = flag("-1", "the score that replaces a completion's if it has no end token, or none")
    kl_coef: float = flag(0.05, "the reward's penalty for each nat of KL divergence from --init-from", least=0)
    kl_target: float | None = flag(None, "adapt --kl-coef towards this KL divergence for each completion", above=0)
    kl_horizon: int = flag(10000, "the adaptive --kl-coef changes by at most a fifth in this many completions", least=1)
    whiten_rewards: bool = flag(False, "scale each update's rewards to unit variance, keeping their mean")

    @property
    def unfinished_score(self) -> float | None:
        try:
            score = None if self.missing_eos_penalty.lower() == "none" else float(self.missing_eos_penalty)
        except ValueError:
            score = math.nan
        if not math.isfinite(score or 0):
            raise UserError(f"--missing-eos-penalty takes a number or none, not {self.missing_eos_penalty!r}.")
        return score

    def __post_init__(self) -> None:
        _ = self.unfinished_score
        if (self.reward_model is None) == (self.reward_function is None):
            raise UserError("give either --reward-model DIR or --reward-function MODULE:NAME.")
        if self.kl_horizon != ScoringFlags.kl_horizon and not self.kl_target:
            raise UserError("--kl-horizon has no effect without --kl-target. Drop it, or add a target such as 6.")
        if self.kl_target and not self.kl_coef:
            raise UserError("--kl-target adapts --kl-coef by factors, so it cannot start at 0. Use 0.05, say.")


@dataclass(frozen=True)
class PpoFlags:
    """PPO."""

    max_new_tokens: int = flag(128, "the most tokens in a completion, including its end token", least=1)
    temperature: float = flag(0.7, "the sampling temperature, for the policy and the reference model", least=1e-6)
    rollout_batch_size: int = flag(64, "completions that each DP rank samples at once", least=1)
    ppo_epochs: int = flag(4, "training passes over each batch of completions", least=1)
    minibatches: int = flag(1, "optimizer steps in each PPO epoch", least=1)
    gamma: float = flag(1.0, "the discount factor for future rewards", least=0)
    gae_lambda: float = flag(0.95, "GAE's lambda: 0 relies on the value model, and 1 on the rewards", least=0)
    clip_range: float = flag(0.2, "the policy loss clips the probability ratio to 1 plus or minus this", above=0)
    value_clip_range: float = flag(0.2, "the value loss clips a value's change since the rollout to this", above=0)
    value_coef: float = flag(0.1, "the weight of the value loss in the total loss", above=0)
    token_column: str | None = flag(None, "a column of already tokenized prompts, in place of `prompt`")
    pad_token_id: int | None = flag(None, "the padding id to strip from both ends of --token-column", least=0)

    def __post_init__(self) -> None:
        for name, value in {"gamma": self.gamma, "gae_lambda": self.gae_lambda}.items():
            if value > 1:
                raise UserError(f"{flag_name(name)} goes from 0 to 1, not to {value:g}.")
        if self.pad_token_id is not None and not self.token_column:
            raise UserError("--pad-token-id is for rows of token ids. Name their column with --token-column.")


@dataclass(frozen=True)
class PpoOptimizerFlags(OptimizerFlags):
    """Optimizer."""

    lr: float = flag(3e-6, "the peak learning rate of the policy and the value model", least=0)


@dataclass(frozen=True)
class PpoSettings(FinetuneSettings):
    optimizer: PpoOptimizerFlags = field(default_factory=PpoOptimizerFlags)
    scoring: ScoringFlags = field(kw_only=True)
    ppo: PpoFlags = field(default_factory=PpoFlags)
    frozen: FrozenFlags = field(default_factory=FrozenFlags)
    samples: SampleFlags = field(default_factory=SampleFlags)

    def __post_init__(self) -> None:
        check_evaluated(self, non_default(self.samples))
        count, run = self.ppo.minibatches, self.training
        for size in (run.global_batch_size, *run.rampup_batch_size[:2]):
            if size % count:
                usable = math.gcd(size, count)
                raise UserError(f"--minibatches {count} does not divide a batch of {size}. Use {usable}.")
        for name in ("hidden_dropout", "attention_dropout"):
            if flag_values(self.model)[name]:
                raise UserError(f"PPO must train on the probabilities that it sampled from. Drop {flag_name(name)}.")
        if self.scoring.kl_target and 5 * self.scoring.kl_horizon <= run.global_batch_size:
            raise UserError(f"this --kl-horizon can turn --kl-coef negative. Use {run.global_batch_size} or more.")


SETTINGS = PpoSettings
ABOUT = "Trains a language model by PPO, on rows of `prompt`, against a reward model or a Python function."
