"""Tiny transformers models with awkward shapes, random biases and random norm weights."""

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
    name, sizes = (FAMILIES | SPARSE_FAMILIES)[family]
    torch.manual_seed(seed)
    # transformers' grouped matmul refuses awkward widths.
    options = dict(experts_implementation="eager") if family in SPARSE_FAMILIES else {}
    model = getattr(transformers, auto).from_config(getattr(transformers, name)(**sizes | changes), **options).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.1)
    if folder:
        model.save_pretrained(folder)
    return model
