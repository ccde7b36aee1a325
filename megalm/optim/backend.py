"""What the engine asks of whoever owns a model's weights, gradients and optimizer state."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from megalm.config.settings import Settings
from megalm.distributed.main_grad import ParameterProvider, Work
from megalm.distributed.mesh import Mesh
from megalm.distributed.sharding import WEIGHT, Specs, TensorShard, shards_of


@dataclass(frozen=True)
class BackendConfig:
    """What a back end is made from. Its state starts as zeros, and is then filled in through `pieces`."""

    specs: Specs
    build: Callable[[ParameterProvider], nn.Module]
    mesh: Mesh
    dtype: torch.dtype
    settings: Settings
    frozen: bool = False  # Weights alone: no gradients, masters or moments.


class Backend(Protocol):
    module: nn.Module

    def forward(self, *inputs: Any) -> Any: ...

    def backward(self, output: Tensor, grad: Tensor | None, finished: list[str], defer: bool) -> list[Work]:
        """`grad` is None for a loss. After this pass, the units in `finished` get no more gradient in this step.

        With `defer`, the weights' gradients are left to the work that is returned.
        """

    def step(self, lr: float, loss_scale: float) -> Tensor:
        """Sums, clips and applies the gradients, and clears them. Returns their norm, the same on every rank.

        If the norm is not finite, the weights and moments stay as they were.
        """

    def gathered(self) -> AbstractContextManager[None]:
        """Inside, `module` holds this rank's whole weights, and may be called directly, without gradients."""

    def shards(self) -> Iterator[TensorShard]:
        """This rank's fp32 weights and moments; of a frozen model, its weights in the compute dtype."""

    def optimizer_step(self) -> int:
        """The number of updates in Adam's moments."""

    def after_load(self, optimizer_step: int) -> None:
        """The pieces have been written to: bring everything else in line with them."""


class Untrained:
    """The training half of a back end, for one that holds only weights."""

    def main_grad(self, name: str) -> None:
        return None

    def backward(self, output: Tensor, grad: Tensor | None, finished: list[str], defer: bool) -> list[Work]:
        raise RuntimeError("a frozen model has no gradients")

    def step(self, lr: float, loss_scale: float) -> Tensor:
        raise RuntimeError("a frozen model has no optimizer")

    def optimizer_step(self) -> int:
        return 0


class FrozenBackend(Untrained):
    """With `offload_parameters`, the weights are on the device only within `gathered` or a forward pass."""

    def __init__(self, plan: BackendConfig) -> None:
        self.specs, self.mesh = plan.specs, plan.mesh
        self.away = plan.settings.layout.offload_parameters
        home = torch.device("cpu") if self.away else plan.mesh.device
        pinned = self.away and plan.mesh.device.type == "cuda"
        self.weights = {
            name: torch.zeros(spec.shape, dtype=plan.dtype, device=home, pin_memory=pinned)
            for name, spec in plan.specs.items()
        }
        self.nothing = torch.empty(0, dtype=plan.dtype, device=plan.mesh.device)
        self.parameters = {
            name: nn.Parameter(self.nothing if self.away else weight, requires_grad=False)
            for name, weight in self.weights.items()
        }
        self.module = plan.build(self)

    def parameter(self, name: str) -> nn.Parameter | None:
        return self.parameters.get(name)

    def before_forward(self, unit: str) -> None:
        """Every unit is there already."""

    def after_backward(self, unit: str) -> None:
        """There are no gradients to reduce."""

    def forward(self, *inputs: Any) -> Any:
        with self.gathered():
            return self.module(*inputs)

    @contextmanager
    def gathered(self) -> Iterator[None]:
        if not self.away:
            yield
            return
        self.away = False
        try:
            for name, parameter in self.parameters.items():
                parameter.data = self.weights[name].to(self.mesh.device, non_blocking=True)
            yield
        finally:
            self.away = True
            for parameter in self.parameters.values():
                parameter.data = self.nothing

    def shards(self) -> Iterator[TensorShard]:
        for name, weight in self.weights.items():
            owned = self.mesh.dp_cp.rank == 0
            yield from shards_of(WEIGHT, self.specs[name], 0, weight.view(-1), self.mesh.tp.rank, owned)

    def after_load(self, optimizer_step: int) -> None:
        """The pieces are the weights themselves."""
