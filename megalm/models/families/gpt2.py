"""GPT-2: LayerNorm, biases, GELU, learned positions and a tied head."""

from megalm.models.families import Family, TensorNames, common_keys

ACTIVATIONS = {
    **dict.fromkeys(("gelu", "gelu_python"), "gelu"),
    **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate"), "gelu_tanh"),
}
BIASED = {"normalization": "LayerNorm", "qkv_bias": True, "attention_output_bias": True, "mlp_bias": True}
DROPOUT = {"embedding_dropout": 0.1, "hidden_dropout": 0.1, "attention_dropout": 0.1}

FAMILY = Family(
    model_type="gpt2",
    architecture="GPT2LMHeadModel",
    preset={**BIASED, **DROPOUT, "activation": "gelu_tanh", "rotary_percent": 0.0, "tied": True},
    keys={
        **common_keys(vocab=50257, hidden=768, layers=12, heads=12, ffn=None, positions=1024),
        "hidden_size": ("n_embd", 768),
        "num_layers": ("n_layer", 12),
        "num_attention_heads": ("n_head", 12),
        "ffn_hidden_size": ("n_inner", None),
        "max_position_embeddings": ("n_positions", 1024),
        "activation": ("activation_function", "gelu_new"),
        "norm_epsilon": ("layer_norm_epsilon", 1e-5),
        "embedding_dropout": ("embd_pdrop", 0.1),
        "hidden_dropout": ("resid_pdrop", 0.1),
        "attention_dropout": ("attn_pdrop", 0.1),
        "tied": ("tie_word_embeddings", True),
        "bos_token_id": ("bos_token_id", 50256),
        "eos_token_ids": ("eos_token_id", 50256),
    },
    aliases={
        "n_embd": "hidden_size",
        "n_layer": "num_hidden_layers",
        "n_head": "num_attention_heads",
        "n_positions": "max_position_embeddings",
    },
    copies={"n_ctx": "max_position_embeddings"},  # For llama.cpp's converter.
    activations=ACTIVATIONS,
    tensors=TensorNames(
        body="transformer",
        layers="h",
        head="lm_head",
        modules={
            "embedding": "wte",
            "positions": "wpe",
            "attention_norm": "ln_1",
            **{f"attention.{part}": "attn.c_attn" for part in "qkv"},
            "attention.out": "attn.c_proj",
            "mlp_norm": "ln_2",
            "mlp.up": "mlp.c_fc",
            "mlp.down": "mlp.c_proj",
            "norm": "ln_f",
        },
        transposed=True,
    ),
    fixed={"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False},
    heads_divide_hidden_size=True,
)
