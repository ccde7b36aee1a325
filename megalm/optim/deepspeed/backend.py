"""The DeepSpeed back end. DeepSpeed reduces, shards and offloads in one ZeRO group; megalm finalises and updates."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from megalm.distributed.collectives import Pending, all_reduce
from megalm.distributed.main_grad import WgradWork
from megalm.distributed.sharding import VECTORS, WEIGHT
from megalm.optim.backend import Backend, BackendConfig, as_scalar
from megalm.optim.deepspeed.engine import DataParallelUnit, deepspeed_config, initialize_deepspeed, start_engine
from megalm.optim.deepspeed.partitions import (
    Gatherer,
    GroupPartitions,
    ParameterPartitions,
    Partition,
    Units,
    stage3_partitions,
)
from megalm.optim.grad_sync import Fragment, GradSync, all_reduce_each
from megalm.optim.muon.update import ShardedMuon
from megalm.optim.optimizers import (
    EXP_AVG,
    EXP_AVG_SQ,
    HIDDEN,
    MOMENTUM,
    AdamW,
    GradScale,
    optimizer_for,
    optimizer_group,
)


class DeepSpeedWeights(Backend):
    """A DeepSpeed engine's weights and forward passes. On its own, this is a frozen model under ZeRO-3."""

    def __init__(self, config: BackendConfig, optimizer: "type[_OptimizerAdapter] | None" = None) -> None:
        assert config.mesh.ep.size == 1, "DeepSpeed would shard different experts as if they were one"
        self.stage = config.layout.zero_stage
        self.zero_group, self.replicas, _ = config.zero_groups()
        options = deepspeed_config(config)
        with initialize_deepspeed(config.mesh.device, self.zero_group) as mpu:
            super().__init__(config, dict(_zero_parameters(config, options, mpu)))
            units = Units(self.parameters, config.specs)
            self.engine = start_engine(units, optimizer and optimizer(self), options, mpu)
        self.specs = {parameter: config.specs[name] for name, parameter in self.parameters.items()}
        self.gatherer: Gatherer | None = None  # Set only while the weights are sharded.
        if self.stage == 3:
            self.offload = self.engine.optimizer.parameter_offload if optimizer else self.engine.optimizer
            self.gatherer = Gatherer(units, self.offload.get_param_coordinator())
        self.module = config.build_module(self)

    def before_forward(self, unit: str) -> None:
        if self.gatherer:
            self.gatherer.forward_into(unit)

    def after_backward(self, unit: str) -> None:
        if self.gatherer:
            self.gatherer.step_back()

    def run(self, module: nn.Module, inputs: tuple[Any, ...]) -> Any:
        if not (self.gatherer or torch.is_grad_enabled()):
            return module(*inputs)
        return self.engine(partial(self._run, module, inputs))

    def _run(self, module: nn.Module, inputs: tuple[Any, ...]) -> Any:
        output = module(*inputs)
        if gatherer := self.gatherer:
            visited = gatherer.end_forward()
            if isinstance(output, Tensor) and output.requires_grad:
                output.register_hook(lambda _: gatherer.start_backward(visited))
        return output

    @contextmanager
    def gathered(self) -> Iterator[None]:
        gatherer = self.gatherer
        if gatherer is None:
            yield
            return
        self.gatherer = None
        try:
            self.offload.partition_all_parameters()
            for unit in gatherer.units.children_by_unit.values():
                absent: list[Any] = [parameter for parameter in unit.parameters() if not parameter.numel()]
                if absent:
                    absent[0].all_gather_coalesced(absent).wait()
            yield
        finally:
            self.gatherer = gatherer
            self.offload.partition_all_parameters()

    def after_load(self, optimizer_step: int) -> None:
        if self.stage == 3:
            self.offload.partition_all_parameters()  # Drops gathered copies, which are stale.
        self._wait_for_weights()

    def _wait_for_weights(self) -> None:
        """ZeRO-3 all-gathers on a stream that does not wait for writes to the shards.

        DeepSpeed's own step waits for the device only on a rank that has a persistent parameter.
        """
        if self.stage == 3 and self.mesh.device.type == "cuda":
            torch.cuda.current_stream(self.mesh.device).synchronize()

    def _fragments(self) -> Iterator[tuple[str, Fragment]]:
        if self.stage != 3:
            yield from super()._fragments()
            return
        frozen = [parameter for parameter in self.parameters.values() if not parameter.requires_grad]
        for part in stage3_partitions(frozen, self.zero_group.rank):
            flat = part.parameter.ds_tensor[: part.size]  # type: ignore[attr-defined]
            yield WEIGHT, self._fragment(part, flat)

    def _fragment(self, part: Partition, flat: Tensor) -> Fragment:
        spec = self.specs[part.parameter]
        return Fragment(spec, part.start, flat, self.config.owns(spec))


def _zero_parameters(config: BackendConfig, options: dict[str, Any], mpu: DataParallelUnit) -> Iterator[Any]:
    """Yields each name with a parameter of zeros. ZeRO-3 shards each before the next is allocated."""
    from deepspeed.runtime.zero import Init

    sharder = config.layout.zero_stage == 3 and Init(
        data_parallel_group=mpu.handle, config_dict_or_path=options, dtype=config.dtype, mpu=mpu
    )
    for name, spec in config.specs.items():
        zeros = torch.zeros(spec.shape, dtype=config.dtype, device=config.mesh.device)
        parameter = nn.Parameter(zeros, spec.param.trainable)
        if sharder:
            sharder._convert_to_deepspeed_param(parameter)
            parameter.partition()  # type: ignore[attr-defined]
        yield name, parameter


class _OptimizerAdapter(torch.optim.Optimizer):
    """megalm's update rules as a torch optimizer. DeepSpeed replaces each group's parameters by flat master shards."""

    lr: float
    scale: GradScale

    def __init__(self, weights: DeepSpeedWeights) -> None:
        flags = weights.config.optimizer
        # A tied embedding is a group of its own, so that ZeRO cuts it at the same places on both of its stages.
        groups: dict[tuple[str, bool], list[Tensor]] = {}
        for name, spec in weights.config.specs.items():
            if spec.param.trainable:
                groups.setdefault((optimizer_group(spec, flags.optimizer), spec.tied), []).append(
                    weights.parameters[name]
                )
        self.adamw = weights.config.kernels.adamw
        self.steps = torch.zeros((), dtype=torch.float32, device=weights.mesh.device)  # The updates made so far.
        super().__init__([{"params": held, "rule": optimizer_for(key[0], flags)} for key, held in groups.items()], {})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Applies AdamW. Muon needs all groups at once, so the back end has already applied it."""
        for group in (group for group in self.param_groups if isinstance(group["rule"], AdamW)):
            for master in group["params"]:
                state = self.state[master]
                scale = GradScale(*(scalar.to(master.device) for scalar in self.scale))
                step = group["rule"].step(self.lr, self.steps.to(master.device), scale)
                self.adamw(master, master.grad, state[EXP_AVG], state[EXP_AVG_SQ], step)


class DeepSpeedBackend(DeepSpeedWeights):
    def __init__(self, config: BackendConfig) -> None:
        super().__init__(config, _OptimizerAdapter)
        zero = self.engine.optimizer
        self.optimizer = zero.optimizer
        self.partitions = (ParameterPartitions if self.stage == 3 else GroupPartitions)(zero, self.zero_group.rank)
        # DeepSpeed's own norm counts a parameter whole or not at all, but a fused QKV may hold copies of KV heads.
        self.partitions.replace_norm(self._finalize_gradients)
        zero.check_overflow = lambda *_, **__: None  # A non-finite norm already tells every rank.
        self.finishing: list[str] = []  # The units whose last backward pass of this step is running.
        self.across_groups: dict[str, Pending] = {}  # The all-reduces over `replicas` that are under way, by tensor.
        # Stage 1 reduces only after the last pass, and offloaded gradients are complete only then.
        if self.replicas.size > 1 and self.stage in (2, 3) and not config.layout.offload_optimizer:
            self.partitions.after_each_reduction(self._start_reduction_across_groups)
        for master, group in zip(self.partitions.masters, self.partitions.group_numbers, strict=True):
            rule = self.optimizer.param_groups[group]["rule"]
            self.optimizer.state[master] = {name: torch.zeros_like(master) for name in rule.state_names}
        self.muon = None
        if config.optimizer.optimizer == "muon":
            masters = self._hidden(fragment for kind, fragment in self._fragments() if kind == WEIGHT)
            momenta = self._hidden(fragment for kind, fragment in self._fragments() if kind == MOMENTUM)
            self.muon = ShardedMuon(config, masters, momenta)

    def _hidden(self, fragments: Iterable[Fragment]) -> list[Fragment]:
        """The fragments that Muon trains, without the empty ones."""
        trained = (fragment for fragment in fragments if fragment.spec.param.trainable and len(fragment.flat))
        return [fragment for fragment in trained if optimizer_group(fragment.spec, "muon") == HIDDEN]

    def backward(self, output: Tensor, grad: Tensor | None, finished: list[str], defer: bool) -> list[WgradWork]:
        assert not defer, "ZeRO needs each weight's gradient within the backward pass"
        self.finishing = finished
        self.engine.backward(as_scalar(output, grad), scale_wrt_gas=False)
        self.finishing = []
        if self.gatherer:
            self.gatherer.end_backward()
        return []

    def _start_reduction_across_groups(self, parameter: nn.Parameter, gradient: Tensor) -> None:
        """Sends a matrix's gradient on as soon as its ZeRO group has the step's sum. Vectors go together at the end."""
        spec = self.specs[parameter]
        if spec.unit in self.finishing and spec.param.optimizer_group != VECTORS:
            assert spec.param.name not in self.across_groups, "DeepSpeed reduced a gradient twice in one pass"
            self.across_groups[spec.param.name] = all_reduce(gradient, self.replicas)

    def step(self, lr: float, loss_scale: float) -> Tensor:
        self.optimizer.lr = lr
        self.loss_scale = loss_scale / self.zero_group.size  # DeepSpeed averages over its ranks, and megalm sums.
        self.engine.step()
        self._wait_for_weights()
        return self.norm

    @torch.no_grad()
    def _finalize_gradients(self) -> Tensor:
        """DeepSpeed calls this for the norm, after its reduction. It skips the update if the norm is not finite."""
        mesh = self.mesh
        if self.config.layout.offload_optimizer and mesh.device.type == "cuda":
            torch.cuda.synchronize(mesh.device)  # The gradients' copies to the host may still be running.
        gradients = list(self._gradients())
        if self.replicas.size > 1:  # DeepSpeed has reduced inside its group, which at stage 0 is this rank alone.
            unsent = (part.flat for part in gradients if part.spec.param.name not in self.across_groups)
            all_reduce_each(unsent, self.replicas, mesh.device)
            while self.across_groups:
                self.across_groups.popitem()[1].wait()
        self.norm, self.optimizer.scale = self._finalize(GradSync(gradients, mesh), self.loss_scale)
        self.optimizer.steps += 1 - self.optimizer.scale.found_inf
        if self.muon:
            self.muon.step([part.flat for part in self._hidden(gradients)], self.optimizer.lr, self.optimizer.scale)
        return self.norm

    def _gradients(self) -> Iterator[Fragment]:
        for number, (master, parts) in enumerate(self.partitions.by_master()):
            for place, part in enumerate(parts):
                if self.config.layout.offload_optimizer:
                    assert master.grad is not None
                    flat = part.of(master.grad)
                else:
                    flat = self.partitions.gradients(number)[place].view(-1).narrow(0, 0, part.size)
                if part.size:
                    yield self._fragment(part, flat)

    def _fragments(self) -> Iterator[tuple[str, Fragment]]:
        yield from super()._fragments()
        for master, parts in self.partitions.by_master():
            for kind, tensor in {WEIGHT: master, **self.optimizer.state[master]}.items():
                for part in parts:
                    yield kind, self._fragment(part, part.of(tensor))

    def optimizer_step(self) -> int:
        return int(self.optimizer.steps)

    @torch.no_grad()
    def after_load(self, optimizer_step: int) -> None:
        super().after_load(optimizer_step)
        self.optimizer.steps.fill_(optimizer_step)
        self.partitions.update_weights()
        self._wait_for_weights()
