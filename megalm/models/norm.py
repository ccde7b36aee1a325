"""LayerNorm and RMSNorm."""

from torch import Tensor, nn

from megalm.distributed.tensor_parallel import BuildContext
from megalm.models.config import ModelConfig


class Norm(nn.Module):
    def __init__(self, config: ModelConfig, build: BuildContext) -> None:
        super().__init__()
        self.weight, self.bias = build.parameter("weight"), build.parameter("bias")
        self.kernels, self.epsilon = build.kernels, config.norm_epsilon

    def forward(self, hidden: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The norm of hidden + residual, and that sum."""
        if self.bias is None:
            return self.kernels.rms_norm(hidden, self.weight, self.epsilon, residual)
        return self.kernels.layer_norm(hidden, self.weight, self.bias, self.epsilon, residual)
