"""The one description of a model, which its modules, buckets, checkpoints, FLOP count and the planner all read."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from megalm.distributed.pipeline.stages import Stage, balance_stages
from megalm.distributed.sharding import NO_EP, TOKEN_ROWS, VOCABULARY_MULTIPLE, EPRank, ParamSpec, Shard, Specs, TPRank
from megalm.models.blocks import AttentionSpec, LayerSpec, MLPSpec, NormSpec, RopeSpec, prefixed
from megalm.models.config import LoRAConfig, ModelConfig
from megalm.models.families import families
from megalm.models.lora import linear_modules, lora_trains, with_adapters
from megalm.models.moe.spec import MoESpec, RouterSpec

# An embedding lookup is bound by memory: each value that it moves takes about as long as this many FLOPs.
EMBEDDING_FLOPS_PER_VALUE = 100


@dataclass(frozen=True)
class EmbeddingSpec:
    vocab_size: int
    hidden_size: int
    learned_positions: int  # The rows of the position embedding; 0 if there is none.
    dropout: float
    init_std: float
    scale: float = 1.0  # Multiplies the rows that are looked up, but not a tied head.
    trained_rows: int = 0  # Under LoRA, for so many tokens a trained row takes the place of the frozen one.

    def table(self, module: str = "embedding") -> list[ParamSpec]:
        """A matrix with a row for each token, and any rows that LoRA trains."""
        shape = (self.vocab_size, self.hidden_size)
        table = ParamSpec(f"{module}.weight", shape, Shard(0, VOCABULARY_MULTIPLE), std=self.init_std)
        rows = ParamSpec(f"{module}.{TOKEN_ROWS}", (self.trained_rows, shape[1]), std=table.std, partial_grad=True)
        return [table, rows] if self.trained_rows else [table]

    def parameters(self) -> list[ParamSpec]:
        if not self.learned_positions:
            return self.table()
        shape = (self.learned_positions, self.hidden_size)
        return [*self.table(), ParamSpec("positions.weight", shape, std=self.init_std)]


@dataclass(frozen=True)
class HeadSpec:
    """The final norm, followed by a language-model head or, with `num_labels`, by a scalar head."""

    norm: NormSpec
    tied: bool  # The language-model head is the embedding's matrix.
    num_labels: int
    score_bias: bool
    score_init_std: float
    softcap: float | None = None  # The soft cap on a language-model head's logits.

    def parameters(self, embedding: EmbeddingSpec) -> list[ParamSpec]:
        params = self.norm.parameters("norm")
        if self.num_labels:
            params.append(ParamSpec("score.weight", (self.num_labels, self.norm.size), std=self.score_init_std))
            if self.score_bias:
                params.append(ParamSpec("score.bias", (self.num_labels,)))
        elif not self.tied:
            params += embedding.table("head")
        return params


@dataclass(frozen=True, eq=False)
class ModelSpec:
    embedding: EmbeddingSpec
    layers: tuple[LayerSpec, ...]  # The layers may differ from each other.
    head: HeadSpec
    trainable: bool = True  # False freezes every parameter.
    lora: LoRAConfig | None = None

    def trains(self, name: str) -> bool:
        return self.trainable and (self.lora is None or lora_trains(name))

    def with_frozen(self, params: Iterable[ParamSpec]) -> list[ParamSpec]:
        """The same parameters, with those that the model does not train marked as such."""
        return [param if self.trains(param.name) else replace(param, trainable=False) for param in params]

    @cached_property
    def layer_kinds(self) -> Counter[LayerSpec]:
        """How often each distinct layer occurs."""
        return Counter(self.layers)

    @cached_property
    def ropes(self) -> set[RopeSpec]:
        """The distinct rotary embeddings, each of which has its own angles."""
        return {layer.attention.rope for layer in self.layer_kinds if layer.attention.rope}

    @cached_property
    def sparse_layers(self) -> dict[int, MoESpec]:
        """The mixtures of experts, by the numbers of their layers."""
        return {number: layer.ffn for number, layer in enumerate(self.layers) if isinstance(layer.ffn, MoESpec)}

    def unsharded(self) -> Specs:
        """The parameters of the whole model in one process."""
        return self.parameters(TPRank(), [self.single_stage])

    @property
    def single_stage(self) -> Stage:
        return Stage(range(len(self.layers)), first=True, last=True)

    @cached_property
    def global_shapes(self) -> dict[str, tuple[int, ...]]:
        """The model's tensors as checkpoints name them: unfused, unpadded, and a tied matrix once."""
        return {part.param.name: part.param.shape for spec in self.unsharded().values() for part in spec.slices}

    def parameters(self, tp: TPRank, stages: Iterable[Stage], ep: EPRank = NO_EP) -> Specs:
        """The parameters of the rank that holds these pipeline stages."""
        units: dict[str, list[ParamSpec]] = {}
        for stage in stages:
            if stage.first:
                units["embedding"] = self.embedding.parameters()
            for number in stage.layers:
                units[f"layers.{number}"] = prefixed(f"layers.{number}", ep.select(self.layers[number].parameters()))
            if stage.last:
                units["head"] = self.head.parameters(self.embedding)
        if self.head.tied and "head" in units and "embedding" not in units:
            copies = zip(self.embedding.table(), self.embedding.table("head"), strict=True)
            units["head"] += [replace(param, fused_into=copy.name) for param, copy in copies]

        specs: Specs = {}
        for unit, params in units.items():
            specs |= tp.shard(self.with_frozen(params), unit)
        if self.head.tied and ("embedding" in units) != ("head" in units):
            for param in self.embedding.table("embedding" if "embedding" in units else "head"):
                specs[param.name] = replace(specs[param.name], tied=True, duplicate="head" in units)
        return specs

    def flops(self, lengths: Sequence[int], loss_tokens: float) -> float:
        """The FLOPs of the forward and backward matmuls, without recomputation, as MFU counts them.

        `lengths` are those of the attention segments.
        """
        kinds = self.layer_kinds.items()
        layers = sum(count * layer.flops(sum(lengths), layer.attention.squares(lengths)) for layer, count in kinds)
        return layers + self.head_flops(loss_tokens)

    def head_flops(self, loss_tokens: float) -> float:
        matmuls = 2 if self.lora and not self.head.num_labels else 3  # A frozen head has no wgrad.
        outputs = self.head.num_labels or self.embedding.vocab_size
        return 2 * matmuls * loss_tokens * self.embedding.hidden_size * outputs

    def kernel_widths(self, tp: TPRank) -> dict[str, int]:
        """The operations of megalm_kernels that the model calls, each with the width to test it at."""
        norm = self.head.norm
        widths = {"layer_norm" if norm.layer_norm else "rms_norm": norm.size}
        for layer in self.layer_kinds:
            widths |= layer.ffn.kernel_widths(tp)
        widths["loss"] = tp.width(self.embedding.vocab_size, VOCABULARY_MULTIPLE)
        for layer in self.layer_kinds:
            widths |= layer.attention.kernel_widths(tp)
        return widths


@lru_cache(maxsize=32)
def model_spec(config: ModelConfig) -> ModelSpec:
    if config.lora:
        base = model_spec(replace(config, lora=None))
        return _with_lora(base, config.lora, families()[config.arch].tensors.modules)
    hidden, std = config.hidden_size, config.init_method_std
    output_std = std / math.sqrt(2 * config.num_layers)  # Keeps the hidden states' variance from growing with depth.
    rms_norm = NormSpec(hidden, config.norm_epsilon, layer_norm=False, weight_offset=float(config.zero_centered_norms))
    norm = NormSpec(hidden, config.norm_epsilon, layer_norm=True) if config.normalization == "LayerNorm" else rms_norm
    attention = AttentionSpec(
        hidden_size=hidden,
        heads=config.num_attention_heads,
        kv_heads=config.num_query_groups,
        head_size=config.kv_channels,
        rope=None,
        qk_norm=replace(rms_norm, size=config.kv_channels) if config.qk_norm else None,
        qkv_bias=config.qkv_bias,
        output_bias=config.attention_output_bias,
        dropout=config.attention_dropout,
        init_std=std,
        output_init_std=output_std,
        qk_norm_across_heads=config.qk_norm_across_heads,
        scale=config.query_pre_attn_scalar**-0.5 if config.query_pre_attn_scalar else None,
    )
    mlp = MLPSpec(hidden, config.ffn_hidden_size, config.activation, config.mlp_bias, std, output_std)
    standard = LayerSpec(
        norm,
        attention,
        mlp,
        config.parallel_residual,
        config.hidden_dropout,
        pre_norms=config.norm_placement != "post",
        post_norms=config.norm_placement != "pre",
    )
    sparse = replace(standard, ffn=_moe_spec(config, mlp)) if config.num_experts else standard
    layers = [standard if number in config.moe_dense_layers else sparse for number in range(config.num_layers)]
    layers = [
        replace(layer, attention=replace(attention, window=config.window_of(number), rope=_rope_spec(config, number)))
        for number, layer in enumerate(layers)
    ]
    family = families()[config.arch]
    positions = 0 if config.rotary_percent else config.max_position_embeddings
    tied = config.tied and not config.num_labels
    embedding_scale = math.sqrt(hidden) if config.scale_embeddings else 1.0
    softcap = config.final_logit_softcapping
    return ModelSpec(
        EmbeddingSpec(config.vocab_size, hidden, positions, config.embedding_dropout, std, embedding_scale),
        tuple(family.layer(layer, number) for number, layer in enumerate(layers)),
        HeadSpec(norm, tied, config.num_labels, config.score_bias, config.score_std or std, softcap),
    )


def _rope_spec(config: ModelConfig, layer: int) -> RopeSpec | None:
    if not config.rotary_percent or layer in config.no_rope_layers:
        return None
    if not config.window_of(layer):
        return RopeSpec(config.rotary_channels, config.rotary_base, config.rotary_scaling)
    scaling = config.rotary_scaling if config.local_rotary_scaling else None
    return RopeSpec(config.rotary_channels, config.local_rotary_base or config.rotary_base, scaling)


def _with_lora(base: ModelSpec, lora: LoRAConfig, their_names: dict[str, str]) -> ModelSpec:
    adapted = {layer: with_adapters(layer, lora, their_names) for layer in base.layer_kinds}
    embedding = replace(base.embedding, trained_rows=len(lora.tokens))
    return replace(base, embedding=embedding, layers=tuple(adapted[layer] for layer in base.layers), lora=lora)


@lru_cache(maxsize=32)
def lora_modules(config: ModelConfig) -> dict[str, tuple[str, ...]]:
    """The modules of any layer that can have an adapter: from transformers' name to megalm's that it fuses."""
    their_names = families()[config.arch].tensors.modules
    layers = model_spec(config).layer_kinds
    return {name: ours for layer in layers for name, ours in linear_modules(layer, their_names).items()}


def _moe_spec(config: ModelConfig, mlp: MLPSpec) -> MoESpec:
    router = RouterSpec(
        experts=config.num_experts,
        top_k=config.moe_router_topk,
        sigmoid=config.moe_router_score_function == "sigmoid",
        normalize=config.moe_normalizes,
        scaling_factor=config.moe_router_topk_scaling_factor,
        expert_bias=config.moe_router_enable_expert_bias,
    )
    shared_width = config.moe_shared_expert_intermediate_size
    shared = replace(mlp, ffn_hidden_size=shared_width) if shared_width else None
    return MoESpec(router, replace(mlp, ffn_hidden_size=config.moe_ffn_hidden_size), shared)


def global_shapes(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    return dict(model_spec(config).global_shapes)


def stored_shapes(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    """The weights that a checkpoint holds. Under LoRA those are only the trained ones."""
    spec = model_spec(config)
    return {name: shape for name, shape in spec.global_shapes.items() if spec.trains(name)}


def trained_parameter_count(config: ModelConfig) -> int:
    return sum(map(math.prod, stored_shapes(config).values()))


def parameter_count(config: ModelConfig) -> int:
    return sum(map(math.prod, model_spec(config).global_shapes.values()))


def active_parameter_count(config: ModelConfig) -> int:
    """The parameters without the experts that a token does not pick."""
    blocks = model_spec(config).sparse_layers.values()
    return parameter_count(config) - sum((b.router.experts - b.router.top_k) * b.expert_elements for b in blocks)


def model_flops(config: ModelConfig, lengths: Sequence[int], loss_tokens: float) -> float:
    return model_spec(config).flops(lengths, loss_tokens)


def balanced_layers(config: ModelConfig, seq_length: int, stages: int) -> tuple[int, ...]:
    """How many layers each pipeline stage gets by default, so that the stages have about equal FLOPs."""
    spec = model_spec(config)
    costs = [layer.flops(1, layer.attention.squares([seq_length]) / seq_length) for layer in spec.layers]
    return balance_stages(costs, EMBEDDING_FLOPS_PER_VALUE * config.hidden_size, spec.head_flops(1), stages)
