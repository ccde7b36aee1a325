"""Gemma 3's language model: norms before and after each block, and five layers with a window to one without."""

from dataclasses import replace
from typing import Any

from megalm.models.config import ModelConfig
from megalm.models.families import Family, Multimodal, common_keys, gpt2, layers_at_interval, llama

FULL_ATTENTION_INTERVAL = 6
LOCAL_BASE = 10000.0


def _read(entries: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    return {"query_pre_attn_scalar": None} if values["query_pre_attn_scalar"] == values["kv_channels"] else {}


def _write(config: ModelConfig) -> dict[str, Any]:
    entries = {
        "query_pre_attn_scalar": config.query_pre_attn_scalar or config.kv_channels,
        "rope_local_base_freq": config.local_rotary_base or config.rotary_base,
    }
    # transformers before 4.53, and llama.cpp's converter, read the interval and not `layer_types`.
    full = config.full_attention_layers
    interval = (full[0] + 1 if full else config.num_layers + 1) if config.sliding_window else 1
    return entries | {"sliding_window_pattern": interval}


FAMILY = Family(
    model_type="gemma3_text",
    architecture="Gemma3ForCausalLM",
    classifier="Gemma3TextForSequenceClassification",
    preset={
        "activation": "geglu",
        "norm_placement": "both",
        "zero_centered_norms": True,
        "norm_epsilon": 1e-6,
        "qk_norm": True,
        "scale_embeddings": True,
        "tied": True,
        "sliding_window": 1024,
        "rotary_base": 1e6,
        "local_rotary_base": LOCAL_BASE,
        "local_rotary_scaling": False,
    },
    layer_patterns={"full_attention_layers": FULL_ATTENTION_INTERVAL},
    keys={
        **common_keys(vocab=262208, hidden=2304, layers=26, heads=8, ffn=9216, positions=131072),
        **llama.BIAS_KEYS,
        "num_query_groups": ("num_key_value_heads", 4),
        "kv_channels": ("head_dim", 256),
        "query_pre_attn_scalar": ("query_pre_attn_scalar", 256),
        "activation": ("hidden_activation", "gelu_pytorch_tanh"),
        "rotary_base": ("rope_theta", 1e6),
        "local_rotary_base": ("rope_local_base_freq", LOCAL_BASE),
        "sliding_window": ("sliding_window", 4096),
        "final_logit_softcapping": ("final_logit_softcapping", None),
        "tied": ("tie_word_embeddings", True),
        "bos_token_id": ("bos_token_id", 2),
        "eos_token_ids": ("eos_token_id", 1),
        "pad_token_id": ("pad_token_id", 0),
    },
    read=_read,
    write=_write,
    activations={
        "gelu_pytorch_tanh": "geglu",
        **{name: "geglu" for name, ours in gpt2.ACTIVATIONS.items() if ours == "gelu_tanh"},
        **llama.ACTIVATIONS,
    },
    tensors=replace(
        llama.TENSORS,
        modules={
            **llama.TENSORS.modules,
            "attention_post_norm": "post_attention_layernorm",
            "mlp_norm": "pre_feedforward_layernorm",
            "mlp_post_norm": "post_feedforward_layernorm",
        },
    ),
    fixed={"attn_logit_softcapping": None, "use_bidirectional_attention": False},
    heads_divide_hidden_size=True,
    has_layer_types=True,
    full_attention_layers=lambda entries, layers: layers_at_interval(
        entries, "sliding_window_pattern", FULL_ATTENTION_INTERVAL, layers
    ),
    rope_by_layer_type=True,
    multimodal=Multimodal(
        model_type="gemma3",
        prefixes={"model.language_model.": "model.", "language_model.": ""},
        skipped=("vision_tower.", "multi_modal_projector.", "model.vision_tower.", "model.multi_modal_projector."),
    ),
    tokens_without_rows=1,  # The text-only models share a tokenizer with the others, whose last token is for images.
)
