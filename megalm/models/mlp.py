"""The MLP of a transformer layer."""

from torch import Tensor, nn

from megalm.distributed.tensor_parallel import BuildContext, ColumnLinearBeforeBias, RowParallelLinear
from megalm.models.config import ModelConfig
from megalm.models.recompute import rebuilt


class MLP(nn.Module):
    def __init__(self, config: ModelConfig, build: BuildContext, selective: bool) -> None:
        super().__init__()
        self.activation, self.kernels, self.selective = config.activation, build.kernels, selective
        self.up = ColumnLinearBeforeBias(build / "up")
        self.down = RowParallelLinear(build / "down")

    def forward(self, hidden: Tensor) -> Tensor:
        up, bias = self.up(hidden)
        inner = self._activate(up, bias)
        with rebuilt(inner, lambda: self._activate(up, bias), self.selective):
            return self.down(inner)

    def _activate(self, up: Tensor, bias: Tensor | None) -> Tensor:
        if self.activation == "swiglu":
            return self.kernels.swiglu(up if bias is None else up + bias)
        return self.kernels.bias_gelu(up, bias, self.activation == "gelu_tanh")
