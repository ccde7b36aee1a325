"""The flags of `megalm reward`."""

from dataclasses import dataclass, field

from megalm.config.flags import flag
from megalm.errors import UserError
from megalm.tasks.finetune.config import FinetuneSettings


@dataclass(frozen=True)
class RewardFlags:
    """Reward model."""

    accuracy_by: tuple[str, ...] = flag(
        (), "also report the accuracy for each value of these columns; a.b is the key b in column a"
    )
    normalize: bool = flag(True, "after training, shift the scores so that the reference answers average zero")
    reference_data: tuple[str, ...] = flag(
        (), "PATH[@SPLIT] ...: the reference answers for --normalize (default: the chosen answers)"
    )
    pad_token_id: int | None = flag(None, "the padding id to strip from both ends of pre-tokenized rows", least=0)


@dataclass(frozen=True)
class RewardSettings(FinetuneSettings):
    reward: RewardFlags = field(default_factory=RewardFlags)

    def __post_init__(self) -> None:
        reward, data = self.reward, self.data
        if reward.reference_data and (self.training.skip_train or not reward.normalize):
            raise UserError("--reference-data has no effect with --no-normalize or --skip-train. Drop it.")
        if reward.accuracy_by and (self.training.eval_iters == 0 or not (data.eval_data or data.eval_share)):
            raise UserError("--accuracy-by needs an evaluation. Give --eval-data or --eval-share.")


SETTINGS = RewardSettings
ABOUT = "Trains a reward model on rows of `prompt`, `chosen` and `rejected`, as text or messages."
