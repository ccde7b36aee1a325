"""The dense MLP, with GELU, SwiGLU or GeGLU."""

from torch import Tensor, nn

from megalm.distributed.tensor_parallel import BuildContext, ColumnParallelLinear, RowParallelLinear
from megalm.models.blocks import MLPSpec
from megalm.models.recompute import recompute_in_backward


class MLP(nn.Module):
    def __init__(self, spec: MLPSpec, build: BuildContext) -> None:
        super().__init__()
        self.spec = spec
        self.kernels = build.kernels
        self.selective_recompute = build.selective_recompute
        self.up = ColumnParallelLinear(build / "up", spec.bias)
        self.down = RowParallelLinear(build / "down", spec.bias)

    def forward(self, hidden: Tensor, keys: Tensor | None = None) -> Tensor:
        up = self.up(hidden, keys, skip_bias_add=True)
        inner = self._activate(up)
        with recompute_in_backward(inner, lambda: self._activate(up), self.selective_recompute):
            return self.down(inner, keys)

    def _activate(self, up: Tensor) -> Tensor:
        bias = self.up.bias
        if self.spec.gated:
            gated = self.kernels.swiglu if self.spec.activation == "swiglu" else self.kernels.geglu
            return gated(up if bias is None else up + bias)
        return self.kernels.bias_gelu(up, bias, self.spec.activation == "gelu_tanh")
