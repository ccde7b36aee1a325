"""The flags of `megalm pretrain`."""

from dataclasses import dataclass, field

from megalm.config.data import DataFlags, MaskFlags
from megalm.config.flags import flag
from megalm.config.settings import NextTokenFlags, Settings, SourceReportFlags


@dataclass(frozen=True)
class PretrainReportFlags:
    """Reports."""

    loss_by_position: int | None = flag(None, "also report the validation loss in N ranges of token position", least=1)


@dataclass(frozen=True)
class TokenBudgetFlags:
    """Run."""

    train_tokens: int | None = flag(
        None, "tokens to train on, such as 2e10, in whole batches", least=1, rivals=("train_iters", "train_samples")
    )


@dataclass(frozen=True)
class PretrainSettings(Settings):
    budget: TokenBudgetFlags = field(default_factory=TokenBudgetFlags)
    data: DataFlags = field(default_factory=DataFlags)
    masks: MaskFlags = field(default_factory=MaskFlags)
    next_token: NextTokenFlags = field(default_factory=NextTokenFlags)
    source_reports: SourceReportFlags = field(default_factory=SourceReportFlags)
    evaluation: PretrainReportFlags = field(default_factory=PretrainReportFlags)


SETTINGS = PretrainSettings
ABOUT = "Trains a language model. With no model, data or --config at all, it trains a small demo model."
