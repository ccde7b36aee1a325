"""A model's hyperparameters, all resolved. Checkpoints store these fields by name, so never rename one."""

from dataclasses import dataclass, replace
from typing import Any, Literal

GATED = ("swiglu", "geglu")  # The activations that multiply a second projection. GeGLU has GELU's tanh approximation.


@dataclass(frozen=True)
class RotaryScaling:
    kind: Literal["linear", "llama3", "yarn", "longrope"]
    factor: float
    original_length: int | None = None  # The context length before scaling. Linear scaling has none.
    low_freq_factor: float = 1.0  # This and `high_freq_factor` apply only to llama3 scaling.
    high_freq_factor: float = 4.0
    beta_fast: float = 32.0  # This and the fields below apply only to YaRN.
    beta_slow: float = 1.0
    truncate: bool = True
    attention_factor: float | None = None  # None means 0.1 ln(factor) + 1.


@dataclass(frozen=True)
class LongRope(RotaryScaling):
    """Divides each pair of channels' frequency by a factor of its own.

    `attention_factor` applies too, and None means sqrt(1 + ln(factor) / ln(original_length)).
    """

    short_factor: tuple[float, ...] = ()  # The factors in use. `ModelConfig.for_length` replaces them for long texts.
    long_factor: tuple[float, ...] = ()


@dataclass(frozen=True)
class LoRABase:
    """The model whose frozen weights some adapters belong to. Their checkpoints hold no copy of it."""

    name: str  # Its name on the hub, or else its folder.
    folder: str
    identity: str
    # A Hugging Face model's identity only samples its matrices. This covers all their bytes, once a run has read them.
    checksum: str | None = None
    stamp: str | None = None  # Stands for the sizes and times of the files. While it stays, so does the checksum.


@dataclass(frozen=True)
class LoRAConfig:
    rank: int
    alpha: float
    targets: tuple[str, ...]  # The adapted modules of a layer, under megalm's names, such as `attention.q`.
    dropout: float = 0.0
    tokens: tuple[int, ...] = ()  # The tokens whose rows of the embedding and the head are trained, in order.
    base: LoRABase | None = None  # None only where a model is planned or verified.

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    @classmethod
    def from_json(cls, entries: dict[str, Any]) -> "LoRAConfig":
        base = entries["base"] and LoRABase(**entries["base"])
        stored = cls(**entries)
        return replace(stored, targets=tuple(stored.targets), tokens=tuple(stored.tokens), base=base)


@dataclass(frozen=True)
class ModelConfig:
    arch: str  # The name of a file in families/.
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
    activation: Literal["gelu", "gelu_tanh", "swiglu", "geglu"] = "swiglu"
    rotary_percent: float = 1.0  # 0 means learned position embeddings.
    rotary_base: float = 10000.0
    rotary_scaling: RotaryScaling | None = None
    parallel_residual: bool = False
    qkv_bias: bool = False
    attention_output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    tied: bool = False
    num_labels: int = 0  # The outputs of a scalar head; 0 means a language-model head.
    label_names: tuple[str, ...] = ()  # The names of a scalar head's outputs, if they have any.
    score_bias: bool = False
    score_offset: float = 0.0  # Subtracted from a reward model's scores.
    score_std: float | None = None  # Initialises a new scalar head; None means init_method_std.
    sliding_window: int | None = None  # How many tokens a token attends to, itself included.
    full_attention_layers: tuple[int, ...] = ()  # The layers that have no sliding window, in order. Never all of them.
    embedding_dropout: float = 0.0
    hidden_dropout: float = 0.0
    attention_dropout: float = 0.0
    init_method_std: float = 0.02
    bos_token_id: int | None = None
    eos_token_ids: tuple[int, ...] = ()
    pad_token_id: int | None = None
    lora: LoRAConfig | None = None
    qk_norm_across_heads: bool = False  # QK-norm takes its statistic over all the heads, not over each.
    norm_placement: Literal["pre", "post", "both"] = "pre"  # On each block's input, its output, or both.
    zero_centered_norms: bool = False  # Each RMSNorm's gain is 1 + its weight.
    scale_embeddings: bool = False  # Multiplies the token embeddings by sqrt(hidden_size).
    query_pre_attn_scalar: int | None = None  # Attention scores are divided by its square root. None means kv_channels.
    local_rotary_base: float | None = None  # The base in layers with the sliding window. None means rotary_base.
    local_rotary_scaling: bool = True  # False leaves the layers with the sliding window out of `rotary_scaling`.
    no_rope_layers: tuple[int, ...] = ()  # The layers without rotary embeddings, in order.
    final_logit_softcapping: float | None = None  # With a cap c, each logit x of the LM head becomes c tanh(x / c).
    num_experts: int = 0  # 0 means a dense model, to which the fields below do not apply.
    moe_router_topk: int = 2
    moe_ffn_hidden_size: int = 0
    moe_dense_layers: tuple[int, ...] = ()  # The layers that have an MLP of `ffn_hidden_size` in place of experts.
    moe_shared_expert_intermediate_size: int = 0
    moe_router_score_function: Literal["softmax", "sigmoid"] = "softmax"
    moe_router_pre_softmax: bool = False
    moe_router_topk_scaling_factor: float = 1.0
    moe_router_enable_expert_bias: bool = False

    @property
    def moe_normalizes(self) -> bool:
        """Whether the weights of a token's experts are divided by their sum."""
        sigmoid = self.moe_router_score_function == "sigmoid"
        return self.moe_router_topk > 1 if sigmoid else not self.moe_router_pre_softmax

    @property
    def gated(self) -> bool:
        return self.activation in GATED

    @property
    def rotary_channels(self) -> int:
        return int(self.kv_channels * self.rotary_percent)

    @property
    def attention_span(self) -> int:
        """The context length or, if shorter, a sliding window that every layer has, or `short_factor_length`."""
        window = None if self.full_attention_layers else self.sliding_window
        return min(filter(None, (self.max_position_embeddings, window, self.short_factor_length)))

    @property
    def short_factor_length(self) -> int | None:
        """The most tokens for which LongRoPE has its short factors. None if the angles are the same at any length."""
        scaling = self.rotary_scaling
        switches = self.rotary_percent and isinstance(scaling, LongRope) and scaling.short_factor != scaling.long_factor
        return scaling.original_length if scaling and switches else None

    def for_length(self, length: int) -> "ModelConfig":
        """The model for texts of up to `length` tokens. If they need LongRoPE's long factors, it has only those."""
        scaling = self.rotary_scaling
        if isinstance(scaling, LongRope) and length > (self.short_factor_length or length):
            return replace(self, rotary_scaling=replace(scaling, short_factor=scaling.long_factor))
        return self

    def window_of(self, layer: int) -> int | None:
        return None if layer in self.full_attention_layers else self.sliding_window

    @property
    def is_reward_model(self) -> bool:
        """A reward model has one unnamed output. A rater has several, or one that is named after its criterion."""
        return self.num_labels == 1 and not self.label_names

    @classmethod
    def from_json(cls, entries: dict[str, Any]) -> "ModelConfig":
        """The inverse of `dataclasses.asdict`, after a trip through JSON."""
        entries = _with_tuples(entries)
        if scaling := entries["rotary_scaling"]:
            kind = LongRope if scaling["kind"] == "longrope" else RotaryScaling
            entries["rotary_scaling"] = kind(**_with_tuples(scaling))
        entries["lora"] = entries.get("lora") and LoRAConfig.from_json(entries["lora"])
        return cls(**entries)


def _with_tuples(entries: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in entries.items()}
