"""LayerNorm and RMSNorm."""

from torch import Tensor, nn

from megalm.distributed.tensor_parallel import BuildContext
from megalm.models.blocks import NormSpec


class Norm(nn.Module):
    def __init__(self, spec: NormSpec, build: BuildContext) -> None:
        super().__init__()
        self.weight = build.parameter("weight")
        self.bias = build.parameter("bias") if spec.layer_norm else None
        self.kernels = build.kernels
        self.epsilon = spec.epsilon
        self.weight_offset = spec.weight_offset

    def forward(self, hidden: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Returns the norm of hidden + residual, and that sum."""
        if self.bias is None:
            return self.kernels.rms_norm(hidden, self.weight, self.epsilon, residual, self.weight_offset)
        return self.kernels.layer_norm(hidden, self.weight, self.bias, self.epsilon, residual)
