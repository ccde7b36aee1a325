"""Where a module's weights come from, and where their gradients go."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor, nn

Work = Callable[[], object]


class WeightGradStore:
    """Runs weight-gradient work at once or, under the zero-bubble schedule, collects it for later."""

    def __init__(self) -> None:
        self.deferred: list[Work] | None = None

    def run(self, work: Work) -> None:
        if self.deferred is None:
            work()
        else:
            self.deferred.append(work)


@dataclass(frozen=True)
class MainGrad:
    """A weight's gradient is added straight into `buffer`, in fp32. Without a main_grad, autograd gets it."""

    buffer: Tensor
    wgrad_store: WeightGradStore


class ParameterProvider(Protocol):
    """The side of a back end that the decoder sees. A unit is `embedding`, `layers.N` or `head`."""

    def parameter(self, name: str) -> nn.Parameter | None:
        """None if the shard specs have no such name."""

    def main_grad(self, name: str) -> MainGrad | None: ...

    def before_forward(self, unit: str) -> None:
        """The unit's weights are about to be read."""

    def after_backward(self, unit: str) -> None:
        """This micro-batch has no more gradient for the unit."""
