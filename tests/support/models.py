"""Tiny transformers models with awkward shapes, random biases and random norm weights."""

import copy

import torch
import transformers

VOCAB = 211
SIZES = dict(vocab_size=VOCAB, hidden_size=40, num_hidden_layers=3, num_attention_heads=8, max_position_embeddings=64)
ROTARY = dict(SIZES, intermediate_size=53, num_key_value_heads=2, head_dim=6, bos_token_id=0, eos_token_id=1)
FAMILIES = {
    "gpt2": (
        "GPT2Config",
        dict(vocab_size=VOCAB, n_embd=40, n_layer=3, n_head=8, n_inner=53, n_positions=64, bos_token_id=0)
        | dict(eos_token_id=1, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0),
    ),
    "neox": ("GPTNeoXConfig", dict(SIZES, hidden_size=64, intermediate_size=53, rotary_pct=0.5)),
    "llama": ("LlamaConfig", ROTARY),
    "mistral": ("MistralConfig", ROTARY),
    "qwen2": ("Qwen2Config", dict(ROTARY, tie_word_embeddings=True)),
    "qwen3": ("Qwen3Config", ROTARY),
}
UNPADDED = dict(ROTARY, pad_token_id=None)  # transformers gives the padding token's embedding no gradient.
LONG_ROPE = dict(rope_type="longrope", short_factor=[1.0, 1.3, 1.7], long_factor=[1.2, 3.0, 7.0])
# The dense families whose layers are not all Llama's. Their windows are shorter than the tests' rows.
RECENT_FAMILIES = {
    "gemma3": (
        "Gemma3TextConfig",
        dict(UNPADDED, num_key_value_heads=1, query_pre_attn_scalar=11, sliding_window=5, sliding_window_pattern=2)
        | dict(rope_theta=300.0, rope_local_base_freq=20.0, rope_scaling=dict(rope_type="linear", factor=3.0)),
    ),
    "olmo2": ("Olmo2Config", UNPADDED),
    "olmo3": (
        "Olmo3Config",
        dict(UNPADDED, num_hidden_layers=4, sliding_window=6)
        | dict(rope_scaling=dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=16)),
    ),
    "phi3": (
        "Phi3Config",
        dict(UNPADDED, hidden_size=64, head_dim=8, partial_rotary_factor=0.75, sliding_window=7)
        | dict(original_max_position_embeddings=32, rope_scaling=LONG_ROPE),
    ),
    "smollm3": ("SmolLM3Config", dict(UNPADDED, no_rope_layer_interval=2, use_sliding_window=True, sliding_window=5)),
}
SPARSE_FAMILIES = {
    "mixtral": ("MixtralConfig", dict(ROTARY, intermediate_size=21, num_local_experts=8, num_experts_per_tok=2)),
    "qwen3_moe": (
        "Qwen3MoeConfig",
        dict(ROTARY, num_experts=24, num_experts_per_tok=5, moe_intermediate_size=7, mlp_only_layers=[1])
        | dict(norm_topk_prob=True, tie_word_embeddings=True),
    ),
    "olmoe": (
        "OlmoeConfig",
        dict(SIZES, hidden_size=48, intermediate_size=11, num_key_value_heads=2, num_experts=12, num_experts_per_tok=3)
        | dict(eos_token_id=1, pad_token_id=None),
    ),
}


def tiny_model(family, folder=None, auto="AutoModelForCausalLM", seed=0, **changes):
    """In eval mode and fp32, and saved in `folder` if one is given."""
    name, sizes = (FAMILIES | RECENT_FAMILIES | SPARSE_FAMILIES)[family]
    torch.manual_seed(seed)
    # transformers' grouped matmul refuses awkward widths.
    options = dict(experts_implementation="eager") if family in SPARSE_FAMILIES else {}
    model = (
        getattr(transformers, auto)
        .from_config(getattr(transformers, name)(**copy.deepcopy(sizes | changes)), **options)
        .eval()
    )
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.1)
    if folder:
        model.save_pretrained(folder)
    return model
