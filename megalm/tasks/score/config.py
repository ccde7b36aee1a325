"""The flags of `megalm score`."""

from dataclasses import dataclass, field
from typing import Literal

from megalm.config.data import INPUT_HELP, ReadFlags
from megalm.config.flags import flag
from megalm.config.lora import LORA_BASE_HELP
from megalm.config.settings import LayoutFlags, TokenizerFlags
from megalm.data.select import TOKENS_FIELD
from megalm.tasks.finetune.config import TEMPLATE_KWARGS_HELP


@dataclass(frozen=True, kw_only=True)
class ScoreConfig:
    """Scoring."""

    init_from: str = flag(
        help="a reward model or rater: a Hugging Face folder or hub name, or a checkpoint", checkpoint=True
    )
    lora_base: str | None = flag(None, LORA_BASE_HELP, path=True, checkpoint=True)
    input: tuple[str, ...] = flag(help=INPUT_HELP)
    output: str = flag(help="the JSON Lines file to write: each row, with its scores and its length")
    text_field: str | None = flag(None, "the column of documents (default: messages, prompt and completion, or text)")
    chat_template_kwargs: str | None = flag(None, TEMPLATE_KWARGS_HELP)
    score_field: tuple[str, ...] = flag((), "a column name for each score (default: the model's labels, or `score`)")
    tokens_field: str = flag(TOKENS_FIELD, "the output column for each row's length in tokens")
    seq_length: int | None = flag(
        None, "tokens in each scoring window (default: 512 for a rater, else the model's length)", least=2
    )
    append_eod: bool | None = flag(None, "end each plain text with the end token (default: for a reward model)")
    micro_batch_tokens: int = flag(4096, "the most tokens in a micro-batch of packed windows", least=1)
    save_interval: int = flag(512, "rows that each DP rank scores between saves of the progress", least=1)
    overwrite: bool = flag(False, "replace an existing output, or unfinished output of another input or model")
    bf16: bool | None = flag(None, "compute in bf16 (the default on a GPU that has it)", rivals=("fp16", "fp32"))
    fp16: bool = flag(False, "compute in fp16", rivals=("bf16", "fp32"))
    fp32: bool = flag(False, "compute in fp32 (the default on a CPU)", rivals=("bf16", "fp16"))
    cpu: bool = flag(False, "use the CPU even if there are GPUs")
    kernels: Literal["auto", "triton", "torch"] = flag("auto", "which kernels to use; auto is Triton on a GPU")
    read: ReadFlags = field(default_factory=ReadFlags)
    tokenizer: TokenizerFlags = field(default_factory=TokenizerFlags)
    layout: LayoutFlags = field(default_factory=LayoutFlags)


SETTINGS = ScoreConfig
ABOUT = "Runs a reward model or rater over a corpus. After a kill, the same command goes on where it stopped."
REPLACED = {"load": "use --init-from.", "micro_batch_size": "use --micro-batch-tokens.", "window": "use --seq-length."}
