"""transformers' models, and what their tensors are in megalm's names, written from their forward passes."""

import torch
import transformers

SIZES = {"vocab_size": 131, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
GATED = SIZES | {"intermediate_size": 21, "num_key_value_heads": 2}
MODELS = {
    "gpt2": ("gpt2", SIZES | {"n_positions": 24, "n_inner": 32, "bos_token_id": 0, "eos_token_id": 0}),
    "neox": ("gpt_neox", SIZES | {"intermediate_size": 21}),
    "llama": ("llama", GATED | {"head_dim": 6, "attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", GATED),
    "qwen2": ("qwen2", GATED | {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", GATED | {"head_dim": 12}),
}


def their_model(arch, **changes):
    """With every parameter random, biases and norms included."""
    kind, settings = MODELS[arch]
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **settings | changes))
    for parameter in model.parameters():
        parameter.data.normal_()
    return model.eval()


def our_tensors(model, value=lambda parameter: parameter.data):
    """By (kind, name), with the kind "weight"; `value` may pick something else that has each parameter's shape."""
    body, kind, found = model.base_model, model.config.model_type, {}

    def add(name, module, cut=lambda tensor: tensor):
        for leaf, parameter in module.named_parameters():
            tensor = value(parameter)
            found["weight", f"{name}.{leaf}"] = cut(tensor.t() if type(module).__name__ == "Conv1D" else tensor)

    add("embedding", model.get_input_embeddings())
    if not model.config.tie_word_embeddings:
        add("head", model.get_output_embeddings())
    add("norm", getattr(body, {"gpt2": "ln_f", "gpt_neox": "final_layer_norm"}.get(kind, "norm")))
    if kind == "gpt2":
        add("positions", body.wpe)
    for number, layer in enumerate(body.h if kind == "gpt2" else body.layers):
        at = f"layers.{number}"
        add(f"{at}.attention_norm", layer.ln_1 if kind == "gpt2" else layer.input_layernorm)
        add(f"{at}.mlp_norm", layer.ln_2 if kind == "gpt2" else layer.post_attention_layernorm)
        if kind == "gpt2":
            out, up, down = layer.attn.c_proj, layer.mlp.c_fc, layer.mlp.c_proj
            for i, part in enumerate("qkv"):
                add(f"{at}.attention.{part}", layer.attn.c_attn, lambda tensor, i=i: tensor.chunk(3)[i])
        elif kind == "gpt_neox":
            out, up, down = layer.attention.dense, layer.mlp.dense_h_to_4h, layer.mlp.dense_4h_to_h
            fused, heads = layer.attention.query_key_value, model.config.num_attention_heads
            for i, part in enumerate("qkv"):
                add(
                    f"{at}.attention.{part}",
                    fused,
                    lambda t, i=i, n=heads: t.unflatten(0, (n, 3, -1))[:, i].flatten(0, 1),
                )
        else:
            attention = layer.self_attn
            out, up, down = attention.o_proj, layer.mlp.up_proj, layer.mlp.down_proj
            add(f"{at}.mlp.gate", layer.mlp.gate_proj)
            for part, module in zip("qkv", (attention.q_proj, attention.k_proj, attention.v_proj), strict=True):
                add(f"{at}.attention.{part}", module)
            if kind == "qwen3":
                add(f"{at}.attention.q_norm", attention.q_norm)
                add(f"{at}.attention.k_norm", attention.k_norm)
        for name, module in {"attention.out": out, "mlp.up": up, "mlp.down": down}.items():
            add(f"{at}.{name}", module)
    return found
