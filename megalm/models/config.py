"""The decoder's architecture, with every setting resolved."""

from dataclasses import dataclass
from typing import Any, Literal

Arch = Literal["gpt2", "neox", "llama", "mistral", "qwen2", "qwen3"]


@dataclass(frozen=True)
class RotaryScaling:
    kind: Literal["linear", "llama3", "yarn"]
    factor: float
    original_length: int | None = None  # llama3 and yarn
    low_freq_factor: float = 1.0  # llama3
    high_freq_factor: float = 4.0
    beta_fast: float = 32.0  # yarn
    beta_slow: float = 1.0
    truncate: bool = True
    attention_factor: float | None = None  # None is 0.1 ln(factor) + 1


@dataclass(frozen=True)
class ModelConfig:
    arch: Arch
    num_layers: int
    hidden_size: int
    ffn_hidden_size: int
    num_attention_heads: int
    num_query_groups: int
    kv_channels: int
    vocab_size: int
    max_position_embeddings: int
    normalization: Literal["LayerNorm", "RMSNorm"] = "RMSNorm"
    norm_epsilon: float = 1e-5
    activation: Literal["gelu", "gelu_tanh", "swiglu"] = "swiglu"
    rotary_percent: float = 1.0  # 0 is learned positions
    rotary_base: float = 10000.0
    rotary_scaling: RotaryScaling | None = None
    parallel_residual: bool = False
    qkv_bias: bool = False
    attention_output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    tied: bool = False
    num_labels: int = 0  # The outputs of a scalar head; 0 is a language model.
    label_names: tuple[str, ...] = ()  # One for each output, if they have names.
    score_bias: bool = False
    score_offset: float = 0.0  # Subtracted from a reward model's scores.
    score_std: float | None = None  # Of a fresh scalar head; None is init_method_std.
    sliding_window: int | None = None  # Never applied: longer rows are refused.
    embedding_dropout: float = 0.0
    hidden_dropout: float = 0.0
    attention_dropout: float = 0.0
    init_method_std: float = 0.02
    bos_token_id: int | None = None
    eos_token_ids: tuple[int, ...] = ()
    pad_token_id: int | None = None

    @property
    def rotary_channels(self) -> int:
        return int(self.kv_channels * self.rotary_percent)

    @property
    def is_reward_model(self) -> bool:
        """A rater has several outputs, or one that is named after its criterion."""
        return self.num_labels == 1 and not self.label_names

    @classmethod
    def from_json(cls, entries: dict[str, Any]) -> "ModelConfig":
        """The inverse of `dataclasses.asdict`, after a trip through JSON."""
        scaling = entries["rotary_scaling"] and RotaryScaling(**entries["rotary_scaling"])
        entries = {name: tuple(value) if isinstance(value, list) else value for name, value in entries.items()}
        entries["rotary_scaling"] = scaling
        return cls(**entries)


_BIASED = {"normalization": "LayerNorm", "qkv_bias": True, "attention_output_bias": True, "mlp_bias": True}
_DROPOUT = {"embedding_dropout": 0.1, "hidden_dropout": 0.1, "attention_dropout": 0.1}

# What each family changes from the defaults above, which are Llama's.
PRESETS: dict[str, dict[str, Any]] = {
    "gpt2": {**_BIASED, **_DROPOUT, "activation": "gelu_tanh", "rotary_percent": 0.0, "tied": True},
    "neox": {**_BIASED, "activation": "gelu", "rotary_percent": 0.25, "parallel_residual": True},
    "llama": {},
    "mistral": {},
    "qwen2": {"qkv_bias": True, "norm_epsilon": 1e-6},
    "qwen3": {"qk_norm": True, "norm_epsilon": 1e-6},
}
