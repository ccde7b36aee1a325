"""Phi-3, Phi-3.5 and Phi-4: Llama with fused matrices. Some have LongRoPE, a window or partly rotated heads."""

from dataclasses import replace

from megalm.models.families import Family, common_keys, llama

FAMILY = Family(
    model_type="phi3",
    architecture="Phi3ForCausalLM",
    keys={
        **common_keys(vocab=32064, hidden=3072, layers=32, heads=32, ffn=8192, positions=4096),
        **llama.ATTENTION_KEYS,
        "rotary_percent": ("partial_rotary_factor", 1.0),
        "sliding_window": ("sliding_window", None),
        "norm_epsilon": ("rms_norm_eps", 1e-5),
        "hidden_dropout": ("resid_pdrop", 0.0),
        "eos_token_ids": ("eos_token_id", 32000),
        "pad_token_id": ("pad_token_id", 32000),
    },
    defaults={"original_max_position_embeddings": 4096},
    activations=llama.ACTIVATIONS,
    tensors=replace(
        llama.TENSORS,
        modules={
            **llama.TENSORS.modules,
            **{f"attention.{part}": "self_attn.qkv_proj" for part in "qkv"},
            **{f"mlp.{part}": "mlp.gate_up_proj" for part in ("gate", "up")},
        },
    ),
    fixed={"attention_bias": False, "mlp_bias": False, "lm_head_bias": False, "embd_pdrop": 0.0},
    rope_types=dict.fromkeys(("longrope", "su", "yarn"), "longrope"),  # The first Phi-3 files had the other two names.
)
