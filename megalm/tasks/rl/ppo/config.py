"""The flags of `megalm ppo`."""

from dataclasses import dataclass, field

from megalm.config.flags import flag, flag_name
from megalm.config.settings import OptimizerFlags
from megalm.errors import UserError
from megalm.tasks.rl.config import RewardFlags, RLSettings


@dataclass(frozen=True)
class ScoringFlags(RewardFlags):
    """Reward."""

    kl_target: float | None = flag(None, "adapt --kl-coef towards this KL divergence for each completion", above=0)
    kl_horizon: int = flag(10000, "the adaptive --kl-coef changes by at most a fifth in this many completions", least=1)
    whiten_rewards: bool = flag(False, "scale each update's rewards to unit variance, keeping their mean")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.kl_horizon != ScoringFlags.kl_horizon and not self.kl_target:
            raise UserError("--kl-horizon has no effect without --kl-target. Drop it, or add a target such as 6.")
        if self.kl_target and not self.kl_coef:
            raise UserError("--kl-target adapts --kl-coef by factors, so it cannot start at 0. Use 0.05, say.")


@dataclass(frozen=True)
class PpoFlags:
    """PPO."""

    ppo_epochs: int = flag(4, "training passes over each batch of completions", least=1)
    minibatches: int = flag(1, "optimizer steps in each PPO epoch", least=1)
    gamma: float = flag(1.0, "the discount factor for future rewards", least=0)
    gae_lambda: float = flag(0.95, "GAE's lambda: 0 relies on the value model, and 1 on the rewards", least=0)
    clip_range: float = flag(0.2, "the policy loss clips the probability ratio to 1 plus or minus this", above=0)
    value_clip_range: float = flag(0.2, "the value loss clips a value's change since the rollout to this", above=0)
    value_coef: float = flag(0.1, "the weight of the value loss in the total loss", above=0)
    value_warmup_iters: int = flag(0, "train only the value model in the first N updates", least=0)

    def __post_init__(self) -> None:
        for name, value in {"gamma": self.gamma, "gae_lambda": self.gae_lambda}.items():
            if value > 1:
                raise UserError(f"{flag_name(name)} goes from 0 to 1, not to {value:g}.")


@dataclass(frozen=True)
class PpoOptimizerFlags(OptimizerFlags):
    """Optimizer."""

    lr: float = flag(3e-6, "the peak learning rate of the policy and the value model", least=0)


@dataclass(frozen=True)
class PpoSettings(RLSettings):
    optimizer: PpoOptimizerFlags = field(default_factory=PpoOptimizerFlags)
    scoring: ScoringFlags = field(kw_only=True)
    ppo: PpoFlags = field(default_factory=PpoFlags)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_minibatches(self.ppo.minibatches)
        run = self.training
        if run.train_iters and self.ppo.value_warmup_iters >= run.train_iters:
            raise UserError(f"the policy would never train. Use a --value-warmup-iters below {run.train_iters}.")
        if self.scoring.kl_target and 5 * self.scoring.kl_horizon <= run.global_batch_size:
            raise UserError(f"this --kl-horizon can turn --kl-coef negative. Use {run.global_batch_size} or more.")


SETTINGS = PpoSettings
ABOUT = "Trains a language model by PPO, on rows of `prompt`, against a reward model or Python functions."
