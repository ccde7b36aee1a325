"""The flags that PPO and GRPO share."""

import math
import os
from dataclasses import dataclass, field

from megalm.config.flags import flag, flag_name, flag_values, non_default
from megalm.config.frozen import FrozenFlags
from megalm.errors import UserError
from megalm.tasks.finetune.config import FinetuneSettings, SampleFlags, check_evaluated

MODEL_REWARD = "model"  # The reward model's name in metrics.
TIMEOUT_SHARE = 0.8  # The other ranks must still be waiting when a reward function is given up, to save the run.
MISSING_EOS_HELP = "the score that replaces a completion's if it has no end token, or none"


@dataclass(frozen=True)
class RewardFlags:
    """Reward."""

    reward_model: str | None = flag(
        None, "a megalm or Hugging Face reward model", rivals=("reward_function",), checkpoint=True
    )
    reward_function: tuple[str, ...] | None = flag(
        None,
        "MODULE:NAME or FILE.py:NAME ...: functions f(prompts, completions, **columns), or TRL's, that give scores",
        rivals=("reward_model",),
        code=True,
    )
    reward_weights: tuple[float, ...] = flag(
        (), "a weight for each reward function and then one for the reward model (default: all 1)"
    )
    reward_timeout_minutes: float | None = flag(
        None,
        "how long the reward functions may take for a batch (default: 80% of --distributed-timeout-minutes)",
        above=0,
    )
    missing_eos_penalty: str = flag("-1", MISSING_EOS_HELP)
    kl_coef: float = flag(0.05, "the reward's penalty for each nat of KL divergence from --init-from", least=0)

    @property
    def unfinished_score(self) -> float | None:
        try:
            score = None if self.missing_eos_penalty.lower() == "none" else float(self.missing_eos_penalty)
        except ValueError:
            score = math.nan
        if not math.isfinite(score or 0):
            raise UserError(f"--missing-eos-penalty takes a number or none, not {self.missing_eos_penalty!r}.")
        return score

    @property
    def sources(self) -> list[str]:
        """Every reward as the flags give it, in the order of the weights."""
        return [*(self.reward_function or ()), *([self.reward_model] if self.reward_model else [])]

    @property
    def weights(self) -> tuple[float, ...]:
        return self.reward_weights or (1.0,) * len(self.sources)

    @property
    def reward_names(self) -> list[str]:
        """The rewards' names in metrics. Functions that share a name keep their modules' names too."""
        functions = self.reward_function or ()
        names = [function.rpartition(":")[2] for function in functions] + [MODEL_REWARD] * bool(self.reward_model)
        full = [os.path.basename(function).replace(".py:", ":") for function in functions] + [MODEL_REWARD]
        return [name if names.count(name) == 1 else longer for name, longer in zip(names, full, strict=False)]

    def __post_init__(self) -> None:
        _ = self.unfinished_score
        if not self.sources:
            raise UserError("give either --reward-model DIR or --reward-function MODULE:NAME, or both.")
        if len(self.weights) != len(self.sources):
            raise UserError(
                f"--reward-weights needs a number for each of {', '.join(self.sources)}, in this order, and has "
                f"{len(self.weights)}."
            )
        names = self.reward_names
        if repeated := [name for name in names if names.count(name) > 1]:
            raise UserError(f"--reward-function has {repeated[0]} twice. Give it once, with --reward-weights.")
        if self.reward_timeout_minutes and not self.reward_function:
            raise UserError("--reward-timeout-minutes has no effect without --reward-function. Drop it.")


@dataclass(frozen=True)
class RolloutFlags:
    """Rollouts."""

    max_new_tokens: int = flag(128, "the most tokens in a completion, including its end token", least=1)
    temperature: float = flag(0.7, "the sampling temperature, for the policy and the reference model", least=1e-6)
    rollout_batch_size: int = flag(64, "completions that each DP rank samples at once", least=1)
    token_column: str | None = flag(None, "a column of already tokenized prompts, in place of `prompt`")
    pad_token_id: int | None = flag(None, "the padding id to strip from both ends of --token-column", least=0)

    def __post_init__(self) -> None:
        if self.pad_token_id is not None and not self.token_column:
            raise UserError("--pad-token-id is for rows of token ids. Name their column with --token-column.")


@dataclass(frozen=True)
class RLSettings(FinetuneSettings):
    scoring: RewardFlags = field(kw_only=True)
    rollout: RolloutFlags = field(default_factory=RolloutFlags)
    frozen: FrozenFlags = field(default_factory=FrozenFlags)
    samples: SampleFlags = field(default_factory=SampleFlags)

    @property
    def reward_timeout_minutes(self) -> float:
        return self.scoring.reward_timeout_minutes or TIMEOUT_SHARE * self.layout.distributed_timeout_minutes

    def check_minibatches(self, count: int) -> None:
        for size in (self.training.global_batch_size, *self.training.rampup_batch_size[:2]):
            if size % count:
                usable = math.gcd(size, count)
                raise UserError(f"--minibatches {count} does not divide a batch of {size}. Use {usable}.")

    def __post_init__(self) -> None:
        check_evaluated(self, non_default(self.samples))
        for name in ("hidden_dropout", "attention_dropout", "lora_dropout"):
            if flag_values(self.model).get(name):
                raise UserError(
                    f"the policy must train on the probabilities that it sampled from. Drop {flag_name(name)}."
                )
        if (minutes := self.reward_timeout_minutes) >= self.layout.distributed_timeout_minutes:
            raise UserError(
                f"the other ranks would give up before --reward-timeout-minutes {minutes:g} have passed. Add "
                f"--distributed-timeout-minutes {minutes / TIMEOUT_SHARE:g}."
            )
