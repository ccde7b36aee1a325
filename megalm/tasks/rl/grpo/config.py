"""The flags of `megalm grpo`."""

from dataclasses import dataclass, field
from typing import Literal

from megalm.config.flags import flag, flag_name, non_default
from megalm.config.settings import OptimizerFlags
from megalm.errors import UserError
from megalm.tasks.rl.config import MISSING_EOS_HELP, RewardFlags, RLSettings, RolloutFlags

CISPO_CAP = 5.0  # ScaleRL's cap on the probability ratio.
LossType = Literal["dapo", "grpo", "dr_grpo", "luspo", "cispo", "sapo", "vespo", "bnpo"]
CLIPPED = ("dapo", "grpo", "dr_grpo", "luspo")
# The flags that only some losses read.
READ_BY = {
    "epsilon": CLIPPED,
    "epsilon_high": (*CLIPPED, "cispo"),
    "importance_sampling_level": (*CLIPPED, "cispo", "sapo"),
    **dict.fromkeys(("sapo_temperature_pos", "sapo_temperature_neg"), ("sapo",)),
    **dict.fromkeys(("vespo_k_pos", "vespo_k_neg", "vespo_lambda_pos", "vespo_lambda_neg"), ("vespo",)),
}


@dataclass(frozen=True)
class GrpoRewardFlags(RewardFlags):
    """Reward."""

    missing_eos_penalty: str = flag("none", MISSING_EOS_HELP)
    kl_coef: float = flag(0.0, "the weight of the loss's KL divergence from --init-from", least=0, aliases=("--beta",))


@dataclass(frozen=True)
class GrpoRolloutFlags(RolloutFlags):
    """Rollouts."""

    max_new_tokens: int = flag(
        512, "the most tokens in a completion, including its end token", least=1, aliases=("--max-completion-length",)
    )
    temperature: float = flag(1.0, "the sampling temperature, for the policy and the reference model", least=1e-6)


@dataclass(frozen=True)
class GrpoFlags:
    """GRPO."""

    num_generations: int = flag(8, "completions for each prompt; batch sizes count prompts", least=2)
    generations_per_pass: int | None = flag(
        None, "train on a group in parts of N completions, to save memory (default: the whole group)", least=1
    )
    loss_type: LossType = flag("dapo", "the loss, by TRL's names; bnpo is refused, since it depends on the layout")
    scale_rewards: Literal["group", "batch", "none"] = flag(
        "group", "divide advantages by the standard deviation of the group's rewards, of the batch's, or by neither"
    )
    mask_truncated_completions: bool = flag(False, "leave completions with no end token out of the loss")
    num_iterations: int = flag(1, "training passes over each batch of completions", least=1)
    minibatches: int = flag(1, "optimizer steps in each training pass", least=1)
    epsilon: float = flag(0.2, "clip the probability ratio at 1 minus this", above=0)
    epsilon_high: float | None = flag(
        None,
        f"clip the ratio at 1 plus this (default: --epsilon); cispo caps it at this, by default {CISPO_CAP:g}",
        above=0,
    )
    importance_sampling_level: Literal["token", "sequence"] = flag(
        "token", "use each token's own probability ratio, or its completion's geometric mean, as GSPO does"
    )
    use_bias_correction_kl: bool = flag(False, "weight each token's KL term by its probability ratio")
    sapo_temperature_pos: float = flag(1.0, "the steepness of sapo's gate for positive advantages", above=0)
    sapo_temperature_neg: float = flag(1.05, "the steepness of sapo's gate for negative advantages", above=0)
    vespo_k_pos: float = flag(2.0, "the exponent of vespo's weight for positive advantages", least=0)
    vespo_k_neg: float = flag(3.0, "the exponent of vespo's weight for negative advantages", least=0)
    vespo_lambda_pos: float = flag(3.0, "the decay of vespo's weight for positive advantages", least=1e-4)
    vespo_lambda_neg: float = flag(2.0, "the decay of vespo's weight for negative advantages", least=1e-4)

    @property
    def optimizer_steps(self) -> int:
        """The optimizer steps on each batch of completions."""
        return self.num_iterations * self.minibatches

    @property
    def part_size(self) -> int:
        """The most completions in one training example, which computes their prompt once."""
        return self.generations_per_pass or self.num_generations

    @property
    def highest_ratio(self) -> float:
        if self.loss_type == "cispo":
            return self.epsilon_high or CISPO_CAP
        return 1 + (self.epsilon_high or self.epsilon)

    @property
    def idle_flags(self) -> list[str]:
        """The given flags that act on the probability ratio, if that is always 1."""
        return [flag_name(name) for name in non_default(self) if name in READ_BY and self.optimizer_steps == 1]

    def __post_init__(self) -> None:
        if self.loss_type == "bnpo":
            raise UserError(
                "--loss-type bnpo averages over a micro-batch's tokens, so its result depends on the layout. Use "
                "dapo, which averages over the global batch's."
            )
        for name in non_default(self):
            if self.loss_type not in READ_BY.get(name, (self.loss_type,)):
                raise UserError(f"{flag_name(name)} has no effect with --loss-type {self.loss_type}. Drop it.")
        if self.highest_ratio < 1:
            raise UserError(
                f"cispo caps the ratio at --epsilon-high itself, so it must be 1 or more. Use {CISPO_CAP:g}."
            )
        if self.part_size > self.num_generations:
            raise UserError(f"--generations-per-pass is more than a group. Use {self.num_generations} or less.")


@dataclass(frozen=True)
class GrpoOptimizerFlags(OptimizerFlags):
    """Optimizer."""

    lr: float = flag(1e-6, "the peak learning rate", least=0)


@dataclass(frozen=True)
class GrpoSettings(RLSettings):
    optimizer: GrpoOptimizerFlags = field(default_factory=GrpoOptimizerFlags)
    scoring: GrpoRewardFlags = field(kw_only=True)
    rollout: GrpoRolloutFlags = field(default_factory=GrpoRolloutFlags)
    grpo: GrpoFlags = field(default_factory=GrpoFlags)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_minibatches(self.grpo.minibatches)
        if self.grpo.use_bias_correction_kl and not self.scoring.kl_coef:
            raise UserError("--use-bias-correction-kl has no effect without --kl-coef. Drop it, or add --kl-coef 0.04.")
        if (given := non_default(self.frozen)) and not (self.scoring.kl_coef or self.scoring.reward_model):
            raise UserError(f"{flag_name(given[0])} has no effect without --kl-coef or --reward-model. Drop it.")


SETTINGS = GrpoSettings
ABOUT = "Trains a language model by GRPO, on rows of `prompt`, against Python functions or a reward model."
