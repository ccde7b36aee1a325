"""The flags of `megalm rater`."""

from dataclasses import dataclass, field

from megalm.config.flags import flag
from megalm.errors import UserError
from megalm.tasks.finetune.config import FinetuneSettings


@dataclass(frozen=True)
class RaterFlags:
    """Rater."""

    label_field: tuple[str, ...] = flag(
        (), "the column of each criterion: a matrix whose entry [a][b] is the probability that text b beats text a"
    )
    confidence_threshold: float = flag(0.0, "train only on probabilities at least X/2 away from 0.5", least=0)
    label_temperature: float = flag(1.0, "divides the judgments' log-odds", above=0)


@dataclass(frozen=True)
class RaterSettings(FinetuneSettings):
    rater: RaterFlags = field(default_factory=RaterFlags)

    def __post_init__(self) -> None:
        criteria = self.rater.label_field
        if not criteria or len(set(criteria)) < len(criteria):
            raise UserError("--label-field must name the column of each criterion, once.")
        if self.rater.confidence_threshold > 1:
            raise UserError("--confidence-threshold goes from 0 to 1. Use 0.5, say, for chances beyond 0.25 and 0.75.")
        if self.chat.chat_template or self.chat.chat_template_kwargs:
            raise UserError("a rater reads plain texts, so --chat-template and its kwargs have no effect. Drop them.")


SETTINGS = RaterSettings
ABOUT = "Trains a quality rater on rows of `texts`, with pairwise judgments in the --label-field columns."
