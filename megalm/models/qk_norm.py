"""QK-norm across heads, as OLMoE has it."""

from torch import Tensor, nn

from megalm.distributed.collectives import Collective, all_reduce
from megalm.distributed.mesh import Mesh
from megalm.distributed.tensor_parallel import BuildContext
from megalm.models.blocks import NormSpec


class NormAcrossHeads(nn.Module):
    """One RMSNorm over all of a token's query heads, or key heads. TP ranks all-reduce its mean square."""

    def __init__(self, spec: NormSpec, build: BuildContext) -> None:
        super().__init__()
        self.weight = build.parameter("weight")
        self.epsilon = spec.epsilon
        self.kernels = build.kernels
        self.mesh = build.mesh

    def forward(self, heads: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the norm of [tokens, heads, channels], and the input, as `Norm` does."""
        if self.mesh.tp.size == 1:
            return self.kernels.rms_norm(heads.flatten(1), self.weight, self.epsilon)[0].view_as(heads), heads
        exact = heads.flatten(1).float()
        # The ranks hold equally many channels, and every head equally often, so the mean of their means is the mean.
        mean_square = Collective.apply(exact.square().mean(1, keepdim=True), self.mesh, _tp_mean, _tp_mean)
        return (exact * (mean_square + self.epsilon).rsqrt() * self.weight).to(heads.dtype).view_as(heads), heads


def _tp_mean(values: Tensor, mesh: Mesh) -> Tensor:
    return all_reduce(values / mesh.tp.size, mesh.tp).wait()
