"""SmolLM3: Llama with a tied head, and with no position embedding (NoPE) in every fourth layer."""

from typing import Any

from megalm.models.families import Family, common_keys, layers_at_interval, llama, unsupported

NO_ROPE_INTERVAL = 4


def _no_rope_layers(entries: dict[str, Any], layers: int) -> tuple[int, ...]:
    rotates = entries.get("no_rope_layers")  # In spite of the name, 1 means that a layer has rotary embeddings.
    if rotates is None:
        return layers_at_interval(entries, "no_rope_layer_interval", NO_ROPE_INTERVAL, layers)
    if not isinstance(rotates, list) or len(rotates) < layers or any(entry not in (0, 1) for entry in rotates):
        raise unsupported("no_rope_layers", rotates, f"1 or 0 for each of the {layers} layers")
    return tuple(layer for layer in range(layers) if not rotates[layer])


def _full_attention_layers(entries: dict[str, Any], layers: int) -> tuple[int, ...]:
    return tuple(sorted(set(range(layers)).difference(_no_rope_layers(entries, layers))))


FAMILY = Family(
    model_type="smollm3",
    architecture="SmolLM3ForCausalLM",
    preset={"tied": True, "norm_epsilon": 1e-6, "rotary_base": 2e6},
    layer_patterns={"no_rope_layers": NO_ROPE_INTERVAL},
    keys={
        **common_keys(vocab=128256, hidden=2048, layers=36, heads=16, ffn=11008, positions=32768),
        **llama.ATTENTION_KEYS,
        **llama.BIAS_KEYS,
        "mlp_bias": ("mlp_bias", False),
        "num_query_groups": ("num_key_value_heads", 4),
        "rotary_base": ("rope_theta", 2e6),
        "sliding_window": ("sliding_window", None),
        "tied": ("tie_word_embeddings", True),
        "bos_token_id": ("bos_token_id", 128000),
        "eos_token_ids": ("eos_token_id", 128001),
        "pad_token_id": ("pad_token_id", 128004),
    },
    read=lambda entries, values: {"no_rope_layers": _no_rope_layers(entries, values["num_layers"])},
    write=lambda config: {"no_rope_layers": [int(n not in config.no_rope_layers) for n in range(config.num_layers)]},
    activations=llama.ACTIVATIONS,
    tensors=llama.TENSORS,
    window_is_optional=True,
    has_layer_types=True,
    full_attention_layers=_full_attention_layers,
)
