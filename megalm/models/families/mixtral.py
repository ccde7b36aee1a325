"""Mixtral: Mistral with a mixture of experts in every layer."""

from dataclasses import replace

from megalm.models.families import Family, llama, mistral

EXPERTS = "block_sparse_moe.experts.{}"

FAMILY = Family(
    model_type="mixtral",
    architecture="MixtralForCausalLM",
    preset={"num_experts": 8, "rotary_base": 1e6},
    keys={
        **mistral.FAMILY.keys,
        "norm_epsilon": ("rms_norm_eps", 1e-5),
        "rotary_base": ("rope_theta", 1e6),
        "sliding_window": ("sliding_window", None),
        "num_experts": ("num_local_experts", 8),
        "moe_router_topk": ("num_experts_per_tok", 2),
        "moe_ffn_hidden_size": ("intermediate_size", 14336),
    },
    aliases={"num_local_experts": "num_experts"},
    activations=llama.ACTIVATIONS,
    tensors=replace(
        llama.TENSORS,
        modules={
            **llama.TENSORS.modules,
            "mlp.router": "block_sparse_moe.gate",
            "mlp.experts.{}.gate": f"{EXPERTS}.w1",
            "mlp.experts.{}.up": f"{EXPERTS}.w3",
            "mlp.experts.{}.down": f"{EXPERTS}.w2",
        },
    ),
    fixed={"router_jitter_noise": 0.0},
)
