"""OLMoE: many narrow experts, and one RMSNorm across all query heads and one across all key heads."""

from megalm.models.families import Family, common_keys, llama, qwen3_moe

FAMILY = Family(
    model_type="olmoe",
    architecture="OlmoeForCausalLM",
    preset={
        "qk_norm": True,
        "qk_norm_across_heads": True,
        "num_experts": 64,
        "moe_router_topk": 8,
        "moe_router_pre_softmax": True,
    },
    keys={
        **common_keys(vocab=50304, hidden=2048, layers=16, heads=16, ffn=2048, positions=4096),
        **llama.BIAS_KEYS,
        "num_query_groups": ("num_key_value_heads", None),
        "rotary_base": ("rope_theta", 10000.0),
        "norm_epsilon": ("rms_norm_eps", 1e-5),
        "bos_token_id": ("bos_token_id", None),
        "eos_token_ids": ("eos_token_id", 50279),
        "pad_token_id": ("pad_token_id", 1),
        "num_experts": ("num_experts", 64),
        "moe_router_topk": ("num_experts_per_tok", 8),
        "moe_ffn_hidden_size": ("intermediate_size", 2048),
    },
    aliases={"num_experts": "num_local_experts"},
    read=qwen3_moe.read_router,
    write=qwen3_moe.write_router,
    activations=llama.ACTIVATIONS,
    tensors=qwen3_moe.TENSORS,
    fixed={"clip_qkv": None},
    has_classifier=False,
    heads_divide_hidden_size=True,
)
