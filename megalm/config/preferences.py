"""The flags of `megalm reward` and `megalm rater`."""

from dataclasses import dataclass, field

from megalm.config.finetune import FinetuneSettings
from megalm.config.flags import flag
from megalm.errors import UserError


@dataclass(frozen=True)
class RewardFlags:
    """Reward model."""

    accuracy_by: tuple[str, ...] = flag((), "also evaluate for each value of these columns; a.b is a key inside a")
    normalize: bool = flag(True, "after training, set the offset so that the reference answers average zero")
    reference_data: tuple[str, ...] = flag((), "PATH[@SPLIT] ...: the reference answers (default: the chosen ones)")
    pad_token_id: int | None = flag(None, "ready token columns are padded with this id, on either side", least=0)


@dataclass(frozen=True)
class RewardSettings(FinetuneSettings):
    reward: RewardFlags = field(default_factory=RewardFlags)

    def __post_init__(self) -> None:
        reward, data = self.reward, self.data
        if reward.reference_data and (self.run.skip_train or not reward.normalize):
            raise UserError("--reference-data has no effect with --no-normalize or --skip-train. Drop it.")
        if reward.accuracy_by and (self.run.eval_iters == 0 or not (data.eval_data or data.eval_share)):
            raise UserError("--accuracy-by needs an evaluation. Give --eval-data or --eval-share.")


@dataclass(frozen=True)
class RaterFlags:
    """Rater."""

    label_field: tuple[str, ...] = flag((), "a column for each criterion: entry [a][b] is the chance that b beats a")
    confidence_threshold: float = flag(0.0, "train only on entries at least half of this away from 0.5", least=0)
    label_temperature: float = flag(1.0, "the labels' log-odds are divided by this", above=0)


@dataclass(frozen=True)
class RaterSettings(FinetuneSettings):
    rater: RaterFlags = field(default_factory=RaterFlags)

    def __post_init__(self) -> None:
        criteria = self.rater.label_field
        if not criteria or len(set(criteria)) < len(criteria):
            raise UserError("--label-field must name the column of each criterion, once.")
        if self.rater.confidence_threshold > 1:
            raise UserError("--confidence-threshold goes from 0 to 1. Use 0.5, say, for chances beyond 0.25 and 0.75.")
        if self.chat.chat_template:
            raise UserError("a rater reads plain texts, so --chat-template has no effect. Drop it.")
