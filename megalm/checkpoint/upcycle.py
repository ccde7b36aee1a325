"""Upcycling: a sparse model starts from a dense one, with a copy of a layer's MLP in each of its experts."""

import re
from dataclasses import replace

from megalm.checkpoint.source import ModelSource
from megalm.errors import UserError
from megalm.models.config import ModelConfig
from megalm.models.spec import global_shapes

EXPERT = re.compile(r"experts\.\d+\.")


def with_experts_of(start: ModelConfig, config: ModelConfig) -> ModelConfig:
    """The model that `start` can be made into by adding what `config` has: experts, or an expert bias."""
    if start.num_experts or not config.num_experts:
        return replace(start, moe_router_enable_expert_bias=True) if config.moe_router_enable_expert_bias else start
    if config.moe_ffn_hidden_size != start.ffn_hidden_size:
        raise UserError(
            f"each expert starts as a copy of the MLP in --init-from, which is {start.ffn_hidden_size} wide. Use "
            f"--moe-ffn-hidden-size {start.ffn_hidden_size}, or --model-config for randomly initialised weights."
        )
    fields = {name: value for name, value in vars(config).items() if name == "num_experts" or name.startswith("moe_")}
    return replace(start, **fields)


def upcycled(source: ModelSource, config: ModelConfig) -> ModelSource:
    """The dense `source` with the experts of `config`. It lacks the routers and the shared experts."""
    names = {name: EXPERT.sub("", name) for name in global_shapes(config)}
    return replace(source, weights={name: source.weights[old] for name, old in names.items() if old in source.weights})


def upcycling_notices(start: ModelConfig, config: ModelConfig) -> list[str]:
    if start.num_experts or not config.num_experts:
        return []
    same = config.moe_normalizes and config.moe_router_topk_scaling_factor == 1
    return [
        f"note: upcycling: each of the {config.num_experts} experts starts as a copy of its layer's MLP. "
        + ("The model starts as the dense one." if same else "Their weights do not sum to 1, so the outputs change.")
    ]
