"""Qwen2 and Qwen2.5: Llama with biases on the queries, keys and values."""

from megalm.models.families import Family, common_keys, llama

FAMILY = Family(
    model_type="qwen2",
    architecture="Qwen2ForCausalLM",
    preset={"qkv_bias": True, "norm_epsilon": 1e-6},
    keys={
        **common_keys(vocab=151936, hidden=4096, layers=32, heads=32, ffn=22016, positions=32768),
        **llama.ATTENTION_KEYS,
        "num_query_groups": ("num_key_value_heads", 32),
        "sliding_window": ("sliding_window", 4096),
        "bos_token_id": ("bos_token_id", None),
        "eos_token_ids": ("eos_token_id", None),
    },
    activations=llama.ACTIVATIONS,
    tensors=llama.TENSORS,
    fixed={"use_mrope": False},
    window_is_optional=True,
    has_layer_types=True,
)
