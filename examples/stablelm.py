"""A model family: with `MEGALM_FAMILIES=examples/stablelm.py`, every command takes StableLM models."""

import megalm

FAMILY = megalm.Family(
    name="stablelm",
    like="llama",
    model_type="stablelm",
    architecture="StableLmForCausalLM",
    preset={"normalization": "LayerNorm", "rotary_percent": 0.25},
    keys={
        "norm_epsilon": ("layer_norm_eps", 1e-5),
        "rotary_percent": ("partial_rotary_factor", 0.25),
        "qkv_bias": ("use_qkv_bias", False),
        **dict.fromkeys(("kv_channels", "attention_output_bias", "mlp_bias")),
    },
    fixed={"qk_layernorm": False, "use_parallel_residual": False},
)
