"""The flags of `megalm generate`."""

from dataclasses import dataclass, field, fields
from typing import Any, Literal

from megalm.config.data import INPUT_HELP, ReadFlags
from megalm.config.flags import flag, flag_name, non_default
from megalm.config.lora import LORA_BASE_HELP
from megalm.config.settings import LayoutFlags, RunFlags, SpeedFlags, TokenizerFlags
from megalm.errors import UserError
from megalm.tasks.finetune.config import TEMPLATE_KWARGS_HELP


@dataclass(frozen=True)
class PromptFlags:
    """Prompts and output."""

    prompt: str | None = flag(None, "a text for the model to continue")
    input: tuple[str, ...] = flag((), f"rows with `messages`, `prompt`, `instruction` or `text`: {INPUT_HELP}")
    prompt_key: str | None = flag(None, "the key or column of --input that holds the text or the messages")
    chat: bool = flag(False, "wrap each text prompt in the chat template, as a user's message")
    system: str | None = flag(None, "a system message for every chat, replacing the chat's own")
    chat_template: str | None = flag(None, "the chat template: chatml, or a Jinja file (default: the tokenizer's)")
    chat_template_kwargs: str | None = flag(None, TEMPLATE_KWARGS_HELP)
    prepend_bos: bool | None = flag(None, "start text prompts with BOS (default: as the model was trained)")
    output: str | None = flag(None, "a JSONL file for the completions, in order (default: print them)")
    overwrite: bool = flag(False, "replace an existing --output")


@dataclass(frozen=True)
class SamplingFlags:
    """Sampling."""

    max_new_tokens: int = flag(128, "the most tokens to generate for each prompt", least=1)
    temperature: float = flag(1.0, "the sampling temperature, which divides the logits", least=0)
    top_k: int | None = flag(None, "sample from the K most likely tokens", least=1)
    top_p: float | None = flag(None, "sample from the fewest tokens whose probabilities sum to P", above=0)
    greedy: bool = flag(False, "greedy decoding: always take the most likely token")
    seed: int = flag(1234, "the sampling seed, which is combined with each prompt's row number", least=0)
    stop_tokens: tuple[str, ...] = flag((), "more tokens that end a completion, as ids or text")
    stop_strings: tuple[str, ...] = flag((), "texts that end a completion, and are left out of it")

    def __post_init__(self) -> None:
        if "" in self.stop_strings:
            raise UserError("--stop-strings cannot be empty. For a line break, type $'\\n' in bash.")
        if (self.top_p or 1) > 1:
            raise UserError(f"--top-p is a probability, not {self.top_p:g}. Use 0.9, say.")
        if self.temperature < 1e-6:
            raise UserError("--temperature must be at least 1e-6. For the likeliest token, use --greedy.")
        for_sampling = ("temperature", "top_k", "top_p", "seed", "num_generations")
        unused = [name for name in non_default(self) if name in for_sampling]
        if self.greedy and unused:
            raise UserError(f"--greedy does not sample, so {flag_name(unused[0])} has no effect. Drop one of them.")


@dataclass(frozen=True)
class BatchSamplingFlags(SamplingFlags):
    """Sampling."""

    num_generations: int = flag(1, "completions to sample for each prompt, which is prefilled once", least=1)
    batch_size: int = flag(32, "completions that each DP rank generates at once", least=1)


def copy_flag(group: type, name: str) -> Any:
    original = next(entry for entry in fields(group) if entry.name == name)
    return flag(original.default, **original.metadata)


@dataclass(frozen=True)
class PlacementFlags:
    """Layout and device."""

    tp: int = copy_flag(LayoutFlags, "tp")
    pp: int = copy_flag(LayoutFlags, "pp")
    cp: int = flag(1, "CP ranks; they split the prompts, as DP ranks do", aliases=("context-parallel-size",), least=1)
    dp: int | None = copy_flag(LayoutFlags, "dp")
    ep: int = copy_flag(LayoutFlags, "ep")
    pipeline_layers: tuple[int, ...] = copy_flag(LayoutFlags, "pipeline_layers")
    distributed_backend: Literal["nccl", "gloo"] | None = copy_flag(LayoutFlags, "distributed_backend")
    distributed_timeout_minutes: float = copy_flag(LayoutFlags, "distributed_timeout_minutes")
    bf16: bool | None = copy_flag(RunFlags, "bf16")
    fp16: bool = flag(False, "compute in fp16", rivals=("bf16", "fp32"))
    fp32: bool = copy_flag(RunFlags, "fp32")
    cpu: bool = copy_flag(RunFlags, "cpu")
    kernels: Literal["auto", "triton", "torch"] = copy_flag(SpeedFlags, "kernels")


@dataclass(frozen=True)
class GenerateSettings:
    """Model."""

    init_from: str = flag(
        help="the language model: a checkpoint, or a Hugging Face folder or hub name", checkpoint=True
    )
    lora_base: str | None = flag(None, LORA_BASE_HELP, path=True, checkpoint=True)
    prompts: PromptFlags = field(default_factory=PromptFlags)
    sampling: BatchSamplingFlags = field(default_factory=BatchSamplingFlags)
    placement: PlacementFlags = field(default_factory=PlacementFlags)
    tokenizer: TokenizerFlags = field(default_factory=TokenizerFlags)
    reading: ReadFlags = field(default_factory=ReadFlags)

    def __post_init__(self) -> None:
        prompts = self.prompts
        if (prompts.prompt is None) == (not prompts.input):
            raise UserError("give either --prompt TEXT or --input FILE.")
        unused = non_default(self.reading) + (["prompt_key"] if prompts.prompt_key else [])
        if unused and not prompts.input:
            raise UserError(f"{flag_name(unused[0])} is for --input, and has no effect on --prompt. Drop it.")
        if prompts.overwrite and not prompts.output:
            raise UserError("--overwrite has nothing to replace. Drop it, or give --output.")


SETTINGS = GenerateSettings
ABOUT = "Continues a prompt, a chat, or each row of a file."
REPLACED = {
    "load": "use --init-from.",
    "max_length": "use --max-new-tokens.",
    "do_sample": "sampling is the default.",
    **dict.fromkeys(("n", "num_samples", "num_return_sequences"), "use `megalm generate --num-generations`."),
}
