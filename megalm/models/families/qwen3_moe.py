"""Qwen3-MoE: Qwen3 with many narrow experts. Some layers may stay dense."""

import json
from dataclasses import replace
from typing import Any

from megalm.errors import UserError
from megalm.models.config import ModelConfig
from megalm.models.families import Family, common_keys, llama

TENSORS = replace(
    llama.TENSORS,
    modules={
        **llama.TENSORS.modules,
        "mlp.router": "mlp.gate",
        **{f"mlp.experts.{{}}.{part}": f"mlp.experts.{{}}.{part}_proj" for part in ("gate", "up", "down")},
    },
)


def read_router(entries: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    normalizes = entries.get("norm_topk_prob")
    if normalizes not in (True, False, None):
        raise UserError(f'config.json has "norm_topk_prob": {json.dumps(normalizes)}. It takes true or false.')
    return {"moe_router_pre_softmax": not normalizes}


def write_router(config: ModelConfig) -> dict[str, Any]:
    return {"norm_topk_prob": not config.moe_router_pre_softmax}


def _read(entries: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    step, listed = entries.get("decoder_sparse_step", 1), entries.get("mlp_only_layers") or []
    if type(step) is not int or step < 1:
        raise UserError(f'config.json has "decoder_sparse_step": {json.dumps(step)}. It takes a positive whole number.')
    if not isinstance(listed, list) or any(type(number) is not int for number in listed):
        raise UserError(f'config.json has "mlp_only_layers": {json.dumps(listed)}. It takes a list of layer numbers.')
    dense = tuple(number for number in range(values["num_layers"]) if number in listed or (number + 1) % step)
    window = values["sliding_window"] if entries.get("use_sliding_window") else None  # On every layer, unlike Qwen3's.
    return read_router(entries, values) | {"moe_dense_layers": dense, "sliding_window": window}


def _write(config: ModelConfig) -> dict[str, Any]:
    return write_router(config) | {
        "decoder_sparse_step": 1,
        "mlp_only_layers": list(config.moe_dense_layers),
        "use_sliding_window": config.sliding_window is not None,
    }


FAMILY = Family(
    model_type="qwen3_moe",
    architecture="Qwen3MoeForCausalLM",
    preset={"qk_norm": True, "norm_epsilon": 1e-6, "num_experts": 128, "moe_router_topk": 8},
    keys={
        **common_keys(vocab=151936, hidden=2048, layers=24, heads=32, ffn=6144, positions=32768),
        **llama.ATTENTION_KEYS,
        **llama.BIAS_KEYS,
        "num_query_groups": ("num_key_value_heads", 4),
        "sliding_window": ("sliding_window", 4096),
        "bos_token_id": ("bos_token_id", None),
        "eos_token_ids": ("eos_token_id", None),
        "num_experts": ("num_experts", 128),
        "moe_router_topk": ("num_experts_per_tok", 8),
        "moe_ffn_hidden_size": ("moe_intermediate_size", 768),
    },
    aliases={"num_experts": "num_local_experts"},
    read=_read,
    write=_write,
    activations=llama.ACTIVATIONS,
    tensors=TENSORS,
)
