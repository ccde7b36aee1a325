"""Where a module gets its parameters, and where their gradients are accumulated."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch import Tensor, nn

WgradWork = Callable[[], object]


class WeightGradStore:
    """Computes weight gradients at once or, under the zero-bubble schedule, collects that work for later."""

    def __init__(self) -> None:
        self.deferred: list[WgradWork] | None = None

    def run(self, work: WgradWork) -> None:
        if self.deferred is None:
            work()
        else:
            self.deferred.append(work)


@dataclass(frozen=True)
class MainGrad:
    """The fp32 buffer that a weight's gradient is added to directly, without passing through autograd."""

    buffer: Tensor
    wgrad_store: WeightGradStore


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
