"""How text is sampled, and the flags of `megalm generate`."""

from dataclasses import dataclass, field, fields
from typing import Any, Literal

from megalm.config.data import INPUT_HELP, ReadFlags
from megalm.config.flags import flag, flag_name, non_default
from megalm.config.settings import LayoutFlags, RunFlags, SpeedFlags, TokenizerFlags
from megalm.errors import UserError


@dataclass(frozen=True)
class PromptFlags:
    """Prompts and output."""

    prompt: str | None = flag(None, "text to continue")
    input: tuple[str, ...] = flag((), f"rows with `messages`, `prompt` or `text`: {INPUT_HELP}")
    prompt_key: str | None = flag(None, "the key or column of --input that holds the text or the messages")
    chat: bool = flag(False, "put each text in the chat template, as a user's message")
    system: str | None = flag(None, "the system message of each chat, in place of its own")
    chat_template: str | None = flag(None, "chatml, or a Jinja file (default: the tokenizer's)")
    prepend_bos: bool | None = flag(None, "start text with the BOS token (default: as the model was trained)")
    output: str | None = flag(None, "a JSONL file for the completions, in order (default: print them)")
    overwrite: bool = flag(False, "replace an existing --output")


@dataclass(frozen=True)
class SamplingFlags:
    """Sampling."""

    max_new_tokens: int = flag(128, "the most for each prompt", least=1)
    temperature: float = flag(1.0, "divides the logits", least=0)
    top_k: int | None = flag(None, "draw from the K likeliest tokens", least=1)
    top_p: float | None = flag(None, "draw from the fewest tokens whose probabilities reach P", above=0)
    greedy: bool = flag(False, "always take the likeliest token")
    seed: int = flag(1234, "with a prompt's place in the input, it settles the sample", least=0)
    stop_tokens: tuple[str, ...] = flag((), "ids or tokens' texts that end a completion, besides the model's own")
    batch_size: int = flag(32, "prompts at once on each replica", least=1)

    def __post_init__(self) -> None:
        if (self.top_p or 1) > 1:
            raise UserError(f"--top-p is a probability, not {self.top_p:g}. Use 0.9, say.")
        if self.temperature < 1e-6:
            raise UserError("--temperature must be at least 1e-6. For the likeliest token, use --greedy.")
        unused = [name for name in non_default(self) if name in ("temperature", "top_k", "top_p", "seed")]
        if self.greedy and unused:
            raise UserError(f"--greedy draws nothing, so {flag_name(unused[0])} has no effect. Drop one of them.")


def _as_in(group: type, name: str) -> Any:
    original = next(entry for entry in fields(group) if entry.name == name)
    return flag(original.default, **original.metadata)


@dataclass(frozen=True)
class PlacementFlags:
    """Layout and device."""

    tp: int = _as_in(LayoutFlags, "tp")
    pp: int = _as_in(LayoutFlags, "pp")
    cp: int = flag(1, "while generating, these ranks are replicas too", aliases=("context-parallel-size",), least=1)
    dp: int | None = _as_in(LayoutFlags, "dp")
    pipeline_layers: tuple[int, ...] = _as_in(LayoutFlags, "pipeline_layers")
    distributed_backend: Literal["nccl", "gloo"] | None = _as_in(LayoutFlags, "distributed_backend")
    distributed_timeout_minutes: float = _as_in(LayoutFlags, "distributed_timeout_minutes")
    bf16: bool | None = _as_in(RunFlags, "bf16")
    fp16: bool = flag(False, "compute in fp16", rivals=("bf16", "fp32"))
    fp32: bool = _as_in(RunFlags, "fp32")
    cpu: bool = _as_in(RunFlags, "cpu")
    kernels: Literal["auto", "triton", "torch"] = _as_in(SpeedFlags, "kernels")


@dataclass(frozen=True)
class GenerateSettings:
    """Model."""

    init_from: str = flag(help="a checkpoint, or a Hugging Face folder or hub name")
    prompts: PromptFlags = field(default_factory=PromptFlags)
    sampling: SamplingFlags = field(default_factory=SamplingFlags)
    placement: PlacementFlags = field(default_factory=PlacementFlags)
    tokenizer: TokenizerFlags = field(default_factory=TokenizerFlags)
    reading: ReadFlags = field(default_factory=ReadFlags)

    def __post_init__(self) -> None:
        prompts = self.prompts
        if (prompts.prompt is None) == (not prompts.input):
            raise UserError("give either --prompt TEXT or --input FILE.")
        unused = non_default(self.reading) + ["prompt_key"] * bool(prompts.prompt_key)
        if unused and not prompts.input:
            raise UserError(f"{flag_name(unused[0])} is for --input, and has no effect on --prompt. Drop it.")
        if prompts.overwrite and not prompts.output:
            raise UserError("--overwrite has nothing to replace. Drop it, or give --output.")
