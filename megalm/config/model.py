"""The model's flags, and how they resolve to a ModelConfig."""

import math
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

from megalm.config.experts import ExpertFlags, resolve_experts
from megalm.config.flags import flag, flag_name, flag_values
from megalm.config.lora import LoRAFlags, resolve_lora
from megalm.errors import UserError
from megalm.models.config import GATED, LongRope, ModelConfig, RotaryScaling
from megalm.models.families import every_nth, families
from megalm.models.hf_config import to_hf

# Without --arch, any of these flags starts the model from Megatron's defaults, and the result decides its family.
DESCRIBING_FLAGS = ("position_embedding_type", "disable_bias_linear", "add_qkv_bias", "qk_layernorm")
MEGATRON_FAMILIES = ("gpt2", "neox", "llama", "qwen2", "qwen3", "mistral")
MEGATRON_SPARSE_FAMILIES = ("mixtral", "qwen3_moe")

if TYPE_CHECKING:
    Arch = str
else:
    Arch = Literal[tuple(families())]


@dataclass(frozen=True)
class ModelFlags:
    """Model."""

    arch: Arch | None = flag(
        None,
        "the model family, which sets these flags' defaults, unless Megatron's flags describe another (default: gpt2)",
    )
    num_layers: int | None = flag(None, "number of transformer layers (default: 12)", least=1)
    hidden_size: int | None = flag(None, "width of the hidden states (default: 768)", least=1)
    ffn_hidden_size: int | None = flag(None, "width of the MLP (default: 4 x hidden; 8/3 x if gated)", least=1)
    num_attention_heads: int | None = flag(None, "number of query heads (default: hidden size / 64)", least=1)
    num_query_groups: int | None = flag(
        None,
        "number of key/value heads (default: one for each query head)",
        aliases=("num-key-value-heads", "num-kv-heads"),
        least=1,
    )
    kv_channels: int | None = flag(None, "size of an attention head (default: hidden size / heads)", least=1)
    vocab_size: int | None = flag(None, "number of rows in the embedding (default: the tokenizer's size)", least=1)
    make_vocab_size_divisible_by: int | None = flag(
        None, "round the vocabulary up to a multiple of N; the added rows are trained and exported", least=1
    )
    max_position_embeddings: int | None = flag(None, "the model's context length (default: --seq-length)", least=1)
    normalization: Literal["LayerNorm", "RMSNorm"] | None = flag(None, "the kind of norm (default: the family's)")
    norm_epsilon: float | None = flag(
        None, "added to the variance in each norm (default: the family's)", aliases=("layernorm-epsilon",), above=0
    )
    swiglu: bool | None = flag(None, "use a gated SwiGLU MLP in place of GELU (default: the family's)")
    openai_gelu: bool | None = flag(
        None, "use GELU's tanh approximation, not the exact function (default: the family's)"
    )
    disable_bias_linear: bool | None = flag(None, "give the linear layers no biases (default: the family's)")
    add_qkv_bias: bool | None = flag(None, "give the query, key and value projections biases (default: the family's)")
    qk_layernorm: bool | None = flag(None, "apply RMSNorm to the queries and keys (default: the family's)")
    parallel_residual: bool | None = flag(None, "run attention and the MLP side by side (default: for neox only)")
    position_embedding_type: Literal["learned_absolute", "rope"] | None = flag(
        None, "learned position embeddings, or rotary ones (default: the family's)"
    )
    rotary_percent: float | None = flag(
        None, "share of each head that rotary embeddings rotate; 0 uses learned position embeddings", least=0
    )
    rotary_base: float | None = flag(
        None, "base of the rotary frequencies, or rope_theta, unless the family has its own (default: 10000)", above=1
    )
    rotary_scaling: Literal["none", "linear", "llama3", "yarn"] | None = flag(
        None, "how rotary frequencies are scaled to extend the context"
    )
    rotary_scaling_factor: float | None = flag(
        None, "the factor by which --rotary-scaling extends the context", aliases=("rope-scaling-factor",), least=1
    )
    rotary_original_length: int | None = flag(None, "the context length before llama3 or yarn scaling", least=1)
    sliding_window: int | None = flag(
        None, "attend only to the last N tokens, the current one included; 0 removes a model's window", least=0
    )
    window_attn_skip_freq: int | None = flag(
        None, "give every Nth layer full attention in place of the sliding window; 0 gives all the window", least=0
    )
    final_logit_softcapping: float | None = flag(
        None, "keep the logits within X of zero, as X tanh(logit / X); 0 removes a model's soft cap", least=0
    )
    untie_embeddings_and_output_weights: bool | None = flag(
        None, "give the output layer a matrix of its own (default: tied for gpt2, gemma3 and smollm3)"
    )
    hidden_dropout: float | None = flag(
        None, "dropout probability on the embeddings and the residual branches", least=0, below=1
    )
    attention_dropout: float | None = flag(
        None, "dropout probability on the attention weights (default: 0.1 for gpt2, else 0)", least=0, below=1
    )
    init_method_std: float | None = flag(None, "standard deviation of random initial weights (default: 0.02)", above=0)
    experts: ExpertFlags = field(default_factory=ExpertFlags)
    lora: LoRAFlags = field(default_factory=LoRAFlags)


def resolve_model(flags: ModelFlags, base: ModelConfig | None, vocab_size: int | None, seq_length: int) -> ModelConfig:
    """Applies the flags to `base` or, without one, to the family's preset and the tokenizer's `vocab_size`."""
    fields = ModelConfig.__dataclass_fields__
    chosen = {name: value for name, value in flag_values(flags).items() if name in fields and value is not None}
    chosen.pop("rotary_scaling", None)
    if flags.final_logit_softcapping == 0:
        chosen["final_logit_softcapping"] = None
    if flags.hidden_dropout is not None:
        chosen["embedding_dropout"] = flags.hidden_dropout
    if flags.untie_embeddings_and_output_weights is not None:
        chosen["tied"] = not flags.untie_embeddings_and_output_weights
    if flags.swiglu or (flags.swiglu is False and (base or _from_preset(chosen, 1, 1)).activation == "swiglu"):
        chosen["activation"] = "swiglu" if flags.swiglu else "gelu"
    if base and flags.arch not in (None, base.arch):
        upcycles = families()[flags.arch].preset.get("num_experts") and not base.num_experts
        cure = "Drop it; --num-experts alone gives that model experts." if upcycles else "Drop it."
        raise UserError(f"--arch {flags.arch} does not match the {base.arch} model that the run starts from. {cure}")
    config = replace(base, **chosen) if base else _from_preset(chosen, vocab_size, seq_length)
    described = base is None and _describes_family(flags)
    if described and config.activation == "gelu_tanh":
        config = replace(config, activation="gelu")
    config = replace(config, **_layer_fields(flags, config))
    config = replace(config, **_layer_lists(config, base))
    config = replace(config, **_window_fields(flags, config))
    if multiple := flags.make_vocab_size_divisible_by:
        config = replace(config, vocab_size=-(-config.vocab_size // multiple) * multiple)
    config = replace(config, rotary_scaling=_scaling(flags, base or config))
    if config.rotary_percent and flags.max_position_embeddings is None:
        config = replace(config, max_position_embeddings=max(config.max_position_embeddings, seq_length))
    _check(config, flags, seq_length, described)
    _check_rope_is_used(config, base)
    config = config.for_length(seq_length)
    config = resolve_experts(flags.experts, config, base)
    return resolve_lora(flags.lora, replace(config, arch=_family_of(config)) if described else config)


def implied_flags(flags: ModelFlags, config: ModelConfig) -> dict[str, bool]:
    """The flags that give `config` again once --arch names its family, whose defaults may differ from Megatron's."""
    if not _describes_family(flags):
        return {}
    implied = {"add_qkv_bias": config.qkv_bias, "qk_layernorm": config.qk_norm}
    if config.attention_output_bias == config.mlp_bias:
        implied["disable_bias_linear"] = not config.mlp_bias
    if not config.gated:
        implied["openai_gelu"] = config.activation == "gelu_tanh"
    return implied


def _describes_family(flags: ModelFlags) -> bool:
    return flags.arch is None and any(getattr(flags, name) is not None for name in DESCRIBING_FLAGS)


def _family_of(config: ModelConfig) -> str:
    """The first family as which transformers can load this model. If there is none, the model cannot be exported."""
    for arch in MEGATRON_SPARSE_FAMILIES if config.num_experts else MEGATRON_FAMILIES:
        with suppress(UserError):
            to_hf(replace(config, arch=arch, vocab_size=config.vocab_size or 1), "float32")
            return arch
    return config.arch


def _layer_fields(flags: ModelFlags, config: ModelConfig) -> dict[str, Any]:
    """The fields of ModelConfig that follow from the flags for biases, QK norms, GELU and positions."""
    fields: dict[str, Any] = {}
    if flags.disable_bias_linear is not None:
        fields |= dict.fromkeys(("qkv_bias", "attention_output_bias", "mlp_bias"), not flags.disable_bias_linear)
    if flags.add_qkv_bias is not None:
        fields["qkv_bias"] = flags.add_qkv_bias or fields.get("attention_output_bias", config.attention_output_bias)
    if flags.qk_layernorm is not None:
        fields["qk_norm"] = flags.qk_layernorm
    if flags.openai_gelu is not None and not config.gated:
        fields["activation"] = "gelu_tanh" if flags.openai_gelu else "gelu"
    if kind := flags.position_embedding_type:
        if flags.rotary_percent is not None and bool(flags.rotary_percent) != (kind == "rope"):
            raise UserError(f"--rotary-percent {flags.rotary_percent} contradicts --position-embedding-type {kind}.")
        fields["rotary_percent"] = (config.rotary_percent or 1.0) if kind == "rope" else 0.0
    return fields


def _layer_lists(config: ModelConfig, base: ModelConfig | None) -> dict[str, Any]:
    """The fields that list layers. The layers that `base` does not have follow the family's pattern."""
    known = base.num_layers if base else 0
    lists = {"no_rope_layers": tuple(layer for layer in config.no_rope_layers if layer < config.num_layers)}
    for name, interval in families()[config.arch].layer_patterns.items():
        kept = [layer for layer in getattr(config, name) if layer < config.num_layers]
        lists[name] = (*kept, *(layer for layer in every_nth(interval, config.num_layers) if layer >= known))
    return lists


def _window_fields(flags: ModelFlags, config: ModelConfig) -> dict[str, Any]:
    """The sliding window and its layers. A model in which no layer is left with the window has none."""
    frequency = flags.window_attn_skip_freq
    if frequency is not None and not config.sliding_window:
        raise UserError("--window-attn-skip-freq needs a window. Add --sliding-window, such as 1024.")
    if frequency is None:
        full = tuple(layer for layer in config.full_attention_layers if layer < config.num_layers)
    else:
        full = every_nth(frequency, config.num_layers) if frequency else ()
    if config.sliding_window and len(full) < config.num_layers:
        return {"full_attention_layers": full}
    if flags.sliding_window or frequency:
        raise UserError("no layer would have the sliding window. Use --window-attn-skip-freq 0, or 2 or more.")
    return {"sliding_window": None, "full_attention_layers": ()}


def differences(old: ModelConfig, new: ModelConfig) -> list[str]:
    """The fields that make `new` another model. A rotary model's context length matters only to its export."""
    same = {"bos_token_id", "eos_token_ids", "pad_token_id", "score_offset", "score_std"}
    same |= {"max_position_embeddings"} if old.rotary_percent else set()
    before, after = _compared_fields(old), _compared_fields(new)
    return [f"{name} {was} -> {after[name]}" for name, was in before.items() if was != after[name] and name not in same]


def _compared_fields(config: ModelConfig) -> dict[str, Any]:
    """LoRA's settings stand among the others. Its base is left out, since that may have moved."""
    fields = asdict(config)
    lora = fields.pop("lora") or {}
    names = ("rank", "dropout", "tokens")  # `resolve_lora` refuses another alpha or other targets.
    return fields | {f"lora_{name}": lora.get(name) or 0 for name in names}


def _from_preset(chosen: dict[str, Any], vocab_size: int | None, seq_length: int) -> ModelConfig:
    arch = chosen.get("arch", "gpt2")
    values = {"arch": arch, "num_layers": 12, "hidden_size": 768, **families()[arch].preset, **chosen}
    hidden = values["hidden_size"]
    heads = values.setdefault("num_attention_heads", max(1, hidden // 64))
    if "kv_channels" not in values and hidden % heads:
        fitting = min((n for n in range(1, hidden + 1) if hidden % n == 0), key=lambda n: abs(n - heads))
        raise UserError(
            f"--hidden-size {hidden} is not a multiple of --num-attention-heads {heads}. "
            f"Use {fitting} heads, or give --kv-channels."
        )
    if values.setdefault("vocab_size", vocab_size) is None:
        raise UserError("the vocabulary's size is unknown. Give --vocab-size, or a tokenizer with --tokenizer-model.")
    gated = values.get("activation", "swiglu") in GATED
    derived = {
        "ffn_hidden_size": max(64, 8 * hidden // 3 // 64 * 64) if gated else 4 * hidden,
        "num_query_groups": heads,
        "kv_channels": hidden // heads,
        "max_position_embeddings": seq_length,
    }
    return ModelConfig(**derived | values)


def _scaling(flags: ModelFlags, base: ModelConfig) -> RotaryScaling | None:
    old = base.rotary_scaling
    kind = flags.rotary_scaling or (old.kind if old else "none")
    factor, length = flags.rotary_scaling_factor, flags.rotary_original_length
    if kind == "none":
        if factor or length:
            raise UserError("--rotary-scaling-factor and --rotary-original-length need --rotary-scaling, such as yarn.")
        return None
    if kind == "linear" and length:
        raise UserError("--rotary-original-length has no effect on linear scaling. Drop it, or use llama3 or yarn.")
    if old and old.kind == kind:
        return replace(_with_factor(old, factor or old.factor), original_length=length or old.original_length)
    if factor is None:
        raise UserError(f"--rotary-scaling {kind} needs --rotary-scaling-factor, such as 8.")
    length = length or (old and old.original_length) or base.max_position_embeddings
    return RotaryScaling(kind, factor, None if kind == "linear" else length)


def _with_factor(scaling: RotaryScaling, factor: float) -> RotaryScaling:
    if factor == scaling.factor:
        return scaling
    if isinstance(scaling, LongRope):
        raise UserError(
            "--rotary-scaling-factor cannot extend LongRoPE, whose frequencies follow from the model's lists of "
            "factors. Drop it, or add --rotary-scaling yarn."
        )
    # OLMo 3's config.json spells out YaRN's default attention factor, which must follow the new factor.
    stated = scaling.attention_factor
    is_default = stated and math.isclose(stated, 1 + 0.1 * math.log(scaling.factor), rel_tol=1e-6)
    return replace(scaling, factor=factor, attention_factor=None if is_default else stated)


def _check_rope_is_used(config: ModelConfig, base: ModelConfig | None) -> None:
    """Refuses a change to the RoPE of full attention, in a model whose layers all have the window and another RoPE."""
    if not all(map(config.window_of, range(config.num_layers))):
        return
    before = vars(base) if base else families()[config.arch].preset
    unused = {
        "rotary_base": config.local_rotary_base,
        "rotary_scaling": config.rotary_scaling and not config.local_rotary_scaling,
    }
    for name in filter(unused.get, unused):
        if getattr(config, name) != before.get(name):
            raise UserError(
                f"in {config.arch}, {flag_name(name)} applies only to layers without the sliding window, and this "
                "model has none. Drop it, or add --window-attn-skip-freq 2."
            )


def _check(config: ModelConfig, flags: ModelFlags, seq_length: int, described: bool) -> None:
    heads, groups = config.num_attention_heads, config.num_query_groups
    if heads % groups:
        fitting = ", ".join(str(n) for n in range(1, heads + 1) if heads % n == 0)
        raise UserError(f"--num-query-groups {groups} does not divide --num-attention-heads {heads}. Use {fitting}.")
    if described and flags.qk_layernorm and config.normalization != "RMSNorm":
        raise UserError(
            "--qk-layernorm is always an RMSNorm here, and Megatron's would be a LayerNorm in this model. "
            "Add --normalization RMSNorm or, to keep LayerNorm in the other places, name an --arch."
        )
    if flags.openai_gelu is False and config.activation == "geglu":
        raise UserError("a GeGLU MLP always has GELU's tanh approximation. Drop --no-openai-gelu.")
    if flags.openai_gelu and config.activation == "swiglu":
        raise UserError("--openai-gelu has no effect on a SwiGLU MLP. Drop it, or add --no-swiglu.")
    if config.rotary_percent > 1:
        raise UserError(f"--rotary-percent is a share from 0 to 1, not {config.rotary_percent}.")
    if config.rotary_percent and (config.rotary_channels % 2 or not config.rotary_channels):
        raise UserError(
            f"--rotary-percent {config.rotary_percent} of a head of {config.kv_channels} is {config.rotary_channels} "
            f"channels, but they rotate in pairs. Use --kv-channels {-(-config.kv_channels // 8) * 8}."
        )
    scaling = config.rotary_scaling
    if config.rotary_percent and isinstance(scaling, LongRope):
        if 2 * len(scaling.long_factor) != config.rotary_channels:
            raise UserError(
                f"the model's LongRoPE factors are for {2 * len(scaling.long_factor)} rotated channels, and the flags "
                f"give {config.rotary_channels}. Keep the model's head size, or add --rotary-scaling none."
            )
        if scaling.original_length == 1:
            raise UserError("LongRoPE needs a --rotary-original-length of 2 or more, such as 4096.")
    if not config.rotary_percent:
        for name in ("rotary_base", "rotary_scaling"):
            if getattr(flags, name) not in (None, "none"):
                raise UserError(
                    f"{flag_name(name)} has no effect on learned positions. Use --position-embedding-type rope."
                )
        if seq_length > config.max_position_embeddings:
            raise UserError(
                f"--seq-length {seq_length} is more than the model's {config.max_position_embeddings} learned "
                f"positions (--max-position-embeddings). Use --seq-length {config.max_position_embeddings}."
            )
