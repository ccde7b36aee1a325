"""Sampling parameters, and the limits that a model puts on a prompt. Needs no torch."""

from collections.abc import Collection
from dataclasses import dataclass

from megalm.models.config import ModelConfig

PREFILL_TOKENS = 8192  # Roughly the most prompt tokens in one forward pass, which bounds activation memory.
SPAN_MULTIPLE = 16  # With any other length, the GPU's SDPA kernel copies its mask at every call.


@dataclass(frozen=True)
class SamplingParams:
    max_new_tokens: int
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None  # Applied after top_k.
    greedy: bool = False
    stop_tokens: tuple[int, ...] = ()
    seed: int = 0
    batch_size: int | None = None  # The most rows in one rank's KV cache at once. None is no limit.
    num_samples: int = 1  # Completions for each prompt.

    def __post_init__(self) -> None:
        sizes = (self.max_new_tokens, self.temperature, self.top_k, self.top_p, self.batch_size, self.num_samples)
        if any(size is not None and not size > 0 for size in sizes) or (self.top_p or 0) > 1:
            raise ValueError(f"sizes and the temperature must be positive, and top_p at most 1: {self}")


def rounded_span(span: int) -> int:
    """The slots of a row of the KV cache that holds so many tokens."""
    return span + -span % SPAN_MULTIPLE


def longest_text(config: ModelConfig) -> int | None:
    """The most tokens in a prompt and its completion. Rotary positions have no hard limit."""
    return None if config.rotary_percent else config.max_position_embeddings


def prompt_problem(prompt: Collection[int], config: ModelConfig) -> str | None:
    """The reason that the model cannot continue this prompt, or None if it can."""
    limit = longest_text(config)
    if not len(prompt):
        return "the prompt has no tokens. Give some text to continue"
    if limit and len(prompt) >= limit:
        return f"the prompt has {len(prompt)} tokens, and the model's positions end at {limit}. Use at most {limit - 1}"
    if min(prompt) < 0 or max(prompt) >= config.vocab_size:
        return f"the prompt has ids outside the model's vocabulary of {config.vocab_size}. Use its own tokenizer"
    return None
