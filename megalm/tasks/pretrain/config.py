"""The flags of `megalm pretrain`."""

from dataclasses import dataclass, field

from megalm.config.data import DataFlags, MaskFlags
from megalm.config.flags import flag
from megalm.config.settings import NextTokenFlags, Settings


@dataclass(frozen=True)
class PretrainReportFlags:
    """Reports."""

    loss_by_position: int | None = flag(None, "also report the validation loss in N ranges of token position", least=1)


@dataclass(frozen=True)
class PretrainSettings(Settings):
    data: DataFlags = field(default_factory=DataFlags)
    masks: MaskFlags = field(default_factory=MaskFlags)
    next_token: NextTokenFlags = field(default_factory=NextTokenFlags)
    evaluation: PretrainReportFlags = field(default_factory=PretrainReportFlags)


SETTINGS = PretrainSettings
ABOUT = "Trains a language model. With no model, data or --config at all, it trains a small demo model."
