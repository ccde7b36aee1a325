"""What the engine asks of whoever owns a model's weights, gradients and optimizer state."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from megalm.config.settings import Settings
from megalm.layout.shards import Specs
from megalm.parallel.mesh import Mesh
from megalm.parallel.pieces import TensorShard
from megalm.parallel.sinks import ParameterProvider, Work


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
