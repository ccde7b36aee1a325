"""Where DeepSpeed keeps this rank's share of the state. This is all that is known of its optimizers' insides."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn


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
