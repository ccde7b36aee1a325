"""The module that DeepSpeed sees, and stage 3's gathering of one unit of the model at a time.

DeepSpeed gets the parameters but not the decoder, so the decoder carries none of its module hooks. Those would split a
compiled layer, gather again for each MLP tile and each recomputation, and lose count under a pipeline.
"""

from collections.abc import Callable
from typing import Any

from torch import nn

from megalm.layout.shards import unit_of


class Units(nn.Module):
    """A child for each unit, which holds its parameters."""

    def __init__(self, parameters: dict[str, nn.Parameter]) -> None:
        super().__init__()
        members: dict[str, list[nn.Parameter]] = {}
        for name, parameter in parameters.items():
            members.setdefault(unit_of(name), []).append(parameter)
        if "head" in members and not parameters.keys() & {"head.weight", "score.weight"}:
            members["head"].append(parameters["embedding.weight"])
        self.by_name = {unit: nn.ParameterList(held) for unit, held in members.items()}
        self.held = nn.ModuleList(self.by_name.values())

    def forward(self, run: Callable[[], Any]) -> Any:
        return run()


class Gatherer:
    """Tells DeepSpeed's coordinator which unit is in use. It gathers that one, prefetches, and frees the last."""

    def __init__(self, units: Units, coordinator: Any) -> None:
        self.units, self.coordinator = units, coordinator
        self.current: tuple[nn.Module, bool] | None = None
        self.visited: list[str] = []  # In this forward pass.
        self.to_revisit: list[str] = []  # In this backward pass.

    def forward_into(self, unit: str) -> None:
        self.visited.append(unit)
        self._enter(unit, forward=True)

    def end_forward(self) -> list[str]:
        self.leave()
        visited, self.visited = self.visited, []
        return visited

    def start_backward(self, visited: list[str]) -> None:
        self.to_revisit = list(visited)
        self.step_back()

    def step_back(self) -> None:
        if self.to_revisit:
            self._enter(self.to_revisit.pop(), forward=False)

    def end_backward(self) -> None:
        self.current = None  # DeepSpeed frees what a backward pass leaves.

    def leave(self) -> None:
        if self.current:
            self.coordinator.release_sub_module(*self.current)
            self.current = None

    def _enter(self, unit: str, forward: bool) -> None:
        self.leave()
        module = self.units.by_name[unit]
        self.coordinator.trace_prologue(module)
        if self.coordinator.is_record_trace():
            self.coordinator.record_module(module)
        self.coordinator.fetch_sub_module(module, forward)
        self.current = module, forward
