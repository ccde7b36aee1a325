"""A DeepSpeed engine's weights, and passes through them. Alone, this is a frozen model under stage 3."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from megalm.optim.backend import BackendConfig
from megalm.optim.deepspeed.library import Sharers, library, start_engine
from megalm.optim.deepspeed.options import options_for
from megalm.optim.deepspeed.partitions import parts_of
from megalm.optim.deepspeed.units import Gatherer, Units
from megalm.optim.frozen import Untrained
from megalm.parallel.mesh import Group
from megalm.parallel.pieces import WEIGHT, TensorShard, shards_of


class DeepSpeedWeights(Untrained):
    def __init__(self, plan: BackendConfig) -> None:
        self.plan, self.mesh, self.stage = plan, plan.mesh, plan.settings.layout.zero_stage
        self.sharers = plan.mesh.dp_cp if self.stage else Group()
        options = options_for(plan)
        with library(plan.mesh.device, self.sharers) as sharers:
            self.parameters = dict(self._zeros(options, sharers))
            units = Units(self.parameters)
            self.engine = start_engine(units, self._optimizer(), options, sharers)
        self.specs = {parameter: plan.specs[name] for name, parameter in self.parameters.items()}
        self.gatherer: Gatherer | None = None  # Only while the weights are in parts.
        if self.stage == 3:
            self.offload = self.engine.optimizer if plan.frozen else self.engine.optimizer.parameter_offload
            self.gatherer = Gatherer(units, self.offload.get_param_coordinator())
        self.module = plan.build(self)

    def _zeros(self, options: dict[str, Any], sharers: Sharers) -> Iterator[tuple[str, nn.Parameter]]:
        """Stage 3 cuts each parameter up before the next is made."""
        from deepspeed.runtime.zero import Init

        plan = self.plan
        cutter = self.stage == 3 and Init(
            data_parallel_group=sharers.handle, config_dict_or_path=options, dtype=plan.dtype, mpu=sharers
        )
        for name, spec in plan.specs.items():
            parameter = nn.Parameter(
                torch.zeros(spec.shape, dtype=plan.dtype, device=plan.mesh.device), not plan.frozen
            )
            if cutter:
                cutter._convert_to_deepspeed_param(parameter)
                parameter.partition()  # type: ignore[attr-defined]
            yield name, parameter

    def _optimizer(self) -> torch.optim.Optimizer | None:
        return None

    def parameter(self, name: str) -> nn.Parameter | None:
        return self.parameters.get(name)

    def before_forward(self, unit: str) -> None:
        if self.gatherer:
            self.gatherer.forward_into(unit)

    def after_backward(self, unit: str) -> None:
        if self.gatherer:
            self.gatherer.step_back()

    def forward(self, *inputs: Any) -> Any:
        if not (self.gatherer or torch.is_grad_enabled()):
            return self.module(*inputs)
        return self.engine(partial(self._run, inputs))

    def _run(self, inputs: tuple[Any, ...]) -> Any:
        output = self.module(*inputs)
        if gatherer := self.gatherer:
            visited = gatherer.end_forward()
            if isinstance(output, Tensor) and output.requires_grad:
                output.register_hook(lambda _: gatherer.start_backward(visited))
        return output

    @contextmanager
    def gathered(self) -> Iterator[None]:
        gatherer, self.gatherer = self.gatherer, None
        if gatherer is None:
            yield
            return
        try:
            self.offload.partition_all_parameters()
            for unit in gatherer.units.held:
                absent: list[Any] = [parameter for parameter in unit.parameters() if not parameter.numel()]
                if absent:
                    absent[0].all_gather_coalesced(absent).wait()
            yield
        finally:
            self.gatherer = gatherer
            self.offload.partition_all_parameters()

    def shards(self) -> Iterator[TensorShard]:
        for parameter, start, size, _ in parts_of(list(self.parameters.values()), self.sharers.rank):
            flat = parameter.ds_tensor[:size]  # type: ignore[attr-defined]
            yield from shards_of(WEIGHT, self.specs[parameter], start, flat, self.mesh.tp.rank, owned=True)

    def after_load(self, optimizer_step: int) -> None:
        if self.stage == 3:
            self.offload.partition_all_parameters()  # Whole copies that were kept are now stale.
