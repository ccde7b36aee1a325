"""The back end: whatever owns a model's weights, gradients and optimizer state. This one holds frozen weights."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from megalm.config.settings import LayoutFlags, OptimizerFlags
from megalm.distributed.main_grad import ParameterProvider, WgradWork
from megalm.distributed.mesh import Group, Mesh, ZeroGroups
from megalm.distributed.sharding import WEIGHT, ShardSpec, Specs, TensorShard, shards_of
from megalm.optim.grad_sync import Fragment, GradSync
from megalm.optim.optimizers import GradScale
from megalm.optim.spikes import SpikeGuard
from megalm_kernels import Kernels


@dataclass(frozen=True)
class BackendConfig:
    specs: Specs
    build_module: Callable[[ParameterProvider], nn.Module]
    mesh: Mesh
    dtype: torch.dtype
    layout: LayoutFlags
    optimizer: OptimizerFlags
    kernels: Kernels
    buffers: Sequence[TensorShard] = ()  # Other state of the model, which is saved and loaded with the back end's.
    frozen: bool = False  # No rank trains anything. Under LoRA one pipeline rank may train nothing, yet take the steps.

    def zero_groups(self, reduce_over: tuple[str, ...] = ("cp", "dp")) -> ZeroGroups:
        """The ranks that shard and that replicate a parameter at this ZeRO stage. At stage 0 all are replicas."""
        groups = self.mesh.zero_groups(reduce_over)
        if self.layout.zero_stage:
            return groups
        return groups._replace(shards=Group(), replicas=self.mesh.group(*reduce_over))

    def owns(self, spec: ShardSpec) -> bool:
        """Whether this rank is the replica that saves its shard of a parameter, and counts it in the gradient norm.

        ZeRO groups take the units in turn, so that all nodes write their share of a checkpoint.
        """
        replicas = self.zero_groups(spec.param.reduce_over).replicas
        turn = self._unit_numbers[spec.unit] if self.layout.zero_stage else 0
        return replicas.rank == turn % replicas.size

    @cached_property
    def _unit_numbers(self) -> dict[str, int]:
        units = dict.fromkeys(spec.unit for spec in self.specs.values())
        return {unit: number for number, unit in enumerate(units)}


class Backend(ParameterProvider):
    """Weights and optimizer state start as zeros, and are filled in through `shards`. This base class cannot train."""

    module: nn.Module

    def __init__(self, config: BackendConfig, parameters: dict[str, nn.Parameter]) -> None:
        super().__init__(parameters)
        self.config = config
        self.mesh = config.mesh
        flags = config.optimizer
        self.spike_guard = None
        if flags.skip_grad_norm_ratio and not config.frozen:
            self.spike_guard = SpikeGuard(flags.skip_grad_norm_ratio, flags.skip_grad_norm_window, self.mesh.device)
        # Called with the reduced gradients before each update, and with the scale that they still have.
        self.on_gradients: Callable[[Iterable[TensorShard], float], None] | None = None

    def forward(self, *inputs: Any) -> Any:
        return self.run(self.module, inputs)

    def run(self, module: nn.Module, inputs: tuple[Any, ...]) -> Any:
        """The forward pass of a module that reads this back end's weights."""
        return module(*inputs)

    def backward(self, output: Tensor, grad: Tensor | None, finished: list[str], defer: bool) -> list[WgradWork]:
        """Runs a backward pass. `grad` is None for a loss. The units in `finished` get no more gradient this step.

        With `defer`, the weight gradients are not computed: the work that computes them is returned.
        """
        raise RuntimeError("a frozen model has no gradients")

    def step(self, lr: float, loss_scale: float) -> Tensor:
        """Reduces, clips, applies and clears the gradients. Returns their norm, which is the same on every rank.

        If the norm is not finite, or the spike guard rejects it, the weights and the optimizer state stay as they were.
        """
        raise RuntimeError("a frozen model has no optimizer")

    def _finalize(self, sync: GradSync, loss_scale: float) -> tuple[Tensor, GradScale]:
        norm, scale = sync.finalize(loss_scale, self.config.optimizer.clip_grad)
        if self.on_gradients:
            rank = self.mesh.tp.rank
            shards = (shards_of("gradient", *fragment[:3], rank, fragment.owned) for fragment in sync.gradients)
            self.on_gradients(chain.from_iterable(shards), loss_scale)
        if self.spike_guard:
            scale = scale._replace(found_inf=scale.found_inf + self.spike_guard.check(norm))
        return norm, scale

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """Inside, `parameters` are this rank's complete weights on the device, for passes without gradients."""
        yield

    def shards(self) -> Iterator[TensorShard]:
        """This rank's fp32 master weights and optimizer state, and its frozen weights in the compute dtype."""
        for kind, (spec, start, flat, owned) in self._fragments():
            yield from shards_of(kind, spec, start, flat, self.mesh.tp.rank, owned)
        yield from self.config.buffers

    def optimizer_step(self) -> int:
        """The number of updates that the optimizer state has seen."""
        return 0

    def after_load(self, optimizer_step: int) -> None:
        """Call this after writing to the shards: it refreshes whatever is derived from them."""

    def _fragments(self) -> Iterator[tuple[str, Fragment]]:
        """The flat ranges that `shards` is cut from, each with its kind. This base class gives the frozen weights."""
        for name, spec in self.config.specs.items():
            if not spec.param.trainable:
                owned = self.mesh.group(*spec.param.reduce_over).rank == 0
                yield WEIGHT, Fragment(spec, 0, self._frozen_weight(name).view(-1), owned)

    def _frozen_weight(self, name: str) -> Tensor:
        return self.parameters[name].data


def frozen_parameters(config: BackendConfig) -> dict[str, nn.Parameter]:
    """The parameters that are not trained. They have no gradient, master copy or optimizer state."""
    return {
        name: nn.Parameter(torch.zeros(spec.shape, dtype=config.dtype, device=config.mesh.device), requires_grad=False)
        for name, spec in config.specs.items()
        if not spec.param.trainable
    }


class FrozenBackend(Backend):
    def __init__(self, config: BackendConfig) -> None:
        super().__init__(config, frozen_parameters(config))
        self.module = config.build_module(self)


class SharingBackend(Backend):
    """A frozen model that reads the frozen weights of a LoRA model's back end, and holds only the rest of its own."""

    def __init__(self, config: BackendConfig, owner: Backend) -> None:
        self.owner = owner
        shared = {name: owner.parameters[name] for name in config.specs if not owner.config.specs[name].param.trainable}
        config = replace(config, specs={name: spec for name, spec in config.specs.items() if name not in shared})
        super().__init__(config, shared | frozen_parameters(config))
        self.module = config.build_module(self)

    def before_forward(self, unit: str) -> None:
        self.owner.before_forward(unit)

    def run(self, module: nn.Module, inputs: tuple[Any, ...]) -> Any:
        return self.owner.run(module, inputs)

    @contextmanager
    def gathered(self) -> Iterator[None]:
        with self.owner.gathered():
            yield


class OffloadedFrozenBackend(Backend):
    """Keeps frozen weights in host memory, and copies them to the device for each pass or `gathered` block."""

    def __init__(self, config: BackendConfig) -> None:
        device = config.mesh.device
        self.host_weights = {
            name: torch.zeros(spec.shape, dtype=config.dtype, device="cpu", pin_memory=device.type == "cuda")
            for name, spec in config.specs.items()
        }
        self.placeholder = torch.empty(0, dtype=config.dtype, device=device)
        self.on_device = False
        super().__init__(config, {name: nn.Parameter(self.placeholder, requires_grad=False) for name in config.specs})
        self.module = config.build_module(self)

    def run(self, module: nn.Module, inputs: tuple[Any, ...]) -> Any:
        with self.gathered():
            return module(*inputs)

    @contextmanager
    def gathered(self) -> Iterator[None]:
        if self.on_device:
            yield
            return
        self.on_device = True
        try:
            for name, parameter in self.parameters.items():
                parameter.data = self.host_weights[name].to(self.mesh.device, non_blocking=True)
            yield
        finally:
            self.on_device = False
            for parameter in self.parameters.values():
                parameter.data = self.placeholder

    def _frozen_weight(self, name: str) -> Tensor:
        return self.host_weights[name]


class _BackwardFrom(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, grad: Tensor) -> Tensor:
        ctx.save_for_backward(grad)
        return output.new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        return ctx.saved_tensors[0], None


def as_scalar(output: Tensor, grad: Tensor | None) -> Tensor:
    """A scalar whose gradient for `output` is `grad`. Without `grad`, the output is the loss itself.

    DeepSpeed starts a backward pass only from a scalar, and torch imports sympy to start one from anything else.
    """
    return output if grad is None else _BackwardFrom.apply(output, grad)
