"""OLMo 2: Llama with its norms after each block, and with QK-norm across all the heads."""

from dataclasses import replace

from megalm.models.families import Family, common_keys, llama

FAMILY = Family(
    model_type="olmo2",
    architecture="Olmo2ForCausalLM",
    preset={
        "norm_placement": "post",
        "norm_epsilon": 1e-6,
        "qk_norm": True,
        "qk_norm_across_heads": True,
        "rotary_base": 5e5,
    },
    keys={
        **common_keys(vocab=50304, hidden=4096, layers=32, heads=32, ffn=11008, positions=2048),
        **llama.ATTENTION_KEYS,
        **llama.BIAS_KEYS,
        "norm_epsilon": ("rms_norm_eps", 1e-5),
        "bos_token_id": ("bos_token_id", None),
        "eos_token_ids": ("eos_token_id", 50279),
        "pad_token_id": ("pad_token_id", 1),
    },
    activations=llama.ACTIVATIONS,
    tensors=replace(
        llama.TENSORS,
        modules={
            **{
                ours: name for ours, name in llama.TENSORS.modules.items() if ours not in ("attention_norm", "mlp_norm")
            },
            "attention_post_norm": "post_attention_layernorm",
            "mlp_post_norm": "post_feedforward_layernorm",
        },
    ),
    fixed={"clip_qkv": None},
)
