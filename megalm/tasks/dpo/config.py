"""The flags of `megalm dpo`."""

from dataclasses import dataclass, field
from typing import Literal

from megalm.config.flags import flag, flag_name, flag_values, non_default
from megalm.config.frozen import FrozenFlags
from megalm.config.settings import OptimizerFlags
from megalm.errors import UserError
from megalm.tasks.finetune.config import FinetuneSettings


@dataclass(frozen=True)
class DpoFlags:
    """DPO."""

    beta: float = flag(0.1, "the scale of the log-ratios in the loss; higher stays closer to --init-from", above=0)
    loss_type: tuple[Literal["sigmoid", "hinge", "ipo", "sft"], ...] = flag(
        ("sigmoid",), "the losses to add up; sft is the cross entropy of the chosen answers"
    )
    loss_weights: tuple[float, ...] = flag((), "a weight for each --loss-type (default: 1 for each)", above=0)
    precompute_ref_log_probs: bool = flag(
        False, "compute the reference's log-probabilities before the first step, and hold no second model"
    )
    pad_token_id: int | None = flag(None, "the padding id to strip from both ends of pre-tokenized rows", least=0)

    @property
    def losses(self) -> dict[str, float]:
        """Each loss's weight, by its name."""
        return dict(zip(self.loss_type, self.loss_weights or [1.0] * len(self.loss_type), strict=True))

    def __post_init__(self) -> None:
        names = " ".join(self.loss_type)
        if not self.loss_type or len(set(self.loss_type)) < len(self.loss_type):
            raise UserError(f"--loss-type takes one or more different losses, such as `sigmoid sft`, not {names!r}.")
        if self.loss_weights and len(self.loss_weights) != len(self.loss_type):
            raise UserError(f"--loss-weights needs one number for each of --loss-type {names}.")


@dataclass(frozen=True)
class DpoOptimizerFlags(OptimizerFlags):
    """Optimizer."""

    lr: float = flag(1e-6, "the peak learning rate", least=0)


@dataclass(frozen=True)
class DpoSettings(FinetuneSettings):
    optimizer: DpoOptimizerFlags = field(default_factory=DpoOptimizerFlags)
    dpo: DpoFlags = field(default_factory=DpoFlags)
    frozen: FrozenFlags = field(default_factory=FrozenFlags)

    def __post_init__(self) -> None:
        if self.dpo.precompute_ref_log_probs and (unused := non_default(self.frozen)):
            raise UserError(f"--precompute-ref-log-probs holds no frozen model. Drop {flag_name(unused[0])}.")
        for name in ("hidden_dropout", "attention_dropout", "lora_dropout"):
            if flag_values(self.model)[name]:
                raise UserError(f"DPO compares the policy with its reference without dropout. Drop {flag_name(name)}.")


SETTINGS = DpoSettings
ABOUT = "Trains a language model by DPO, on rows of `prompt`, `chosen` and `rejected`, as text or messages."
