"""The flags of `megalm sft`."""

from dataclasses import dataclass, field
from typing import Literal

from megalm.config.flags import flag, flag_name, non_default
from megalm.config.settings import NextTokenFlags, SourceReportFlags
from megalm.errors import UserError
from megalm.tasks.finetune.config import FinetuneSettings, SampleFlags, check_evaluated


@dataclass(frozen=True)
class SftFlags:
    """Supervised fine-tuning."""

    loss_on: Literal["assistant", "last", "all"] = flag(
        "assistant", "the tokens in the loss: assistant turns and completions, only the last of those, or every token"
    )
    token_column: str | None = flag(None, "the column of pre-tokenized ids (default: input_ids, if a row has it)")
    pad_token_id: int | None = flag(None, "the padding id to strip from both ends of pre-tokenized rows", least=0)
    eval_new_tokens: int | None = flag(None, "evaluations also generate up to N tokens, and report ROUGE", least=1)
    prompt_column: str | None = flag(None, "the column of a pre-tokenized row's prompt ids, for --eval-new-tokens")


@dataclass(frozen=True)
class SftSettings(FinetuneSettings):
    sft: SftFlags = field(default_factory=SftFlags)
    next_token: NextTokenFlags = field(default_factory=NextTokenFlags)
    source_reports: SourceReportFlags = field(default_factory=SourceReportFlags)
    samples: SampleFlags = field(default_factory=SampleFlags)

    def __post_init__(self) -> None:
        if self.source_reports.log_loss_by_source and not any(weight for weight, _ in self.data.weighted_sources()):
            raise UserError("--log-loss-by-source needs a blend. Give a weight before each path of --train-data.")
        if self.sft.eval_new_tokens:
            check_evaluated(self, ["eval_new_tokens"])
        elif unused := non_default(self.samples) + (["prompt_column"] if self.sft.prompt_column else []):
            raise UserError(f"{flag_name(unused[0])} is for sampled answers. Add --eval-new-tokens, such as 64.")


SETTINGS = SftSettings
ABOUT = "Fine-tunes a language model on chats, prompts and completions, instructions, plain text or token ids."
