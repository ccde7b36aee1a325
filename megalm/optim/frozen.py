"""A model that is never trained: whole weights in the compute dtype, and nothing else."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from megalm.optim.backend import BackendConfig
from megalm.parallel.pieces import WEIGHT, TensorShard, shards_of
from megalm.parallel.sinks import Work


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
