"""Qwen3: Llama with an RMSNorm on each head's queries and keys."""

from megalm.models.families import Family, llama, qwen2

FAMILY = Family(
    model_type="qwen3",
    architecture="Qwen3ForCausalLM",
    preset={"qk_norm": True, "norm_epsilon": 1e-6},
    keys={**qwen2.FAMILY.keys, **llama.BIAS_KEYS, "kv_channels": ("head_dim", 128)},
    activations=llama.ACTIVATIONS,
    tensors=llama.TENSORS,
    with_experts="qwen3_moe",
    window_is_optional=True,
    has_layer_types=True,
)
