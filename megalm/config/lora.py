"""LoRA's flags, and how they resolve to a LoRAConfig."""

from dataclasses import dataclass, replace
from typing import Any

from megalm.config.flags import flag, flag_name, non_default
from megalm.errors import UserError
from megalm.models.config import LoRAConfig, ModelConfig
from megalm.models.spec import lora_modules

ALL_LINEAR = "all-linear"
LORA_BASE_HELP = "the base model of stored LoRA adapters, if it is no longer where they say"


@dataclass(frozen=True)
class LoRAFlags:
    """LoRA."""

    lora_rank: int | None = flag(
        None,
        "freeze the model and train adapters of this rank; 0 merges the adapters of --init-from and trains all weights",
        aliases=("lora-r",),
        least=0,
    )
    lora_alpha: float | None = flag(None, "an adapter's output is scaled by alpha / rank (default: the rank)", above=0)
    lora_dropout: float | None = flag(None, "dropout probability on an adapter's input (default: 0)", least=0, below=1)
    lora_targets: tuple[str, ...] = flag(
        (),
        "the modules to adapt, by PEFT's names, such as q_proj v_proj (default: every linear layer of the blocks)",
        aliases=("lora-target-modules",),
    )


def resolve_lora(flags: LoRAFlags, config: ModelConfig) -> ModelConfig:
    """Applies the flags. A model that has adapters keeps them, unless the flags ask to merge them."""
    stored = config.lora
    rank = stored.rank if stored and flags.lora_rank is None else flags.lora_rank
    if not rank:
        if given := [name for name in non_default(flags) if name != "lora_rank"]:
            raise UserError(f"{flag_name(given[0])} has no effect without LoRA. Add --lora-rank, such as 16.")
        return replace(config, lora=None)
    if stored is None:
        targets = _targets(flags.lora_targets or (ALL_LINEAR,), config)
        return replace(config, lora=LoRAConfig(rank, flags.lora_alpha or rank, targets, flags.lora_dropout or 0.0))
    differs = {
        "lora_rank": rank != stored.rank,
        "lora_alpha": flags.lora_alpha not in (None, stored.alpha),
        "lora_targets": bool(flags.lora_targets) and _targets(flags.lora_targets, config) != stored.targets,
    }
    if name := next((name for name, different in differs.items() if different), None):
        raise UserError(
            f"the run starts from adapters of rank {stored.rank} and alpha {stored.alpha:g} on "
            f"{' '.join(target_names(config))}, so {flag_name(name)} cannot change. Drop it to go on training them. "
            "For new adapters, merge these with `megalm export`, and start from that."
        )
    return config if flags.lora_dropout is None else replace(config, lora=replace(stored, dropout=flags.lora_dropout))


def target_names(config: ModelConfig) -> list[str]:
    """The shortest names by which PEFT finds the adapted modules of a layer and no others."""
    assert config.lora
    modules = lora_modules(config)
    adapted = [name for name, ours in modules.items() if ours[0] in config.lora.targets]
    others = {name.rpartition(".")[2] for name in modules if name not in adapted}
    return list(dict.fromkeys(name if (last := name.rpartition(".")[2]) in others else last for name in adapted))


def lora_flag_values(config: ModelConfig) -> dict[str, Any]:
    """The flags that give the model's adapters."""
    if (lora := config.lora) is None:
        return {}
    targets = tuple(target_names(config))
    return {"lora_rank": lora.rank, "lora_alpha": lora.alpha, "lora_dropout": lora.dropout, "lora_targets": targets}


def _targets(words: tuple[str, ...], config: ModelConfig) -> tuple[str, ...]:
    """megalm's names of the modules whose names in transformers end with one of the words, which is PEFT's rule."""
    modules = lora_modules(config)
    chosen = set()
    for word in ",".join(words).replace(",", " ").split():
        matches = {name for name in modules if word == ALL_LINEAR or f".{name}".endswith(f".{word}")}
        if not matches:
            known = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in modules))
            experts = " Experts and routers stay frozen." if config.num_experts else ""
            raise UserError(f"--lora-targets {word} is no linear layer of this model's blocks. Use {known}.{experts}")
        chosen |= matches
    if not chosen:
        raise UserError(f"--lora-targets names no module. Use {ALL_LINEAR}, say.")
    return tuple(module for name, ours in modules.items() if name in chosen for module in ours)
