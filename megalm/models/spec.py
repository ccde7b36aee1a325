"""The one table that says which slices of which whole tensors a rank's parameters hold.

Initialisation, gradient sums, the gradient norm and checkpoints all read it, so none of them knows a layer type.
"""

import math
from collections.abc import Iterator

from megalm.distributed.sharding import VOCABULARY_MULTIPLE, ShardSpec, Slice, Specs, TPRank
from megalm.models.config import ModelConfig


def stage_specs(config: ModelConfig, share: TPRank, layers: list[int], first: bool, last: bool) -> Specs:
    """By parameter name, in the order of use."""
    specs: Specs = {}
    tied_apart = config.tied and first != last and not config.num_labels
    if first:
        specs["embedding.weight"] = _vocabulary(config, share, "embedding.weight", tied_apart, False)
        if not config.rotary_percent:
            shape = (config.max_position_embeddings, config.hidden_size)
            specs |= _replicated("positions.weight", shape, share, std=config.init_method_std)
    for layer in layers:
        specs |= _layer(config, share, f"layers.{layer}")
    if last:
        specs |= _norm(config, share, "norm")
        if config.num_labels:
            shape = (config.num_labels, config.hidden_size)
            specs |= _replicated("score.weight", shape, share, std=config.score_std or config.init_method_std)
            specs |= _replicated("score.bias", shape[:1], share) if config.score_bias else {}
        elif not (config.tied and first):
            name = "embedding.weight" if config.tied else "head.weight"
            specs["head.weight"] = _vocabulary(config, share, name, tied_apart, tied_apart)
    return specs


def unit_of(name: str) -> str:
    """The block of the model that a parameter is in: `embedding`, `layers.N` or `head`."""
    first, second = name.split(".")[:2]
    return {"layers": f"layers.{second}", "positions": "embedding", "norm": "head", "score": "head"}.get(first, first)


def global_shapes(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    """The model's tensors as checkpoints name them: unfused, unpadded, [outputs, inputs], and a tied one once."""
    specs = stage_specs(config, TPRank(), list(range(config.num_layers)), True, True)
    return {piece.name: piece.global_shape for spec in specs.values() for piece in spec.slices}


def parameter_count(config: ModelConfig) -> int:
    return sum(map(math.prod, global_shapes(config).values()))


def _vocabulary(config: ModelConfig, share: TPRank, name: str, tied: bool, borrowed: bool) -> ShardSpec:
    rows, hidden = config.vocab_size, config.hidden_size
    piece = Slice(name, (rows, hidden), *share.span(rows, VOCABULARY_MULTIPLE))
    shape = (share.width(rows, VOCABULARY_MULTIPLE), hidden)
    return ShardSpec(shape, 0, (piece,), std=config.init_method_std, tied=tied, borrowed=borrowed)


def _replicated(
    name: str, shape: tuple[int, ...], share: TPRank, mean: float = 0.0, std: float = 0.0, by_head: bool = False
) -> Specs:
    # Under sequence parallelism each TP rank saw only its part of the sequence; a head's norm sees only local heads.
    partial = share.size > 1 and (share.sequence_parallel or by_head)
    return {name: ShardSpec(shape, 0, (Slice(name, shape, 0, shape[0], 0, share.size, partial),), mean, std)}


def _norm(config: ModelConfig, share: TPRank, name: str) -> Specs:
    specs = _replicated(f"{name}.weight", (config.hidden_size,), share, mean=1.0)
    if config.normalization == "LayerNorm":
        specs |= _replicated(f"{name}.bias", (config.hidden_size,), share)
    return specs


def _layer(config: ModelConfig, share: TPRank, layer: str) -> Specs:
    head, ffn = config.kv_channels, config.ffn_hidden_size
    queries, keys = config.num_attention_heads * head, config.num_query_groups * head
    copies, kv_width = max(1, share.size // config.num_query_groups), share.kv_heads(config) * head
    kv = (keys, share.rank // copies * kv_width, kv_width, kv_width, copies)
    qkv = {"q": (queries, *share.span(queries), share.width(queries), 1), "k": kv, "v": kv}
    inner = (ffn, *share.span(ffn), share.width(ffn), 1)
    gate_up = {"gate": inner, "up": inner} if config.activation == "swiglu" else {"up": inner}

    specs = _norm(config, share, f"{layer}.attention_norm")
    specs.update(_column(config, f"{layer}.attention", "qkv", qkv, config.qkv_bias))
    for name in ("q_norm", "k_norm") if config.qk_norm else ():
        specs |= _replicated(f"{layer}.attention.{name}.weight", (head,), share, mean=1.0, by_head=True)
    specs |= _row(config, share, f"{layer}.attention.out", queries, config.attention_output_bias)
    specs |= _norm(config, share, f"{layer}.mlp_norm")
    specs.update(_column(config, f"{layer}.mlp", "up", gate_up, config.mlp_bias))
    return specs | _row(config, share, f"{layer}.mlp.down", ffn, config.mlp_bias)


def _column(
    config: ModelConfig, block: str, fused: str, parts: dict[str, tuple[int, int, int, int, int]], bias: bool
) -> Iterator[tuple[str, ShardSpec]]:
    """`parts` gives, for each whole tensor that is fused: total rows, start, size, local width and copies."""
    for kind, columns in [("weight", (config.hidden_size,)), ("bias", ())][: 1 + bias]:
        slices, at = [], 0
        for part, (total, start, size, width, copies) in parts.items():
            slices.append(Slice(f"{block}.{part}.{kind}", (total, *columns), start, size, at, copies, copies > 1))
            at += width
        std = config.init_method_std if columns else 0.0
        yield f"{block}.{fused}.{kind}", ShardSpec((at, *columns), 0, tuple(slices), std=std)


def _row(config: ModelConfig, share: TPRank, name: str, inputs: int, bias: bool) -> Specs:
    hidden = config.hidden_size
    piece = Slice(f"{name}.weight", (hidden, inputs), *share.span(inputs))
    # Smaller, so that the residual stream's variance does not grow with depth.
    std = config.init_method_std / math.sqrt(2 * config.num_layers)
    specs = {f"{name}.weight": ShardSpec((hidden, share.width(inputs)), 1, (piece,), std=std)}
    return specs | (_replicated(f"{name}.bias", (hidden,), share) if bias else {})


def layer_flops(config: ModelConfig, tokens: float, squares: float) -> float:
    """`squares` is the sum of the attention segments' squared lengths."""
    queries, keys = config.num_attention_heads * config.kv_channels, config.num_query_groups * config.kv_channels
    mlp = (3 if config.activation == "swiglu" else 2) * config.ffn_hidden_size
    return 6 * tokens * config.hidden_size * (2 * queries + 2 * keys + mlp) + 6 * squares * queries


def head_flops(config: ModelConfig, scored: float) -> float:
    return 6 * scored * config.hidden_size * (config.num_labels or config.vocab_size)


def model_flops(config: ModelConfig, tokens: float, squares: float, scored: float) -> float:
    return config.num_layers * layer_flops(config, tokens, squares) + head_flops(config, scored)
