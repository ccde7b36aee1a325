"""Where DeepSpeed keeps this rank's share of the state. This is all that is known of its optimizers' insides."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from megalm.models.spec import unit_of


class Fragment(NamedTuple):
    """`size` elements of a parameter, from its `start` on, which lie at `at` in one of the flat masters."""

    parameter: nn.Parameter
    start: int
    size: int
    at: int

    def of(self, flat: Tensor) -> Tensor:
        return flat.detach()[self.at : self.at + self.size]


class GroupPartitions:
    """Stages 1 and 2 lay each parameter group end to end, and cut that into a part for each rank."""

    def __init__(self, zero: Any, rank: int) -> None:
        self.zero = zero
        self.masters: list[Tensor] = zero.single_partition_of_fp32_groups
        self.fragments = [list(self._fragments(number, rank)) for number in range(len(self.masters))]

    def _fragments(self, number: int, rank: int) -> Iterator[Fragment]:
        size = len(self.masters[number])
        parameters, offsets = self.zero.round_robin_bit16_groups[number], self.zero.round_robin_bit16_offsets[number]
        for parameter, offset in zip(parameters, offsets, strict=True):
            low, high = max(offset, rank * size), min(offset + parameter.numel(), (rank + 1) * size)
            if low < high:
                yield Fragment(parameter, low - offset, high - low, low - rank * size)

    def gradients(self, number: int) -> list[Tensor]:
        """Without offload: one for each fragment, and then padding."""
        return self.zero.averaged_gradients[number]

    def measure_with(self, norm: Callable[[], Tensor]) -> None:
        self.zero.scaled_global_norm = norm
        self.zero.check_grad_overflow = True  # Or else bf16 would go on after a norm that is not finite.

    def publish(self) -> None:
        self.zero.update_lp_params()


class ParameterPartitions:
    """Stage 3 cuts each parameter into a part for each rank, and lays this rank's parts end to end."""

    def __init__(self, zero: Any, rank: int) -> None:
        self.zero = zero
        self.masters: list[Tensor] = zero.fp32_partitioned_groups_flat
        self.fragments = [list(parts_of(parameters, rank)) for parameters in zero.fp16_groups]

    def gradients(self, number: int) -> list[Tensor]:
        return self.zero.averaged_gradients[number]

    def measure_with(self, norm: Callable[[], Tensor]) -> None:
        self.zero._get_norm_groups = lambda: [norm()]

    def publish(self) -> None:
        for number in range(len(self.masters)):
            self.zero._reassign_or_swap_out_partitioned_parameters(number)


def parts_of(parameters: list[Any], rank: int) -> Iterator[Fragment]:
    """Under stage 3. The last ranks' part of a small parameter may be empty."""
    at = 0
    for parameter in parameters:
        width = parameter.partition_numel()
        yield Fragment(parameter, rank * width, max(0, min(width, parameter.ds_numel - rank * width)), at)
        at += width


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
