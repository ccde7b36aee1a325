"""What a LoRA run resolves before its ranks start: its base model, its trained token rows, and its pipeline stages."""

from dataclasses import replace
from typing import TypeVar

from megalm.checkpoint.load import open_model
from megalm.checkpoint.lora import with_checksum
from megalm.checkpoint.source import ModelSource, some_of
from megalm.config.flags import build_settings, flag_name, flag_values, non_default, with_flags_set
from megalm.config.frozen import FrozenFlags
from megalm.config.lora import target_names
from megalm.config.settings import Settings
from megalm.distributed.pipeline.stages import stages_of
from megalm.distributed.sharding import TPRank
from megalm.errors import UserError
from megalm.models.config import ModelConfig
from megalm.models.lora import lora_trains
from megalm.models.spec import (
    balanced_layers,
    global_shapes,
    lora_modules,
    model_spec,
    parameter_count,
    trained_parameter_count,
)

S = TypeVar("S", bound=Settings)


def on_base(config: ModelConfig, name: str, source: ModelSource, special: tuple[int, ...] = ()) -> ModelConfig:
    """Records the base of a LoRA model that starts from `source`. It trains the rows of new and of `special` tokens.

    A base model's reserved tokens have nearly equal rows, so no adapter can make it predict one rather than the others.
    """
    if (lora := config.lora) is None:
        return config
    frozen = [tensor for tensor in global_shapes(config) if not lora_trains(tensor)]
    if absent := [tensor for tensor in frozen if tensor not in global_shapes(source.config)]:
        raise UserError(
            f"{name} has no {some_of(absent)}, which LoRA would freeze at their initial values. Train all weights, "
            "with --lora-rank 0, or start from a model that has them."
        )
    with_rows = (token for token in special if token < config.vocab_size)
    tokens = {*lora.tokens, *with_rows, *range(source.config.vocab_size, config.vocab_size)}
    base = source.config.lora.base if source.config.lora else source.as_base(name)
    return replace(config, lora=replace(lora, tokens=tuple(sorted(tokens)), base=base))


def trained_like(main: ModelConfig, other: ModelConfig, folder: str) -> ModelConfig:
    """Another trained model of a run, which starts from `folder`. It has adapters only if the main model has."""
    config = adapted_like(main, other)
    return with_checksum(on_base(config, folder, open_model(folder))) if config.lora and not other.lora else config


def adapted_like(main: ModelConfig, other: ModelConfig) -> ModelConfig:
    if main.lora is None or other.lora:
        return other if main.lora else replace(other, lora=None)
    groups = (ours for ours in lora_modules(other).values() if set(ours) & set(main.lora.targets))
    lora = replace(main.lora, targets=tuple(module for ours in groups for module in ours), tokens=())
    return replace(other, lora=lora)


def check_training(settings: Settings, config: ModelConfig) -> list[str]:
    """Refuses what only a real run cannot do: planning and verifying need no base. Returns notes for the log."""
    if config.lora is None:
        return []
    if config.lora.base is None:
        raise UserError("LoRA adapts a trained model, whose weights it freezes. Give --init-from, or drop --lora-rank.")
    if "moe_router_bias_update_rate" in non_default(settings.balancing):
        raise UserError("LoRA freezes the expert bias, so --moe-router-bias-update-rate has no effect. Drop it.")
    return [
        f"note: under LoRA the reference model is the policy's own frozen weights, so {flag_name(name)} does not apply "
        "to it."
        for name in non_default(build_settings(FrozenFlags, flag_values(settings)))
    ]


def with_trained_stages(settings: S, config: ModelConfig, seq_length: int) -> S:
    """Gives every pipeline rank an adapter under DeepSpeed, which cannot run a rank that has nothing to train."""
    layout = settings.layout
    if not (config.lora and layout.deepspeed and layout.pp > 1):
        return settings
    counts = layout.pipeline_layers or balanced_layers(config, seq_length, layout.pp * (layout.pipeline_chunks or 1))
    if not layout.pipeline_layers and counts[-1] == 0:
        fullest = counts.index(max(counts))
        counts = (*(count - (stage == fullest) for stage, count in enumerate(counts[:-1])), 1)
    for rank in range(layout.pp):
        specs = model_spec(config).parameters(TPRank(), stages_of(counts, layout.pp, rank).values())
        if not any(spec.param.trainable for spec in specs.values()):
            raise UserError(
                f"pipeline rank {rank} has no adapter, and DeepSpeed (--deepspeed, --zero-stage 2 and 3, offload) "
                "needs something to train on every rank. Give it an adapted layer with --pipeline-layers."
            )
    return with_flags_set(settings, pipeline_layers=counts)


def describe_lora(config: ModelConfig) -> str:
    """A line for the log."""
    lora = config.lora
    assert lora
    trained = trained_parameter_count(config)
    details = {
        f"dropout {lora.dropout:g}": lora.dropout,
        f"the rows of {len(lora.tokens):,} tokens": lora.tokens,
        "the scalar head": config.num_labels,
    }
    also = [detail for detail, applies in details.items() if applies]
    return (
        f"LoRA: rank {lora.rank}, alpha {lora.alpha:g}, on {' '.join(target_names(config))}"
        + (" (not in the experts)" if config.num_experts else "")
        + (f", with {' and '.join(also)}" if also else "")
        + f": {trained:,} parameters are trained ({trained / parameter_count(config):.2%})"
    )
