"""The flags of `megalm reward`."""

from dataclasses import dataclass, field

from megalm.config.flags import flag
from megalm.errors import UserError
from megalm.tasks.finetune.config import FinetuneSettings, check_evaluated


@dataclass(frozen=True)
class RewardFlags:
    """Reward model."""

    accuracy_by: tuple[str, ...] = flag((), "also report the accuracy by these columns' values; a.b is a nested key")
    normalize: bool = flag(True, "after training, shift the scores so that the reference answers average zero")
    reference_data: tuple[str, ...] = flag(
        (), "PATH[@SPLIT] ...: the reference answers for --normalize (default: the chosen answers)"
    )
    pad_token_id: int | None = flag(None, "the padding id to strip from both ends of pre-tokenized rows", least=0)


@dataclass(frozen=True)
class RewardSettings(FinetuneSettings):
    reward: RewardFlags = field(default_factory=RewardFlags)

    def __post_init__(self) -> None:
        reward = self.reward
        if reward.reference_data and (self.training.skip_train or not reward.normalize):
            raise UserError("--reference-data has no effect with --no-normalize or --skip-train. Drop it.")
        check_evaluated(self, ["accuracy_by"] if reward.accuracy_by else [])


SETTINGS = RewardSettings
ABOUT = "Trains a reward model on rows of `prompt`, `chosen` and `rejected`, as text or messages."
