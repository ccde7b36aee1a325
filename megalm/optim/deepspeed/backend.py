"""The DeepSpeed back end. DeepSpeed reduces over DP x CP, shards, offloads and steps; megalm sums over TP and PP."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.linalg import vector_norm

from megalm.distributed.collectives import all_reduce
from megalm.distributed.main_grad import Work
from megalm.distributed.mesh import Group
from megalm.distributed.sharding import EXP_AVG, EXP_AVG_SQ, WEIGHT, ShardSpec, TensorShard, rectangles, shards_of
from megalm.optim.backend import BackendConfig, Untrained
from megalm.optim.deepspeed.engine import Sharers, library, options_for, start_engine
from megalm.optim.deepspeed.partitions import Gatherer, GroupPartitions, ParameterPartitions, Units, parts_of
from megalm.optim.grad_sync import global_norm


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


class _Seed(torch.autograd.Function):
    """A scalar whose gradient for `output` is `grad`: DeepSpeed starts a backward pass only from a scalar."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, grad: Tensor) -> Tensor:
        ctx.save_for_backward(grad)
        return output.new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        return ctx.saved_tensors[0], None


class DeepSpeedBackend(DeepSpeedWeights):
    def __init__(self, plan: BackendConfig) -> None:
        super().__init__(plan)
        zero = self.engine.optimizer
        self.offloaded = plan.settings.layout.offload_optimizer
        self.speaks_for_replicas = bool(self.stage) or plan.mesh.dp_cp.rank == 0
        self.partitions = (ParameterPartitions if self.stage == 3 else GroupPartitions)(zero, self.sharers.rank)
        # DeepSpeed's norm counts a parameter whole or not at all, but a fused QKV may hold copies of KV heads.
        self.partitions.measure_with(self._finish_gradients)
        zero.check_overflow = lambda *_, **__: None  # That norm already tells every rank.
        for master in self.partitions.masters:
            moments = {kind: torch.zeros_like(master) for kind in (EXP_AVG, EXP_AVG_SQ)}
            self.adam.state[master] = {"step": master.new_zeros(()), **moments}

    def _optimizer(self) -> torch.optim.Optimizer:
        flags = self.plan.settings.optimizer
        # A tied embedding is a group of its own, so that the first and last stage cut it at the same places.
        groups: dict[tuple[bool, bool], list[Tensor]] = {}
        for name, spec in self.plan.specs.items():
            groups.setdefault((spec.decays, spec.tied), []).append(self.parameters[name])
        self.adam: Any = torch.optim.AdamW(
            [{"params": held, "weight_decay": flags.decay_of(decays)} for (decays, _), held in groups.items()],
            betas=(flags.adam_beta1, flags.adam_beta2),
            eps=flags.adam_eps,
            fused=True,
        )
        return self.adam

    def backward(self, output: Tensor, grad: Tensor | None, finished: list[str], defer: bool) -> list[Work]:
        assert not defer, "ZeRO needs each weight's gradient within the backward pass"
        self.engine.backward(output if grad is None else _Seed.apply(output, grad), scale_wrt_gas=False)
        if self.gatherer:
            self.gatherer.end_backward()
        return []

    def step(self, lr: float, loss_scale: float) -> Tensor:
        for group in self.adam.param_groups:
            group["lr"] = lr
        self.factor = loss_scale / self.sharers.size  # DeepSpeed takes the mean over its ranks, not the sum.
        self.engine.step()
        return self.norm

    @torch.no_grad()
    def _finish_gradients(self) -> Tensor:
        """Called by DeepSpeed between its reduction and its update, which it skips if the result is not finite."""
        mesh, limit = self.mesh, self.plan.settings.optimizer.clip_grad
        if self.offloaded and mesh.device.type == "cuda":
            torch.cuda.synchronize(mesh.device)  # The gradients' copies to the host may still be under way.
        counted, tied = [], []
        partial_views: dict[int, list[Tensor]] = {}
        for spec, start, flat in self._gradients():
            if not self.stage:
                self._sum([flat], mesh.dp_cp)
            tied += [flat] * spec.tied
            for part, _, view in rectangles(spec, start, flat):
                if part.partial:
                    partial_views.setdefault(part.copies, []).append(view)
                if self.speaks_for_replicas and spec.owns(part, mesh.tp.rank):
                    counted.append(view)
        for copies, views in sorted(partial_views.items()):
            self._sum(views, mesh.copies[copies])
        self._sum(tied, mesh.embedding)
        if self.offloaded and counted:
            counted = [torch.cat([vector_norm(view, dim=-1).flatten() for view in counted]).to(mesh.device)[:, None]]
        self.norm = global_norm(counted, mesh) / self.factor
        excess = ((self.norm + 1e-6) / limit).clamp(min=1) if limit else torch.ones_like(self.norm)
        self.adam.grad_scale = (excess * self.factor).to(self.partitions.masters[0].device)  # The fused kernel divides.
        return self.norm

    def _gradients(self) -> Iterator[tuple[ShardSpec, int, Tensor]]:
        partitions = self.partitions
        for number, (master, fragments) in enumerate(zip(partitions.masters, partitions.fragments, strict=True)):
            for place, fragment in enumerate(fragments):
                if self.offloaded:
                    assert master.grad is not None
                    flat = fragment.of(master.grad)
                else:
                    flat = partitions.gradients(number)[place].view(-1).narrow(0, 0, fragment.size)
                if fragment.size:
                    yield self.specs[fragment.parameter], fragment.start, flat

    def _sum(self, views: list[Tensor], group: Group) -> None:
        """In place, with one collective. Offloaded gradients travel by way of the device, as NCCL needs."""
        if not views or group.size == 1:
            return
        joined = torch.cat([view.flatten() for view in views]) if len(views) > 1 else views[0].flatten()
        parts = all_reduce(joined.to(self.mesh.device), group).wait().split([view.numel() for view in views])
        for view, part in zip(views, parts, strict=True):
            if part.data_ptr() != view.data_ptr():
                view.copy_(part.view_as(view))

    def shards(self) -> Iterator[TensorShard]:
        for master, fragments in zip(self.partitions.masters, self.partitions.fragments, strict=True):
            state = self.adam.state[master]
            for kind in (WEIGHT, EXP_AVG, EXP_AVG_SQ):
                for fragment in fragments:
                    spec, flat = self.specs[fragment.parameter], fragment.of(state.get(kind, master))
                    yield from shards_of(kind, spec, fragment.start, flat, self.mesh.tp.rank, self.speaks_for_replicas)

    def optimizer_step(self) -> int:
        return int(self.adam.state[self.partitions.masters[0]]["step"])

    @torch.no_grad()
    def after_load(self, optimizer_step: int) -> None:
        super().after_load(optimizer_step)
        for master in self.partitions.masters:
            self.adam.state[master]["step"].fill_(optimizer_step)
        self.partitions.publish()
