"""GPT-NeoX and Pythia: GPT-2's blocks run in parallel, with rotary embeddings on a part of each head."""

from megalm.models.families import Family, TensorNames, common_keys, gpt2

FAMILY = Family(
    model_type="gpt_neox",
    architecture="GPTNeoXForCausalLM",
    preset={**gpt2.BIASED, "activation": "gelu", "rotary_percent": 0.25, "parallel_residual": True},
    keys={
        **common_keys(vocab=50432, hidden=6144, layers=44, heads=64, ffn=24576, positions=2048),
        "activation": ("hidden_act", "gelu"),
        "norm_epsilon": ("layer_norm_eps", 1e-5),
        "embedding_dropout": ("hidden_dropout", 0.0),
        "hidden_dropout": ("hidden_dropout", 0.0),
        "parallel_residual": ("use_parallel_residual", True),
        "rotary_percent": ("rotary_pct", 0.25),
        "rotary_base": ("rotary_emb_base", 10000.0),
        "bos_token_id": ("bos_token_id", 0),
        "qkv_bias": ("attention_bias", True),
        "attention_output_bias": ("attention_bias", True),
    },
    activations=gpt2.ACTIVATIONS,
    tensors=TensorNames(
        body="gpt_neox",
        layers="layers",
        head="embed_out",
        modules={
            "embedding": "embed_in",
            "attention_norm": "input_layernorm",
            **{f"attention.{part}": "attention.query_key_value" for part in "qkv"},
            "attention.out": "attention.dense",
            "mlp_norm": "post_attention_layernorm",
            "mlp.up": "mlp.dense_h_to_4h",
            "mlp.down": "mlp.dense_4h_to_h",
            "norm": "final_layer_norm",
        },
        fused_by_head=True,
    ),
    heads_divide_hidden_size=True,
)
