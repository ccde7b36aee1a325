"""Where a module gets its parameters, and where their gradients are accumulated."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from megalm_kernels.matmul import add_product, matmul

WgradWork = Callable[[], object]
MOST_POSTPONED = 2  # Each postponed wgrad keeps its two operands in memory.


class WeightGradStore:
    """Computes weight gradients at once or, under the zero-bubble schedule, collects that work for later."""

    def __init__(self) -> None:
        self.deferred: list[WgradWork] | None = None
        self.postponed: list[WgradWork] = []

    def run(self, work: WgradWork) -> None:
        if self.deferred is None:
            work()
        else:
            self.deferred.append(work)

    def postpone(self, work: WgradWork) -> None:
        """Keeps the work, so that it can overlap a collective later in this backward pass."""
        (self.postponed if self.deferred is None else self.deferred).append(work)
        if len(self.postponed) > MOST_POSTPONED:
            self.run_postponed()

    def run_postponed(self) -> None:
        """Runs the oldest postponed work, if there is any."""
        if self.postponed:
            self.postponed.pop(0)()

    def flush(self) -> None:
        """Runs all postponed work. The back end calls this before it reads a gradient."""
        while self.postponed:
            with torch.no_grad():
                self.run_postponed()


@dataclass(frozen=True)
class MainGrad:
    """The fp32 buffer that a weight's gradient is added to directly, without passing through autograd."""

    buffer: Tensor
    wgrad_store: WeightGradStore


def wgrad(grad: Tensor, inputs: Tensor, main_grad: MainGrad | None, postpone: bool = False) -> Tensor | None:
    """A linear layer's weight gradient, or None if that is added to `main_grad`."""
    if main_grad is None:
        return matmul(grad.t(), inputs)
    store = main_grad.wgrad_store
    (store.postpone if postpone else store.run)(partial(add_product, main_grad.buffer, grad.t(), inputs))
    return None


class ParameterProvider:
    """What the model's modules see of an optimizer back end. This base class only hands out the parameters."""

    watches_backward = True  # False spares the model the hooks that call `after_backward`.

    def __init__(self, parameters: Mapping[str, nn.Parameter]) -> None:
        self.parameters = parameters

    def main_grad(self, name: str) -> MainGrad | None:
        """The buffer to accumulate a parameter's gradient in, or None to leave the gradient to autograd."""
        return None

    def before_forward(self, unit: str) -> None:
        """The weights of a unit (`embedding`, `layers.N` or `head`) are about to be read."""

    def after_backward(self, unit: str) -> None:
        """This micro-batch's backward pass has left the unit."""
