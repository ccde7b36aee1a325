"""The flags of `megalm sft`."""

from dataclasses import dataclass, field
from typing import Literal

from megalm.config.flags import flag, flag_name, non_default
from megalm.errors import UserError
from megalm.tasks.finetune.config import (
    FinetuneSettings,
    SampleFlags,
    check_evaluated,
)


@dataclass(frozen=True)
class SftFlags:
    """Supervised fine-tuning."""

    loss_on: Literal["assistant", "last", "all"] = flag(
        "assistant", "what is scored: assistant turns and completions, only the last of them, or every token"
    )
    token_column: str | None = flag(None, "the column of ready token ids (default: input_ids, in rows that have it)")
    pad_token_id: int | None = flag(None, "ready token columns are padded with this id, on either side", least=0)
    eval_new_tokens: int | None = flag(None, "evaluations also sample answers up to this long, for ROUGE", least=1)
    prompt_column: str | None = flag(None, "for that, a column with the ids that each row of token ids starts with")


@dataclass(frozen=True)
class SftSettings(FinetuneSettings):
    sft: SftFlags = field(default_factory=SftFlags)
    samples: SampleFlags = field(default_factory=SampleFlags)

    def __post_init__(self) -> None:
        idle = non_default(self.samples) + ["prompt_column"] * bool(self.sft.prompt_column)
        if idle and not self.sft.eval_new_tokens:
            raise UserError(f"{flag_name(idle[0])} is for sampled answers. Add --eval-new-tokens, such as 64.")
        check_evaluated(self, ["eval_new_tokens"] * bool(self.sft.eval_new_tokens))
