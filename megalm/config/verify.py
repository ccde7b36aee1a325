"""The flags of `megalm verify`: pretraining's, and these."""

from dataclasses import dataclass, field

from megalm.config.flags import flag
from megalm.config.settings import PretrainSettings


@dataclass(frozen=True)
class VerifyFlags:
    """Verifying."""

    verify_steps: int = flag(3, "steps to compare", least=1)
    shrink: bool | None = flag(None, "check a small model and batch of the same build (default: if they are large)")


@dataclass(frozen=True)
class VerifySettings(PretrainSettings):
    verify: VerifyFlags = field(default_factory=VerifyFlags)
