"""LoRA as a transform of a layer's spec: its linear layers gain adapters. Needs no torch.

An adapter is two matrices, A [rank, inputs] and B [outputs, rank]. The one that has the weight's TP-split dimension is
split like the weight, and the other is replicated.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property

from megalm.distributed.sharding import LORA_A, LORA_B, TOKEN_ROWS, ParamSpec
from megalm.models.blocks import LayerSpec, matrix_elements
from megalm.models.config import LoRAConfig


def is_lora_tensor(name: str) -> bool:
    """Whether a model has this tensor only under LoRA."""
    return name.rpartition(".")[2] in (LORA_A, LORA_B, TOKEN_ROWS)


def lora_trains(name: str) -> bool:
    """Whether LoRA trains this tensor, and so whether its checkpoints hold it."""
    return is_lora_tensor(name) or name.startswith("score.")


def linear_modules(layer: LayerSpec, their_names: Mapping[str, str]) -> dict[str, tuple[str, ...]]:
    """A layer's linear modules in transformers, each with the modules of megalm that it fuses. Experts are left out."""
    modules: dict[str, tuple[str, ...]] = {}
    for param in layer.parameters():
        module, _, kind = param.name.rpartition(".")
        if kind == "weight" and len(param.shape) == 2 and param.tp and module in their_names:
            modules[their_names[module]] = (*modules.get(their_names[module], ()), module)
    return modules


@dataclass(frozen=True)
class AdaptedLayerSpec(LayerSpec):
    """A layer whose own weights are frozen."""

    rank: int = 0
    # The modules of each adapter. Those that transformers fuses share one A, which is named after the first of them.
    adapters: tuple[tuple[str, ...], ...] = ()

    def parameters(self) -> list[ParamSpec]:
        return super().parameters() + self.adapter_parameters

    @cached_property
    def adapter_parameters(self) -> list[ParamSpec]:
        weights = {param.name.removesuffix(".weight"): param for param in LayerSpec.parameters(self)}
        params = []
        for modules in self.adapters:
            first = weights[modules[0]]
            inputs = first.shape[1]
            column = first.tp is not None and first.tp.dim == 0
            linear = (first.fused_into or first.name).removesuffix(".weight")
            a = ParamSpec(f"{modules[0]}.{LORA_A}", (self.rank, inputs), None if column else first.tp)
            params.append(replace(a, uniform=inputs**-0.5, fused_into=f"{linear}.{LORA_A}"))
            for module in modules:
                weight = weights[module]
                b = ParamSpec(f"{module}.{LORA_B}", (weight.shape[0], self.rank), weight.tp if column else None)
                params.append(replace(b, fused_into=f"{linear}.{LORA_B}"))
        return params

    def flops(self, tokens: float, squares: float) -> float:
        """A frozen matrix has no wgrad, which is one of its three matmuls."""
        skipped = super().flops(tokens, 0) / 3
        return super().flops(tokens, squares) - skipped + 6 * tokens * self._adapter_elements

    @cached_property
    def _adapter_elements(self) -> int:
        return matrix_elements(self.adapter_parameters)


def with_adapters(layer: LayerSpec, lora: LoRAConfig, their_names: Mapping[str, str]) -> AdaptedLayerSpec:
    adapters = tuple(group for group in linear_modules(layer, their_names).values() if group[0] in lora.targets)
    base = {field.name: getattr(layer, field.name) for field in fields(LayerSpec)}
    return AdaptedLayerSpec(**base, rank=lora.rank, adapters=adapters)
