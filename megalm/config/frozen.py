"""The flags for the frozen models that a task holds beside the one that it trains."""

from dataclasses import dataclass
from typing import Literal, TypeVar

from megalm.config.flags import build_settings, flag, flag_values, with_flags_set
from megalm.config.settings import Settings

SettingsT = TypeVar("SettingsT", bound=Settings)


@dataclass(frozen=True)
class FrozenFlags:
    """The frozen reference and reward models."""

    frozen_dtype: Literal["bf16", "fp16", "fp32"] | None = flag(None, "the frozen models' dtype (default: the run's)")
    shard_frozen: bool | None = flag(None, "shard the frozen models with ZeRO-3 (default: at --zero-stage 3)")
    offload_frozen: bool | None = flag(None, "offload the frozen models to the CPU (default: --offload-parameters)")


def frozen_settings(settings: SettingsT) -> SettingsT:
    """The frozen models' settings, from the trained model's resolved ones, which need not have `FrozenFlags`."""
    flags, layout = build_settings(FrozenFlags, flag_values(settings)), settings.layout
    sharded = layout.zero_stage == 3 if flags.shard_frozen is None else flags.shard_frozen
    return with_flags_set(
        settings,
        zero_stage=3 if sharded else 0,
        deepspeed=sharded,
        deepspeed_config=layout.deepspeed_config if layout.zero_stage == 3 else None,
        offload_optimizer=False,
        offload_parameters=layout.offload_parameters if flags.offload_frozen is None else flags.offload_frozen,
        **{name: name == flags.frozen_dtype for name in ("bf16", "fp16", "fp32") if flags.frozen_dtype},
    )
