"""Llama 1, 2 and 3, and the many models that share their architecture, such as SmolLM2."""

from megalm.models.families import ConfigKeys, Family, TensorNames, common_keys

ACTIVATIONS = {"silu": "swiglu", "swish": "swiglu"}
ATTENTION_KEYS: ConfigKeys = {
    "num_query_groups": ("num_key_value_heads", None),
    "kv_channels": ("head_dim", None),
    "rotary_base": ("rope_theta", 10000.0),
}
BIAS_KEYS: ConfigKeys = {"qkv_bias": ("attention_bias", False), "attention_output_bias": ("attention_bias", False)}
TENSORS = TensorNames(
    body="model",
    layers="layers",
    head="lm_head",
    modules={
        "embedding": "embed_tokens",
        "attention_norm": "input_layernorm",
        **{f"attention.{part}": f"self_attn.{part}_proj" for part in "qkv"},
        **{f"attention.{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
        "attention.out": "self_attn.o_proj",
        "mlp_norm": "post_attention_layernorm",
        **{f"mlp.{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
        "norm": "norm",
    },
)

FAMILY = Family(
    model_type="llama",
    architecture="LlamaForCausalLM",
    keys={
        **common_keys(vocab=32000, hidden=4096, layers=32, heads=32, ffn=11008, positions=2048),
        **ATTENTION_KEYS,
        **BIAS_KEYS,
        "mlp_bias": ("mlp_bias", False),
    },
    activations=ACTIVATIONS,
    tensors=TENSORS,
    with_experts="mixtral",
    heads_divide_hidden_size=True,
)
