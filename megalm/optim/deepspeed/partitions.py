"""All that megalm knows of the insides of DeepSpeed's ZeRO: where it keeps a rank's state, and how stage 3 gathers.

DeepSpeed gets the parameters but not the transformer, which so carries none of DeepSpeed's module hooks. Those hooks
would split a compiled layer, gather again for each MLP tile and each recomputation, and lose count under a pipeline.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from megalm.distributed.sharding import Specs


class Partition(NamedTuple):
    """`size` elements of a parameter, from its element `start` on, which lie at `at` in a flat master shard."""

    parameter: nn.Parameter
    start: int
    size: int
    at: int

    def of(self, flat: Tensor) -> Tensor:
        return flat.detach()[self.at : self.at + self.size]


class _Partitions:
    zero: Any  # DeepSpeed's ZeRO optimizer.
    masters: list[Tensor]  # This rank's flat fp32 shards.
    parts: list[list[Partition]]  # What each master shard holds.
    group_numbers: list[int]  # Each master shard's parameter group.
    reduce_buckets: str  # The name of the method that reduces the gradients in DeepSpeed's buckets.

    def by_master(self) -> Iterator[tuple[Tensor, list[Partition]]]:
        return zip(self.masters, self.parts, strict=True)

    def gradients(self, master: int) -> list[Tensor]:
        """A gradient for each of a master shard's parts, followed by padding. Not available under offload."""
        return self.zero.averaged_gradients[master]

    def after_each_reduction(self, callback: Callable[[nn.Parameter, Tensor], None]) -> None:
        """Has a backward pass call back with each parameter that it has reduced, and this rank's part of its gradient.

        The part is the sum over this step's passes so far. The call is on the stream that computes that sum.
        """
        from deepspeed.accelerator import get_accelerator

        reduce = getattr(self.zero, self.reduce_buckets)
        places = {part.parameter: (number, part) for number, parts in enumerate(self.parts) for part in parts}

        def reduce_and_call_back(*args: Any, **kwargs: Any) -> None:
            before = self._in_buckets()
            reduce(*args, **kwargs)
            left = set(self._in_buckets())
            with get_accelerator().stream(self._reduction_stream()):
                for number, part in (places[each] for each in before if each in places and each not in left):
                    if part.size and (gradient := self._accumulated(number, part)) is not None:
                        callback(part.parameter, gradient)

        setattr(self.zero, self.reduce_buckets, reduce_and_call_back)

    def _in_buckets(self) -> list[nn.Parameter]:
        """The parameters whose gradients wait to be reduced."""
        raise NotImplementedError

    def _reduction_stream(self) -> Any:
        """The device stream of the reductions. None is the current one."""
        raise NotImplementedError

    def _accumulated(self, master: int, part: Partition) -> Tensor | None:
        """The buffer that a part's reduced gradients are added to, or None if DeepSpeed adds them up only later."""
        raise NotImplementedError


class GroupPartitions(_Partitions):
    """Stages 1 and 2 flatten each parameter group, and cut the result into a shard for each rank."""

    reduce_buckets = "reduce_ipg_grads"

    def __init__(self, zero: Any, rank: int) -> None:
        self.zero = zero
        self.masters = zero.single_partition_of_fp32_groups
        self.group_numbers = list(range(len(self.masters)))
        self.parts = [list(self._parts(number, rank)) for number in self.group_numbers]
        if zero.overlap_comm and zero.contiguous_gradients:
            zero.allreduce_and_copy = partial(self._reduce_without_waiting, zero.allreduce_and_copy)

    def _reduce_without_waiting(self, reduce: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Reduces to an owner without `overlap_comm`'s wait for the whole device, which would undo the overlap.

        That wait only lets DeepSpeed free gradients that are not contiguous. The reduction's stream is already current.
        """
        self.zero.overlap_comm = False
        try:
            reduce(*args, **kwargs)
        finally:
            self.zero.overlap_comm = True

    def _parts(self, group: int, rank: int) -> Iterator[Partition]:
        size = len(self.masters[group])
        offsets = self.zero.round_robin_bit16_offsets[group]
        for parameter, offset in zip(self.zero.round_robin_bit16_groups[group], offsets, strict=True):
            low = max(offset, rank * size)
            high = min(offset + parameter.numel(), (rank + 1) * size)
            if low < high:
                yield Partition(parameter, low - offset, high - low, low - rank * size)

    def replace_norm(self, norm: Callable[[], Tensor]) -> None:
        self.zero.scaled_global_norm = norm
        self.zero.check_grad_overflow = True  # Otherwise bf16 would update after a norm that is not finite.

    def update_weights(self) -> None:
        self.zero.update_lp_params()

    def _in_buckets(self) -> list[nn.Parameter]:
        buckets = self.zero.ipg_buckets.values()
        return [self.zero.bit16_groups[group][index] for bucket in buckets for group, index, _ in bucket.params]

    def _reduction_stream(self) -> Any:
        return self.zero.reduction_stream if self.zero.overlap_comm else None

    def _accumulated(self, master: int, part: Partition) -> Tensor | None:
        if not (self.zero.contiguous_gradients and self.zero._use_compact_grad_partition_buffer(master)):
            return None  # An fp32 run has no such buffer.
        return part.of(self.zero._get_compact_grad_partition_buffer(master).flat_partition)


class ParameterPartitions(_Partitions):
    """Stage 3 cuts each parameter into a part for each rank, and flattens this rank's parts."""

    reduce_buckets = "_DeepSpeedZeroOptimizer_Stage3__reduce_and_partition_ipg_grads"

    def __init__(self, zero: Any, rank: int) -> None:
        self.zero = zero
        self.masters = zero.fp32_partitioned_groups_flat
        self.group_numbers = [zero.sub_group_to_group_id[number] for number in range(len(self.masters))]
        self.parts = [list(stage3_partitions(parameters, rank)) for parameters in zero.fp16_groups]

    def replace_norm(self, norm: Callable[[], Tensor]) -> None:
        self.zero._get_norm_groups = lambda: [norm()]

    def update_weights(self) -> None:
        for number in range(len(self.masters)):
            self.zero._reassign_or_swap_out_partitioned_parameters(number)

    def _in_buckets(self) -> list[nn.Parameter]:
        return [parameter for bucket in self.zero.ipg_buckets.values() for parameter in bucket.params]

    def _reduction_stream(self) -> Any:
        return self.zero.reduce_and_partition_stream

    def _accumulated(self, master: int, part: Partition) -> Tensor | None:
        buffers = self.zero._DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition
        return buffers[part.parameter.ds_id][: part.size]  # type: ignore[attr-defined]


def stage3_partitions(parameters: list[Any], rank: int) -> Iterator[Partition]:
    """This rank's part of each parameter. The last ranks' part of a small parameter may be empty."""
    at = 0
    for parameter in parameters:
        width = parameter.partition_numel()
        yield Partition(parameter, rank * width, max(0, min(width, parameter.ds_numel - rank * width)), at)
        at += width


class Units(nn.Module):
    """The module that DeepSpeed is given: a child for each unit, which holds that unit's parameters."""

    def __init__(self, parameters: Mapping[str, nn.Parameter], specs: Specs) -> None:
        super().__init__()
        members: dict[str, list[nn.Parameter]] = {}
        for name, parameter in parameters.items():
            members.setdefault(specs[name].unit, []).append(parameter)
        if "head" in members and not parameters.keys() & {"head.weight", "score.weight"}:
            # A tied head on the embedding's own rank needs the embedding gathered too.
            members["head"] += [parameter for name, parameter in parameters.items() if name.startswith("embedding.")]
        self.children_by_unit = {unit: nn.ParameterList(held) for unit, held in members.items()}
        self.registered = nn.ModuleList(self.children_by_unit.values())

    def forward(self, run: Callable[[], Any]) -> Any:
        return run()


class Gatherer:
    """Tells ZeRO-3's coordinator which unit is in use. It all-gathers that unit, prefetches, and frees the last."""

    def __init__(self, units: Units, coordinator: Any) -> None:
        self.units = units
        self.coordinator = coordinator
        self.current: tuple[nn.Module, bool] | None = None  # The gathered unit, and whether for a forward pass.
        self.visited: list[str] = []  # The units that this forward pass has entered.
        self.to_revisit: list[str] = []  # The units that this backward pass has yet to enter.

    def forward_into(self, unit: str) -> None:
        self.visited.append(unit)
        self._enter(unit, forward=True)

    def end_forward(self) -> list[str]:
        self._release()
        visited, self.visited = self.visited, []
        return visited

    def start_backward(self, visited: list[str]) -> None:
        self.to_revisit = list(visited)
        self.step_back()

    def step_back(self) -> None:
        if self.to_revisit:
            self._enter(self.to_revisit.pop(), forward=False)

    def end_backward(self) -> None:
        self.current = None  # DeepSpeed itself frees what a backward pass leaves gathered.

    def _release(self) -> None:
        if self.current:
            self.coordinator.release_sub_module(*self.current)
            self.current = None

    def _enter(self, unit: str, forward: bool) -> None:
        self._release()
        module = self.units.children_by_unit[unit]
        self.coordinator.trace_prologue(module)
        if self.coordinator.is_record_trace():
            self.coordinator.record_module(module)
        self.coordinator.fetch_sub_module(module, forward)
        self.current = module, forward
