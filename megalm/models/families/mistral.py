"""Mistral: Llama with a sliding window."""

from megalm.models.families import Family, common_keys, llama

FAMILY = Family(
    model_type="mistral",
    architecture="MistralForCausalLM",
    keys={
        **common_keys(vocab=32000, hidden=4096, layers=32, heads=32, ffn=14336, positions=131072),
        **llama.ATTENTION_KEYS,
        "num_query_groups": ("num_key_value_heads", 8),
        "sliding_window": ("sliding_window", 4096),
    },
    activations=llama.ACTIVATIONS,
    tensors=llama.TENSORS,
    has_layer_types=True,
    with_experts="mixtral",
)
