"""The flags of `megalm score` and `megalm data select`."""

from dataclasses import dataclass, field
from typing import Literal

from megalm.config.data import INPUT_HELP, ReadFlags
from megalm.config.flags import flag
from megalm.config.settings import LayoutFlags, TokenizerFlags
from megalm.data.select import TOKENS_FIELD


@dataclass(frozen=True, kw_only=True)
class ScoreConfig:
    """Scoring."""

    init_from: str = flag(help="a reward model or rater: a Hugging Face folder or hub name, or a checkpoint")
    input: tuple[str, ...] = flag(help=INPUT_HELP)
    output: str = flag(help="the JSON Lines file to write: each row, with its scores and its length")
    text_field: str | None = flag(None, "a column of documents (default: messages, prompt and completion, or text)")
    score_field: tuple[str, ...] = flag((), "a new column for each output (default: the model's labels, or `score`)")
    tokens_field: str = flag(TOKENS_FIELD, "the column that gets the length in tokens")
    seq_length: int | None = flag(
        None, "the window (default: 512 for a rater, the model's length for a reward model)", least=2
    )
    append_eod: bool | None = flag(None, "end each plain text with the end token (default: for a reward model)")
    micro_batch_tokens: int = flag(4096, "windows are packed into passes of up to so many tokens", least=1)
    save_interval: int = flag(512, "rows for each replica between saves of the progress", least=1)
    overwrite: bool = flag(False, "replace the output, or an unfinished one of another input or model")
    bf16: bool | None = flag(None, "compute in bf16 (the default on a GPU that has it)", rivals=("fp16", "fp32"))
    fp16: bool = flag(False, "compute in fp16", rivals=("bf16", "fp32"))
    fp32: bool = flag(False, "compute in fp32 (the default on a CPU)", rivals=("bf16", "fp16"))
    cpu: bool = flag(False, "use the CPU even if there are GPUs")
    kernels: Literal["auto", "triton", "torch"] = flag("auto", "auto is Triton on a GPU")
    read: ReadFlags = field(default_factory=ReadFlags)
    tokenizer: TokenizerFlags = field(default_factory=TokenizerFlags)
    layout: LayoutFlags = field(default_factory=LayoutFlags)
